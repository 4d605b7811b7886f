"""Nothing that a KVCache keeps is used once it is out of date: the result is right, or the call says so."""

import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from cache_checks import as_if_capturing, as_on_a_device
from contract import needs_cuda
from layer_checks import exactly, language_model
from reference import error

from attnlayers import Causal, KVCache, MultiHeadAttention, Padding, RotaryEmbedding, Window, compare_backends


@pytest.fixture(autouse=True)
def without_gradients():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def prefilled(device="cpu", **options):
    """A translator that has seen three of the four tokens."""
    model, cache = language_model(device, cross_attention=True, **options), KVCache(8)
    x, memory = torch.randn(2, 4, 32, device=device), torch.randn(2, 5, 32, device=device)
    model(x[:, :3], memory, cache=cache)
    return model, x, memory, cache


def compiled(module):
    return torch.compile(module, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("change", ["none", "written", "compiled"])
def test_a_reset_of_one_sample_leaves_the_other_the_memory_that_reorder_gave_it(device, change):
    model, x, memory, cache = prefilled(device)
    expected = exactly(model, x, memory)[0, 3]
    cache.reorder([1, 0])
    cache.reset([0])
    if change == "written":
        memory[0] = torch.randn_like(memory[0])
    out = (compiled(model) if change == "compiled" else model)(x[[1, 0], 3:], memory, cache=cache)
    assert error(out[1, 0], expected) < 1e-5 and error(out[:1], exactly(model, x[1:, 3:], memory[:1])) < 1e-5
    cache.truncate([0, 3])
    assert error(model(x[[1, 0], 3:], memory, cache=cache), out) < 1e-5


def test_a_write_to_the_row_of_a_moved_sample_that_was_not_reset_is_refused():
    model, x, memory, cache = prefilled()
    cache.reset([0])
    memory[0] = 1
    cache.reorder([1, 0])
    with pytest.raises(ValueError, match="was not reset"):
        model(x[:, 3:], memory, cache=cache)


def test_a_memory_copied_after_its_cache_stays_reordered():
    model, x, memory, cache = prefilled()
    cache.reorder([1, 0])
    twin, twins_cache, twins_memory = copy.deepcopy((model, cache, memory))
    assert error(twin(x[[1, 0], 3:], twins_memory, cache=twins_cache), exactly(model, x, memory)[[1, 0], 3:]) < 1e-5


def test_a_model_copied_after_its_cache_does_not_start_from_nothing():
    model, x, memory, cache = prefilled()
    twins_cache, twin = copy.deepcopy((cache, model))
    with pytest.raises(ValueError, match="in that order"):
        twin(x[:, 3:], memory, cache=twins_cache)


def test_compare_backends_repeats_a_step_with_a_reordered_memory():
    model, x, memory, cache = prefilled()
    cache.reorder([1, 0])
    assert 0 < compare_backends(model, x[:, 3:], memory, cache=cache)["sdpa"].error < 1e-5


@pytest.mark.parametrize("hidden_by", ["inference mode", "a compiled first call", "a deep copy", "data"])
def test_a_write_to_the_memory_that_torch_does_not_count_is_noticed(hidden_by):
    model, cache, x = language_model(num_layers=1, cross_attention=True), KVCache(4), torch.randn(2, 1, 32)
    with torch.inference_mode(hidden_by == "inference mode"), torch.no_grad():
        memory, options = torch.randn(2, 5, 32), {"memory_mask": Padding([5, 4])}
        memory[1, 4] = torch.nan
        (compiled(model) if "compiled" in hidden_by else model)(x, memory, cache=cache, **options)
        if hidden_by == "a deep copy":
            memory, cache = copy.deepcopy((memory, cache))
        assert model(x, memory, cache=cache, **options).isfinite().all()
        (memory.data if hidden_by == "data" else memory)[1, 0] += 1
        with pytest.raises(ValueError, match="changed in place"):
            model(x, memory, cache=cache, **options)


@pytest.mark.parametrize("compiles", [False, True])
def test_where_it_cannot_raise_a_sample_with_a_written_memory_is_nan(device, compiles):
    with torch.inference_mode(), as_on_a_device(not compiles):
        model, x, memory, cache = prefilled(device, num_layers=1)
        memory[1, 0] += 1
        out = (compiled(model) if compiles else model)(x[:, 3:], memory, cache=cache)
        assert out[1].isnan().all() and error(out[0], exactly(model, x, memory)[0, 3:]) < 1e-5


def test_new_weights_and_another_autocast_dtype_project_the_memory_again(device):
    layer, cache = MultiHeadAttention(32, 2, device=device), KVCache(1)
    x, memory = torch.randn(2, 2, 3, 32, device=device)
    with torch.autocast(device, torch.bfloat16):
        layer(x, memory, cache=cache)
    with torch.autocast(device, torch.float16):
        assert error(layer(x, memory, cache=cache), layer(x, memory)) < (1e-6 if device == "cpu" else 2e-3)
    assert error(layer(x, memory, cache=cache), layer(x, memory)) < 1e-6
    layer.load_state_dict(MultiHeadAttention(32, 2).state_dict())
    assert error(layer(x, memory, cache=cache), layer(x, memory)) < 1e-6
    cache.reorder([1, 0])
    layer.v_proj.weight.neg_()
    with pytest.raises(ValueError, match="new weights"):
        layer(x, memory, cache=cache)


def test_a_compiled_step_under_autocast_reuses_the_memory():
    with torch.autocast("cpu", torch.bfloat16):
        model, x, memory, cache = prefilled(num_layers=1)
        cache.reorder([1, 0])
        out = compiled(model)(x[[1, 0], 3:], memory, cache=cache)
    assert error(out, exactly(model, x, memory)[[1, 0], 3:]) < 0.03


def test_one_layer_with_two_memories_cannot_follow_a_reorder():
    model, x, memory, cache = prefilled()
    other, cache = memory + 1, KVCache(8)
    model.layers[1].cross_attn = model.layers[0].cross_attn
    model.layers[1].register_forward_pre_hook(lambda _, inputs: (inputs[0], other))
    model(x, memory, cache=cache)
    cache.reorder([1, 0])
    with pytest.raises(ValueError, match="two memories"):
        model(x, memory, cache=cache)


def test_a_project_set_on_the_instance_shapes_the_queries_of_cached_cross_attention():
    layer, cache, (x, memory) = MultiHeadAttention(8, 2), KVCache(1), torch.randn(2, 2, 3, 8)
    layer.project = lambda query, *others: MultiHeadAttention.project(layer, 3 * query, *others)
    for _ in range(2):
        assert error(layer(x, memory, cache=cache), layer(x, memory)) < 1e-6


def test_a_layer_that_began_with_cross_attention_stores_no_tokens_after_a_gap():
    layer, cache, (x, memory) = MultiHeadAttention(8, 2), KVCache(8), torch.randn(2, 2, 3, 8)
    layer(x, memory, cache=cache)
    with pytest.raises(ValueError, match="in the same way"):
        layer(x, cache=cache)


@pytest.mark.parametrize("rolling", [False, True])
def test_two_stacks_of_different_lengths_have_no_common_positions(device, rolling):
    first, second, cache = language_model(device), language_model(device), KVCache(8, rolling=rolling)
    x = torch.randn(2, 3, 32, device=device)
    first(x, mask=Window(2, 0), cache=cache)
    second(x[:, :1], mask=Window(2, 0), cache=cache)
    with pytest.raises(ValueError, match="different numbers of tokens"):
        cache.positions(x)
    second(x[:, 1:], mask=Window(2, 0), cache=cache)
    assert cache.lengths.tolist() == [3, 3]


def test_lengths_are_those_of_the_stored_tokens_when_cross_attention_comes_first():
    cross, own, cache, x = MultiHeadAttention(8, 2), MultiHeadAttention(8, 2), KVCache(8), torch.randn(2, 3, 8)
    own(cross(x, x + 1, cache=cache), mask=Padding([3, 1]), cache=cache)
    assert cache.lengths.tolist() == [3, 1]


def test_several_paddings_take_only_the_room_of_their_common_tokens(device):
    model, cache = language_model(device), KVCache(2)
    model(torch.randn(2, 4, 32, device=device), mask=Padding([4, 1]) & Padding([2, 4]), cache=cache)
    assert cache.lengths.tolist() == [2, 1]


@pytest.mark.parametrize("wrong", [-1, 2])
def test_a_reorder_index_on_the_device_that_names_no_sample_gives_nan(device, wrong):
    model, x, memory, cache = prefilled(device)
    with as_on_a_device():
        cache.reorder(torch.tensor([1, wrong], device=device))
    out = model(x[[1, 0], 3:], memory, cache=cache)
    assert out[1].isnan().all() and error(out[0], exactly(model, x, memory)[1, 3:]) < 1e-5


def test_another_thread_does_not_join_a_running_call():
    model, other, cache, x = language_model(), language_model(), KVCache(8), torch.randn(2, 2, 32)

    def interrupt(*_):
        with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="another thread"):
            pool.submit(other, x, cache=cache).result()

    with model.layers[0].register_forward_hook(interrupt):
        model(x, cache=cache)
    with ThreadPoolExecutor(1) as pool:
        out = pool.submit(model, x, cache=cache).result()
    assert error(out, exactly(model, x.repeat(1, 2, 1))[:, 2:]) < 1e-5


@pytest.mark.parametrize("change", [KVCache.reset, lambda c: c.reorder([1, 0]), lambda c: c.truncate(1)])
def test_a_hook_cannot_change_the_cache_in_the_middle_of_a_call(change):
    model, x, memory, cache = prefilled()
    model.layers[0].register_forward_hook(lambda *_: change(cache))
    with pytest.raises(ValueError, match="during a call"):
        model(x[:, 3:], memory, cache=cache)
    assert cache.lengths.tolist() == [3, 3]


def test_a_copy_made_in_the_middle_of_a_call_is_the_cache_before_it():
    (model, x, memory, cache), twins = prefilled(), []
    with model.layers[0].register_forward_hook(lambda *_: twins.append(copy.deepcopy(cache))):
        out = model(x[:, 3:], memory, cache=cache)
    assert error(model(x[:, 3:], memory, cache=twins[0]), out) < 1e-6 and twins[0].lengths.tolist() == [4, 4]


@pytest.mark.parametrize("made_by", ["a compiled stack", "compiled blocks", "a deep copy"])
def test_what_is_made_in_inference_mode_serves_outside_it(made_by):
    model, cache = language_model(cross_attention=True), KVCache(8)
    x, memory = torch.randn(2, 4, 32), torch.randn(2, 5, 32)
    exact = exactly(model, x, memory)
    for block in model.layers if made_by == "compiled blocks" else ():
        block.compile(backend="aot_eager", fullgraph=True)
    with torch.inference_mode():
        (compiled(model) if made_by == "a compiled stack" else model)(x[:, :3], memory, cache=cache)
        cache = copy.deepcopy(cache) if made_by == "a deep copy" else cache
    cache.reorder([1, 0])
    assert error(model(x[[1, 0], 3:], memory, cache=cache), exact[[1, 0], 3:]) < 1e-5


def test_a_graph_break_inside_a_compiled_call_stays_in_its_step():
    model, x, memory, cache = prefilled()
    exact = exactly(model, x, memory)
    model.layers[0].forward = torch.compiler.disable(model.layers[0].forward)
    assert error(torch.compile(model, backend="eager")(x[:, 3:], memory, cache=cache), exact[:, 3:]) < 1e-5
    assert cache.lengths.tolist() == [4, 4]


def test_backward_sees_a_reused_memory_as_it_was_before_a_reorder(device):
    model, x, memory, cache = prefilled(device)
    gradients = []
    for each in (copy.deepcopy(cache), cache):
        with torch.enable_grad():
            out = model(x[:, 3:], memory, cache=each)
            cache.reorder([1, 0] if each is cache else [0, 1])
            gradients += torch.autograd.grad(out[..., 0].sum(), model.layers[0].cross_attn.q_proj.weight)
    assert error(*gradients) < 1e-6


def test_a_rotary_that_writes_to_its_positions_moves_no_token():
    class Later(RotaryEmbedding):
        def forward(self, x, positions):
            return super().forward(x, positions.add_(2))

    layer, x, cache = MultiHeadAttention(8, 2, rotary=RotaryEmbedding(4)), torch.randn(2, 4, 8), KVCache(8)
    expected, layer.rotary = layer(x, mask=Causal()), Later(4)
    assert error(torch.cat([layer(token, cache=cache) for token in x.split(1, 1)], 1), expected) < 1e-6


def captured(model, x, memory, cache):
    """A graph of the next step; on the CPU, one that does nothing."""
    if not x.is_cuda:
        with as_if_capturing():
            model(x[:, 3:], memory, cache=cache)
        cache.truncate(3)
        return SimpleNamespace(replay=mock.Mock())
    model(x[:, 3:], memory, cache=copy.deepcopy(cache))  # compiles the step's kernels
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graph.out = model(x[:, 3:], memory, cache=cache)
    return graph


@pytest.mark.parametrize("was_replayed", [False, True])
@pytest.mark.parametrize("change", ["batch size and back", "memory shape", "deep copy"])
def test_a_graph_of_other_tensors_is_not_replayed(device, change, was_replayed):
    model, x, memory, cache = prefilled(device)
    graph = captured(model, x, memory, cache)
    if was_replayed:
        cache.replay(graph)
    held = [copy.copy(track) for track in cache._tracks.values()]  # else new tensors might get the same addresses
    if change == "batch size and back":
        cache.reorder([0, 1, 1])
        cache.reorder([0, 1])
    elif change == "memory shape":
        model(x[:, 3:], memory := memory[:, :2], cache=cache)
    else:
        held, cache = cache, copy.deepcopy(cache)
    with pytest.raises(ValueError, match="capture a new"):
        cache.replay(graph)
    cache.replay(captured(model, x, memory, cache))
    if was_replayed:
        with pytest.raises(ValueError, match="capture a new"):
            cache.replay(graph)
    del held


@pytest.mark.parametrize("change", ["written", "reordered and reset", "new weights"])
def test_a_graph_is_not_replayed_on_an_outdated_memory(device, change):
    model, x, memory, cache = prefilled(device)
    graph = captured(model, x, memory, cache)
    if change == "written":
        memory.neg_()
    elif change == "new weights":
        model.layers[1].cross_attn.k_proj.weight.neg_()
    else:
        cache.reorder([1, 0])
        cache.reset([0])
    with pytest.raises(ValueError, match="eager call"):
        cache.replay(graph)
    cache.reset()
    model(x[:, :3], memory, cache=cache)
    cache.replay(graph)
    assert device == "cpu" or error(graph.out, exactly(model, x, memory)[:, 3:]) < 1e-5


def test_a_replay_after_a_write_to_an_inference_tensor_gives_that_sample_nan(device):
    model, x, original, cache = prefilled(device)
    with torch.inference_mode():
        memory = original.clone()
    cache.reset()
    model(x[:, :3], memory, cache=cache)
    graph, exact = captured(model, x, memory, cache), exactly(model, x, original)
    with torch.inference_mode():
        memory[1] = 0
    cache.replay(graph)
    with torch.inference_mode():
        memory.copy_(original)
    out = graph.out if device == "cuda" else model(x[:, 3:], memory, cache=cache)
    assert out[1].isnan().all() and error(out[0], exact[0, 3:]) < 1e-5


def test_a_graph_of_a_copy_does_not_depend_on_the_originals_memory(device):
    model, x, original, cache = prefilled(device)
    memory, cache = copy.deepcopy((original, cache))
    graph = captured(model, x, memory, cache)
    original.neg_()
    cache.replay(graph)
    out = graph.out if device == "cuda" else model(x[:, 3:], memory, cache=cache)
    assert error(out, exactly(model, x, memory)[:, 3:]) < 1e-5


def test_a_capture_does_not_pass_for_a_projection_of_the_memory():
    model, x, memory, cache = prefilled()
    with as_if_capturing(), pytest.raises(ValueError, match="before the capture"):
        model(x[:, 3:], memory + 1, cache=cache)


@needs_cuda
def test_pinned_indices_count_as_they_were_at_the_call():
    model, x, memory, cache = prefilled("cuda")
    indices, lengths = torch.tensor([1, 0]).pin_memory(), torch.tensor([1, 0]).pin_memory()
    torch.cuda._sleep(10**8)
    cache.reorder(indices)
    indices.zero_()
    torch.cuda._sleep(10**8)
    out = model(x.flip(0)[:, 3:], memory, mask=Padding(lengths), cache=cache)
    lengths.fill_(1)
    assert cache.lengths.tolist() == [4, 3] and error(out[0], exactly(model, x, memory)[1, 3:]) < 1e-5

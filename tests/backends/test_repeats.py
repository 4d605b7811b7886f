"""A call that is like an earlier one reuses its plan and its launches, and must not show it."""

import gc
import weakref

import pytest
import torch
from contract import assert_within_bounds, build_mask, exact_results, needs_cuda, random_inputs, with_gradients
from torch import bfloat16, float16, float32
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import attnlayers
from attnlayers import Causal, UnsupportedError, attention

pytestmark = needs_cuda

MASKS = [
    [],
    [("Causal", {})],
    [("Causal", {"offset": 0})],
    [("Window", {"left": 5, "right": 2})],
    [("Causal", {"offset": [3, 700]})],
    [("Padding", {"key_lengths": [0, 33]})],
    [("Padding", {"key_lengths": [900, 7], "side": "left"})],
    [("Dense", {"visible": torch.arange(1300).view(1, 1, 1, -1) % 3 > 0})],
]


def fresh(dtype=bfloat16, q_len=9, head_dim=64):
    return random_inputs("cuda", dtype, batch=2, heads=4, key_heads=2, q_len=q_len, k_len=1300, head_dim=head_dim)


def check(arguments, parts=(), backend="cutlass"):
    mask = build_mask(parts, "cuda")
    got, naive = ({"out": attention(**arguments, mask=mask, backend=name)} for name in (backend, "naive"))
    assert_within_bounds(got, exact_results(arguments, parts), naive, str(parts)[:200])


@pytest.fixture
def seen():
    """Inputs whose like has run often enough to be known."""
    for _ in range(3):
        attention(**fresh(), backend="cutlass")
    return fresh()


@pytest.mark.parametrize(("backend", "dtype"), [("auto", bfloat16), ("cutlass_mma", bfloat16), ("cutlass", float32)])
@pytest.mark.parametrize(("q_len", "head_dim"), [(1, 64), (70, 64), (9, 60)])
def test_repeats_read_their_own_tensors_and_masks(q_len, head_dim, dtype, backend, monkeypatch):
    check(fresh(dtype, q_len, head_dim), [], backend)
    monkeypatch.setattr("attnlayers.backends._cutlass.Cutlass.plan", None)  # so that planning again would fail
    for parts in 2 * MASKS:
        check(fresh(dtype, q_len, head_dim), parts, backend)


@pytest.mark.parametrize("dtype", [bfloat16, float32])
def test_sdpas_repeats_read_their_own_tensors_and_masks(dtype):
    for parts in 2 * MASKS:
        check(fresh(dtype), parts, "sdpa")


@pytest.mark.parametrize("options", [{"scale": 0.3}, {"scale": -0.125}, {"scale": 0.0}, {"softcap": 1.5}], ids=str)
def test_a_repeat_keeps_to_its_options(seen, options):
    for _ in range(3):
        check(seen | options)
        check(seen)


@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_a_repeat_notices_another_layout(seen, name):
    tensor = seen[name]
    shifted = tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)
    tokens_first = tensor.transpose(1, 2).contiguous().transpose(1, 2)
    for other in 3 * [shifted, tokens_first, tensor._neg_view()]:
        check(seen | {name: other})
    for other, error in ((tensor.half(), TypeError), (tensor.cpu(), ValueError), (tensor.to_sparse(), TypeError)):
        with pytest.raises(error):
            attention(**seen | {name: other}, backend="cutlass")


@pytest.mark.parametrize(
    "options", [{"scale": True}, {"scale": [1]}, {"dropout_p": False}, {"return_lse": 0}, {"mask": "causal"}], ids=str
)
def test_a_repeat_refuses_what_a_first_call_does(seen, options):
    attention(**seen, scale=1.0, backend="cutlass")
    with pytest.raises(TypeError, match=next(iter(options))):
        attention(**seen, **options, backend="cutlass")


def test_a_repeat_follows_autocast(seen):
    for dtype in 2 * [float16, bfloat16]:
        with torch.autocast("cuda", dtype):
            assert attention(**seen, backend="cutlass").dtype == dtype


def test_a_repeat_keeps_gradients_and_dropout(seen):
    assert not torch.equal(attention(**seen, dropout_p=0.5, backend="cutlass"), attention(**seen, backend="cutlass"))
    seen["key"].requires_grad_()
    with torch.no_grad():
        assert not attention(**seen, backend="cutlass").requires_grad
    assert attention(**seen, backend="cutlass").requires_grad


def test_transforms_are_still_refused(seen):
    query = seen.pop("query")
    with pytest.raises(UnsupportedError, match=r"torch\.func"):
        torch.vmap(lambda one: attention(one, **seen, backend="cutlass"))(query[None])
    with torch.autograd.forward_ad.dual_level(), pytest.raises(UnsupportedError, match="forward-mode"):
        attention(torch.autograd.forward_ad.make_dual(query, query), **seen, backend="cutlass")


def test_a_mode_sees_the_operator_and_a_profiler_the_usual_route(seen):
    names = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            names.append(operator.name())
            return operator(*args, **kwargs or {})

    with Listing():
        attention(**seen, backend="cutlass")
    with torch.autograd.profiler.profile() as profile:
        attention(**seen, backend="cutlass")
    assert "attnlayers::_attention_infer_v2" in names
    assert {event.name for event in profile.function_events if "attnlayers::" in event.name} == {
        "attnlayers::attention"
    }


def test_no_tensor_is_kept_alive():
    arguments = fresh(q_len=11) | {"mask": attnlayers.Padding(torch.tensor([5, 9], device="cuda")) & Causal()}
    outputs = [attention(**arguments, backend="cutlass") for _ in range(3)]
    references = [weakref.ref(tensor) for tensor in (*outputs, arguments["key"], arguments["mask"].first.key_lengths)]
    del arguments, outputs
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_auto_gives_brief_training_to_sdpa_whatever_ran_before():
    def ran_ours(mask=None, dtype=float32, length=40, **options):
        tensors = with_gradients(random_inputs("cuda", dtype, q_len=length, k_len=length, head_dim=64))
        is_ours = "_Attention" in type(attention(**tensors, mask=mask, **options).grad_fn).__name__
        assert attnlayers.explain(**tensors, mask=mask, **options).backend == ("cutlass" if is_ours else "sdpa")
        return is_ours

    for _ in range(3):
        assert ran_ours(attnlayers.Padding(torch.tensor([5, 9], device="cuda")))
        assert not ran_ours() and not ran_ours(Causal())
        assert ran_ours(attnlayers.Window(3, 3)) and ran_ours(dropout_p=0.1)
        assert ran_ours(dtype=bfloat16) and ran_ours(length=2100)
        with sdpa_kernel(SDPBackend.MATH):
            assert ran_ours()


def test_a_graph_of_brief_training_captures_our_kernels():
    tensors = with_gradients(random_inputs("cuda", float32, q_len=40, k_len=40, head_dim=56))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        eager = torch.autograd.grad(attention(**tensors).square().sum(), tensors["key"])
    with torch.cuda.graph(graph, stream=stream):
        out = attention(**tensors)
        captured = torch.autograd.grad(out.square().sum(), tensors["key"])
    graph.replay()
    assert "_Attention" in out.grad_fn.name()
    torch.testing.assert_close(captured, eager, atol=2e-5, rtol=0)
    assert "_Attention" not in attention(**tensors).grad_fn.name()


@pytest.mark.parametrize("backend", ["cutlass", "cutlass_mma"])
def test_a_hook_may_give_saved_tensors_back_in_another_layout(backend):
    arguments = with_gradients(fresh(q_len=70) | {"bias": torch.randn(2, 4, 70, 1300, device="cuda")})

    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    def gradients(relayout):
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda t: relayout(t) if t.dim() == 4 else t):
            out = attention(**arguments, backend=backend)
        return torch.autograd.grad(out, list(arguments.values()), torch.ones_like(out))

    expected = gradients(torch.clone)
    for relayout in (shifted, lambda t: t.mT.contiguous().mT, lambda t: t.transpose(1, 2).contiguous().transpose(1, 2)):
        torch.testing.assert_close(gradients(relayout), expected, atol=1e-2, rtol=1e-2)

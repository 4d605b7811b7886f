"""When a call gets a graph, how many there are, and what a failed capture leaves."""

import copy
import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from replaying import outcomes, replays
from stack_cases import CASES, WIDTH, assert_close, batch_of, fast_conformer, real_part, step, twins

import attnlayers as al
from attnlayers.execution import _buckets, _graphs, _pool

pytestmark = pytest.mark.usefixtures("exact_convolutions")
on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
ENCODER = CASES["encoder"]


def graphs_of(model):
    return model._attnlayers_runner.graphs


def test_many_lengths_share_few_graphs_and_their_number_is_bounded(replaying, monkeypatch):
    monkeypatch.setattr(_graphs, "MOST_GRAPHS", 2)
    monkeypatch.setattr(_graphs, "_CALLS_TO_EVICT", 4)
    stock, model = twins(ENCODER.build, replaying)
    with torch.no_grad():
        for length in range(1, 128, 3):
            batch = batch_of(ENCODER, [length, length // 2], replaying)
            assert_close(real_part(ENCODER, model, *batch), real_part(ENCODER, stock, *batch), replaying)
            assert len(graphs_of(model).recordings) <= 2
    assert replays(model) == 43 - (1 + 1 + 3 + 3)


def test_a_batch_that_the_host_does_not_limit_gets_no_graph(replaying, monkeypatch):
    monkeypatch.setattr(_buckets, "most_host_limited", lambda *_: 20)
    model = twins(ENCODER.build, replaying)[1]
    for _ in range(3):
        step(ENCODER, model, *batch_of(ENCODER, [20, 9], replaying))
    assert graphs_of(model).pool is None and "the host does not limit" in al.describe(model)


def test_cuda_graphs_can_be_turned_off(replaying):
    model = twins(ENCODER.build, replaying, cuda_graphs=False)[1]
    for _ in range(3):
        step(ENCODER, model, *batch_of(ENCODER, [20, 9], replaying))
    assert outcomes(model) == {"ran without a graph: cuda_graphs is off": 3}


@pytest.mark.parametrize("fault", ["reads on the host", "runs out of memory"])
@pytest.mark.parametrize("failing_capture", [0, 1], ids=["forward", "backward"])
def test_a_failed_capture_leaves_the_model_usable(replaying, monkeypatch, fault, failing_capture):
    case, captures = CASES["conformer"], iter(range(99))
    (stock, model), capture = twins(case.build, replaying), _graphs.Pool.capture

    def spoilt(pool, work):
        def work_and_fail():
            work()
            if work != pool._touch and next(captures) == failing_capture:
                if fault == "reads on the host":
                    torch.ones(1, device=replaying).item()
                torch.empty(2**50, device=replaying)

        return capture(pool, work_and_fail)

    monkeypatch.setattr(_graphs.Pool, "capture", spoilt)
    for lengths in ([9, 2], [9, 3], [9, 4], [50, 9], [50, 7], [50, 8]):
        batch = batch_of(case, lengths, replaying)
        assert_close(step(case, model, *batch), step(case, stock, *batch), replaying)
    assert replays(model) == 2 and "2 calls ran without a graph: its capture failed with" in al.describe(model)
    assert torch.rand(3, device=replaying).isfinite().all()


@on_gpu
@torch.no_grad()
def test_graphs_survive_those_of_torch_compile():
    """Those free cuBLAS's workspaces, of which a product with few rows and a long sum makes use."""
    stock = al.TransformerEncoder(1, 2048, 16, 8192).cuda().bfloat16().eval()
    model, x = al.optimize(copy.deepcopy(stock)), torch.randn(1, 2, 2048).cuda().bfloat16()
    first = [model(x) for _ in range(3)][-1]
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x @ x.mT, backend="cudagraphs")
    for _ in range(3):
        compiled(x)
    torch.cuda.empty_cache()
    assert torch.equal(model(x), first) and replays(model) == 3
    torch.compiler.reset()


def test_graphs_give_way_when_memory_is_short(replaying, monkeypatch):
    stock, model = twins(ENCODER.build, replaying)
    small, large = batch_of(ENCODER, [9, 2], replaying), batch_of(ENCODER, [90, 20], replaying)
    pending = [real_part(ENCODER, model, *small).sum() for _ in range(2)][1]
    monkeypatch.setattr(_graphs.Pool, "leaves_room", lambda *_: False)
    step(ENCODER, model, *large)
    assert graphs_of(model).pool is None
    exact = torch.autograd.grad(real_part(ENCODER, stock, *small).sum(), list(stock.parameters()))
    assert_close(torch.autograd.grad(pending, list(model.parameters())), exact, replaying)
    step(ENCODER, model, *large)
    assert graphs_of(model).pool is None and "too little memory" in al.describe(model)


def test_threads_and_streams_may_share_a_model(replaying):
    stock, model = twins(ENCODER.build, replaying)
    batches = [batch_of(ENCODER, [9, n, 5], replaying) for n in range(1, 9)]
    exact = [step(ENCODER, stock, *batch) for batch in batches]

    def on_own_stream(batch):
        if replaying == "cpu":
            return step(ENCODER, model, *batch)
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            found = step(ENCODER, model, *batch)
        stream.synchronize()
        return found

    on_own_stream(batches[0]), on_own_stream(batches[0])
    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(on_own_stream, batches)), exact, replaying)
    assert replays(model) == 9


def test_nemos_streaming_steps_are_replayed_and_equal_the_full_pass(replaying):
    context = {"att_context_style": "chunked_limited", "att_context_size": [4, 1], "conv_context_size": "causal"}
    stock, model = (each.eval() for each in twins(lambda: fast_conformer(**context), replaying))
    x = batch_of(ENCODER, [12, 12], replaying)[0]
    lengths = torch.tensor([2, 2], device=replaying)

    def streamed(each):
        state, outputs = each.get_initial_cache_state(2, x.dtype), []
        for chunk in x.split(2, 1):
            out, _, *state = each(chunk, lengths, *state, bypass_pre_encode=True)
            outputs.append(out)
        return torch.cat(outputs, 2), state

    with torch.no_grad():
        got, whole = streamed(model), stock(x, 6 * lengths, bypass_pre_encode=True)[0]
        assert_close(got, streamed(stock), replaying)
        assert_close(got[0], whole, replaying)
        assert replays(model) == 5
        for each in (stock, model):
            each.set_default_att_context_size([2, 1])
        assert_close(streamed(model), streamed(stock), replaying)


@on_gpu
@pytest.mark.parametrize("rolling", [False, True])
@pytest.mark.parametrize("name", ["rotary", "causal conformer"])
def test_cached_steps_are_replayed_and_equal_the_full_pass(name, rolling):
    stock, model = (each.eval() for each in twins(CASES[name].build, "cuda"))
    x, mask, cache = torch.randn(2, 16, WIDTH, device="cuda"), al.Chunked(2, 2), al.KVCache(16, rolling=rolling)
    with torch.no_grad():
        for _ in range(2):
            cache.reset()
            streamed = torch.cat([model(chunk, mask=mask, cache=cache) for chunk in x.split(2, 1)], 1)
            assert_close(streamed, stock(x, mask=mask), "cuda")
        assert replays(model) == 14 and cache.lengths.tolist() == [16, 16], al.describe(model)
        if not rolling:
            with pytest.raises(ValueError, match="overflow"):
                model(x[:, :2], mask=mask, cache=cache)


@on_gpu
def test_cached_steps_with_positions_and_a_mask_for_each_block_are_replayed():
    stock, model = twins(CASES["rotary"].build, "cuda")
    x, positions = torch.randn(2, 6, WIDTH, device="cuda"), torch.randint(99, (2, 6), device="cuda")
    masks, cache = [al.Window(2, 0), al.Causal()], al.KVCache(6)
    with torch.no_grad():
        steps = [model(x[:, [t]], mask=masks, cache=cache, positions=positions[:, [t]]) for t in range(6)]
        assert_close(torch.cat(steps, 1), stock(x, mask=masks, positions=positions), "cuda")
    assert replays(model) == 4


@on_gpu
def test_lengths_on_the_host_cost_no_wait():
    model = twins(ENCODER.build, "cuda")[1]
    x, mask = torch.randn(3, 400, WIDTH, device="cuda"), al.Padding([400, 20, 30])
    for _ in range(2):
        model(x, mask=mask).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(x, mask=mask).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert replays(model) == 2 and next(iter(graphs_of(model).recordings.values()))[0].inputs[0].shape[1] == 512


@on_gpu
@pytest.mark.parametrize("name", ["encoder", "torch.nn", "nemo", "nemo transformer", "bert", "parakeet"])
def test_lengths_on_the_gpu_cost_one_wait(name):
    model, batch = twins(CASES[name].build, "cuda")[1].eval(), batch_of(CASES[name], [400, 20, 30], "cuda")
    with torch.no_grad(), warnings.catch_warnings(record=True) as waits:
        CASES[name].run(model, *batch), CASES[name].run(model, *batch)
        warnings.simplefilter("always"), torch.cuda.set_sync_debug_mode("warn")
        try:
            waits.clear(), CASES[name].run(model, *batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(wait.message) for wait in waits) == 1 and replays(model) == 2


@on_gpu
def test_the_caller_may_capture_an_optimised_model():
    stock, model = twins(ENCODER.build, "cuda")
    x, lengths = batch_of(ENCODER, [400, 20, 30], "cuda")
    with torch.no_grad():
        model(x, mask=al.Padding(lengths))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = model(x, mask=al.Padding(lengths))
        lengths.fill_(400)
        graph.replay()
        assert_close(out, stock(x), "cuda")


@on_gpu
@pytest.mark.parametrize("name", ["nemo", "conformer", "torch.nn"])
def test_200_steps_follow_the_stock_loss_curve_and_memory_stops_growing(name):
    case, losses, reserved = CASES[name], [[], []], []
    models = twins(case.build, "cuda")
    optimisers = [torch.optim.SGD(each.parameters(), 0.02, momentum=0.9) for each in models]
    target = torch.randn(WIDTH, device="cuda")
    for _ in range(200):
        x, lengths = batch_of(case, torch.randint(20, 100, (6,)).tolist(), "cuda")
        for each, optimiser, curve in zip(models, optimisers, losses, strict=True):
            optimiser.zero_grad()
            (loss := (real_part(case, each, x, lengths) - target).square().mean()).backward()
            optimiser.step()
            curve.append(loss.item())
        reserved.append(0 if (pool := graphs_of(models[1]).pool) is None else pool.held_bytes())
    torch.testing.assert_close(torch.tensor(losses[1]), torch.tensor(losses[0]), rtol=0.01, atol=1e-4)
    torch.testing.assert_close(*(list(each.buffers()) for each in models), rtol=0.01, atol=0.01)
    assert losses[0][-1] < losses[0][0] / 5 and replays(models[1]) > 180 and reserved[-1] <= 1.1 * reserved[100]


@on_gpu
def test_a_training_batch_that_fitted_before_still_fits():
    def train(model, batch, length):
        model(torch.randn(batch, length, 256, device="cuda"), mask=al.Padding([length] * batch)).sum().backward()

    def afresh():
        gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()

    model = al.TransformerEncoder(8, 256, 4, 1024, device="cuda", dtype=torch.float32)
    train(model, 1, 8), afresh(), train(model, 32, 1024)
    needed, total = torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1]
    al.optimize(model), afresh()
    torch.cuda.set_per_process_memory_fraction(1.05 * needed / total)
    try:
        for shape in 2 * ([(4, 512)] * 3 + [(32, 1024)]):
            train(model, *shape)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert replays(model) >= 2, al.describe(model)


@on_gpu
def test_moving_or_dropping_the_model_frees_its_graphs():
    model, batch = twins(ENCODER.build, "cuda")[1], batch_of(ENCODER, [9, 2], "cuda")
    for _ in range(2):
        step(ENCODER, model, *batch)
    assert isinstance(graphs_of(model).pool, _pool.Pool) and graphs_of(copy.deepcopy(model)).pool is None
    assert graphs_of(model.cpu()).pool is None

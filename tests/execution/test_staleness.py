"""A replay never gives what an eager call would not. Without a GPU, `replaying` stands in for CUDA graphs."""

import copy
import gc
import random
import weakref

import pytest
import torch
from converting import calls  # noqa: F401
from replaying import outcomes, replays
from stack_cases import (
    CASES,
    WIDTH,
    assert_close,
    batch_of,
    fast_conformer,
    is_real,
    parakeet,
    real_part,
    step,
    twins,
    whisper,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import attnlayers as al

pytestmark = pytest.mark.usefixtures("exact_convolutions")
ENCODER, CONFORMER, NEMO = CASES["encoder"], CASES["conformer"], CASES["nemo"]


def warmed(case, device, build=None):
    stock, model = twins(build or case.build, device)
    batch = batch_of(case, [9, 2, 5], device)
    for _ in range(2):
        step(case, model, *batch)
    stock.load_state_dict(model.state_dict())
    assert replays(model) == 1, al.describe(model)
    return stock, model, batch


def with_dropout():
    return al.ConformerEncoder(2, WIDTH, 2, 48, kernel_size=3, dropout=0.3)


@pytest.mark.parametrize("with_gradients", [False, True])
def test_results_are_the_callers_own(replaying, with_gradients):
    stock, model = twins(ENCODER.build, replaying)
    inputs = [batch_of(ENCODER, [6, 6], replaying)[0] for _ in range(4)]
    with torch.set_grad_enabled(with_gradients):
        assert_close([model(x) for x in inputs], [stock(x) for x in inputs], replaying)
    assert replays(model) == 3


@pytest.mark.parametrize("case", [CONFORMER, NEMO])
def test_several_forwards_may_precede_their_backwards(replaying, case):
    stock, model, _ = warmed(case, replaying)
    batches = [batch_of(case, lengths, replaying) for lengths in ([9, 2, 5], [4, 4, 8], [30, 40], [40, 20], [1, 9, 3])]

    def gradients(each):
        losses = [real_part(case, each, x.clone().requires_grad_(), n).square().mean() for x, n in batches]
        (losses[0] + losses[3]).backward(retain_graph=True)
        sum(losses).backward()
        return [weight.grad for weight in each.parameters()], list(each.buffers())

    assert_close(gradients(model), gradients(stock), replaying)
    assert replays(model) == 5


def test_a_late_backward_sees_the_dropout_of_its_forward(replaying):
    _, model, (x, lengths) = warmed(CONFORMER, replaying, with_dropout)

    def gradients(interrupt):
        torch.manual_seed(1)
        loss = real_part(CONFORMER, model, x.clone().requires_grad_(), lengths).square().sum()
        interrupt()
        before = torch.get_device_module(replaying).get_rng_state() if replaying != "cpu" else torch.get_rng_state()
        found = torch.autograd.grad(loss, list(model.parameters()))
        after = torch.get_device_module(replaying).get_rng_state() if replaying != "cpu" else torch.get_rng_state()
        assert torch.equal(before, after)
        return found

    assert_close(gradients(lambda: step(CONFORMER, model, 2 * x, lengths)), gradients(lambda: None), replaying)


def test_dropout_draws_anew_and_follows_the_seed(replaying):
    model, batch = twins(with_dropout, replaying)[1], batch_of(CONFORMER, [9, 2, 5], replaying)

    def seeded():
        torch.manual_seed(1)
        return step(CONFORMER, model, *batch)[:2]

    eager, captured, replayed = seeded(), seeded(), seeded()
    assert_close([captured, replayed], [eager, eager], replaying)
    assert (step(CONFORMER, model, *batch)[0] - eager[0]).abs().mean() > 0.05 and replays(model) == 3


def _assign(model):
    model.load_state_dict({name: 1.5 * value for name, value in model.state_dict().items()}, assign=True)


def _new_block(model):
    model.layers[1] = copy.deepcopy(model.layers[0])


def _new_memory(model):
    model.layers[0].ffn.up_proj.weight.data = model.layers[0].ffn.up_proj.weight.data * 2


CHANGES = {
    "in place": lambda model: model.layers[0].ffn.up_proj.weight.detach().mul_(2),
    "through .data": lambda model: model.layers[0].ffn.up_proj.weight.data.mul_(2),
    "new memory": _new_memory,
    "assigned": _assign,
    "a new block": _new_block,
    "a block less": lambda model: model.layers.pop(0),
    "a new module": lambda model: setattr(model.layers[0].ffn, "activation", nn.Tanh()),
    "no bias": lambda model: setattr(model.layers[1].ffn.down_proj, "bias", None),
    "a setting": lambda model: setattr(model.layers[0].ffn_norm, "eps", 0.5),
    "another order": lambda model: setattr(model.layers[0], "norm_first", True),
    "frozen": lambda model: model.layers[0].requires_grad_(False),
    "moved and back": lambda model: model.to(torch.bfloat16).to(next(iter(model.state_dict().values())).device),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed(replaying, name):
    stock, model, batch = warmed(ENCODER, replaying)
    for each in (stock, model):
        CHANGES[name](each)
        each.to(batch[0].dtype) if name == "moved and back" else None
    for _ in range(2):
        assert_close(step(ENCODER, model, *batch), step(ENCODER, stock, *batch), replaying)
    assert replays(model) >= 2


def test_weights_that_begin_to_learn_get_gradients(replaying):
    stock, model, batch = warmed(ENCODER, replaying, lambda: ENCODER.build().requires_grad_(False))
    assert_close(*(step(ENCODER, each.requires_grad_(), *batch) for each in (model, stock)), replaying)


def test_modes_are_noticed_and_keep_their_graphs(replaying):
    stock, model, batch = warmed(CONFORMER, replaying)
    for is_training in (False, False, True, False, True):
        assert_close(*(step(CONFORMER, each.train(is_training), *batch) for each in (model, stock)), replaying)
    assert replays(model) == 5


@pytest.mark.parametrize("name", ["torch.nn", "nemo", "bert"])
def test_autocast_is_noticed_and_casts_the_current_weights(replaying, name):
    stock, model = (each.float().eval() for each in twins(CASES[name].build, replaying))
    x, lengths = batch_of(CASES[name], [9, 2, 5], replaying)

    def error(is_on):
        exact = step(CASES[name], stock, x.float(), lengths)
        with torch.autocast(replaying, torch.bfloat16, is_on):
            got = step(CASES[name], model, x.float(), lengths)
        exact, got = (torch.cat([t.flatten() for t in (each[0], *each[1])]) for each in (exact, got))
        return (got - exact).norm() / exact.norm()

    assert [error(is_on) > 1e-3 for is_on in (False, False, True, True, False)] == [False, False, True, True, False]
    for weight in (*stock.parameters(), *model.parameters()):
        weight.data.mul_(1.2)
    assert error(True) < 0.08 and replays(model) == 4


def test_the_backend_is_noticed(replaying, calls):  # noqa: F811
    stock, model, batch = warmed(ENCODER, replaying)
    model.backend = "spy"
    for _ in range(3):
        assert_close(step(ENCODER, model, *batch), step(ENCODER, stock, *batch), replaying)
    assert len(calls) == 6 and "a registered backend" in al.describe(model)


def test_a_weight_may_not_change_before_backward(replaying):
    _, model, batch = warmed(ENCODER, replaying)
    loss = real_part(ENCODER, model, batch[0].clone().requires_grad_(), batch[1]).sum()
    CHANGES["in place"](model)
    with pytest.raises(RuntimeError, match="modified between"):
        loss.backward()


@pytest.mark.parametrize(
    ("case", "build"),
    [
        (CASES["parakeet"], lambda: parakeet(layerdrop=0.4)),
        (CASES["whisper"], lambda: whisper(encoder_layerdrop=0.4)),
        (NEMO, lambda: fast_conformer(stochastic_depth_drop_prob=0.5, stochastic_depth_mode="uniform")),
        (NEMO, lambda: fast_conformer(att_context_size=[[4, 1], [2, 0]], att_context_style="chunked_limited")),
    ],
    ids=["layer drop", "whisper's layer drop", "stochastic depth", "context sizes"],
)
def test_what_a_model_draws_on_the_host_is_drawn_anew(replaying, case, build):
    stock, model = twins(build, replaying)
    batch, seen = batch_of(case, [9, 2, 5], replaying), set()

    def seeded(each, seed):
        torch.manual_seed(seed), random.seed(seed)
        return step(case, each, *batch)

    for seed in range(6):
        got = seeded(model, seed)
        assert_close(got, seeded(stock, seed), replaying)
        seen.add(round(got[0].sum().item(), 1))
    assert len(seen) > 1 and replays(model) >= 2, al.describe(model)


def test_hooks_fire_and_see_the_padded_batch(replaying):
    stock, model, batch = warmed(ENCODER, replaying)
    shapes = []
    handles = [
        model.layers[1].ffn.register_forward_hook(lambda _, __, out: shapes.append(out.shape)),
        model.layers[0].register_full_backward_hook(lambda _, __, grads: shapes.append(grads[0].shape)),
    ]
    assert_close(step(ENCODER, model, *batch), step(ENCODER, stock, *batch), replaying)
    assert shapes == [(3, 9, WIDTH)] * 2 and "has a hook" in al.describe(model)
    for handle in handles:
        handle.remove()
    model.register_forward_hook(lambda _, __, out: shapes.append(out.shape))
    step(ENCODER, model, *batch), step(ENCODER, model, *batch)
    assert shapes == [(3, 9, WIDTH)] * 4 and replays(model) == 2


def test_hooks_on_weights_fire_once_and_gradients_accumulate(replaying):
    stock, model = twins(ENCODER.build, replaying)
    batches, fired = [batch_of(ENCODER, [9, n, 5], replaying) for n in range(1, 5)], []
    for each in (stock, model):
        each.layers[0].ffn.up_proj.weight.register_hook(lambda grad: 2 * grad)
        each.layers[1].ffn.up_proj.weight.register_post_accumulate_grad_hook(fired.append)
        for batch in batches:
            real_part(ENCODER, each, *batch).square().mean().backward()
    assert_close(*([weight.grad for weight in each.parameters()] for each in (model, stock)), replaying)
    assert len(fired) == 8 and replays(model) == 3


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_around_the_stack_recomputes_the_same(replaying, is_reentrant):
    model = twins(lambda: al.TransformerEncoder(2, WIDTH, 2, 48, dropout=0.3), replaying)[1]
    x, lengths = batch_of(ENCODER, [9, 2, 5], replaying)

    def gradients(wrap):
        torch.manual_seed(1), model.zero_grad()
        wrap(lambda x: real_part(ENCODER, model, x, lengths), x.clone().requires_grad_()).square().sum().backward()
        return [weight.grad for weight in model.parameters()]

    exact = gradients(lambda run, x: run(x))
    for _ in range(3):
        assert_close(gradients(lambda run, x: checkpoint(run, x, use_reentrant=is_reentrant)), exact, replaying)


@pytest.mark.parametrize("name", ["bert", "torch.nn", "nemo"])
def test_checkpointed_blocks_are_packed(replaying, name):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    stock, model = twins(CASES[name].build, replaying)
    for each in (stock, model):
        if name == "bert":
            each.gradient_checkpointing_enable()
        else:
            each.layers[1] = checkpoint_wrapper(each.layers[1])
    for _ in range(2):
        batch = batch_of(CASES[name], [9, 2, 5], replaying)
        assert_close(*(step(CASES[name], each, *batch) for each in (model, stock)), replaying)
    assert outcomes(model) == {"ran without a graph: its blocks use activation checkpointing": 2}


@pytest.mark.parametrize("name", ["encoder", "torch.nn", "nemo", "bert"])
def test_compiled_blocks_are_packed(device, name):
    stock, model = twins(CASES[name].build, device)
    blocks = model.encoder.layer if name == "bert" else model.layers
    torch.compiler.reset()
    blocks[0].compile(backend="aot_eager", fullgraph=True)
    blocks[1] = torch.compile(blocks[1], backend="aot_eager", fullgraph=True)
    for lengths in ([9, 2, 5], [8, 2, 6]):
        batch = batch_of(CASES[name], lengths, device)
        assert_close(*(step(CASES[name], each, *batch) for each in (model, stock)), device)
    assert replays(model) == (device == "cuda") and "as before" not in al.describe(model), al.describe(model)


def test_functional_call_gets_its_gradients(replaying):
    (stock, model), (x, lengths) = twins(ENCODER.build, replaying), batch_of(ENCODER, [9, 2, 5], replaying)
    weights = {name: (2 * weight).detach().requires_grad_() for name, weight in stock.named_parameters()}

    def gradients(each):
        out = torch.func.functional_call(each, weights, x, {"mask": al.Padding(lengths)})
        return torch.autograd.grad(out[is_real(lengths, 9)].sin().sum(), list(weights.values()))

    for _ in range(3):
        assert_close(gradients(model), gradients(stock), replaying)


def test_second_derivatives_are_right_or_refused(replaying):
    stock, model, (x, lengths) = warmed(ENCODER, replaying)

    def penalised(each):
        leaf = x.clone().requires_grad_()
        loss = real_part(ENCODER, each, leaf, lengths)[:, 0].sum()
        return torch.autograd.grad(loss + torch.autograd.grad(loss, leaf, create_graph=True)[0].square().sum(), leaf)

    with pytest.raises(RuntimeError, match="create_graph"):
        penalised(model)
    stock.backend = model.backend = "naive"
    for _ in range(3):
        assert_close(penalised(model), penalised(stock), replaying)


def test_a_move_keeps_the_graphs_unless_it_moves_and_old_weights_are_let_go(replaying):
    _, model, batch = warmed(ENCODER, replaying)
    step(ENCODER, model.to(replaying), *batch)
    assert replays(model) == 2
    old = weakref.ref(model.layers[0].ffn.up_proj.weight)
    _assign(model), step(ENCODER, model, *batch), gc.collect()
    assert old() is None

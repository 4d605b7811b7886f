"""An optimised stack under DDP and FSDP2, whose hooks must fire."""

import copy

import pytest
import torch
from ranks import on_every_rank, summed
from replaying import CpuPool, outcomes, replays
from stack_cases import CASES, assert_close, batch_of, real_part, twins
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from attnlayers import describe, optimize, restore
from attnlayers.execution import _buckets, _graphs

CASE = CASES["torch.nn"]
SHARDED = "ran without a graph: FSDP moves its weights"


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp blocks", "fsdp first"])
@on_every_rank(sizes=[2], gpu=True)
def test_gradients_are_averaged_over_the_ranks(mesh, wrapper):
    device = mesh.device_type
    stock, inner = twins(CASE.build, device)
    model = DistributedDataParallel(inner) if wrapper == "ddp" else inner
    if wrapper == "fsdp first":
        restore(inner)
    for part in {"ddp": [], "fsdp": [inner]}.get(wrapper, [*inner.layers, inner]):
        fully_shard(part, mesh=mesh)
    if wrapper == "fsdp first":
        optimize(inner)
    torch.manual_seed(mesh.get_rank())
    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":
            patch.setattr(_graphs, "Pool", CpuPool), patch.setattr(_buckets, "most_host_limited", lambda *_: 2000)
        for longest in (9, 9 + 60 * mesh.get_rank(), 9, 9):  # so that the ranks capture in different steps
            batch, reference = batch_of(CASE, [longest, 2, 5], device), copy.deepcopy(stock)
            model.zero_grad()
            for each in (model, reference):
                real_part(CASE, each, *batch).square().mean().backward()
            got = [weight.grad if wrapper == "ddp" else weight.grad.full_tensor() for weight in model.parameters()]
            assert_close(got, [summed(weight.grad, mesh) / mesh.size() for weight in reference.parameters()], device)
    assert replays(inner) >= 2 if wrapper == "ddp" else outcomes(inner) == {SHARDED: 4}, describe(inner)
    assert_close(real_part(CASE, restore(model), *batch), real_part(CASE, stock, *batch), device)

"""The mma.sync kernels with the tiles that they take on cards with less shared memory, run on the card at hand."""

import pytest
import torch
from contract import assert_within_bounds, backend_results, exact_results, needs_cuda, random_inputs, with_gradients
from torch import bfloat16, float32

from attnlayers import Causal
from attnlayers.kernels.cuda.attention import programs
from attnlayers.kernels.cuda.attention.variants import Variant
from attnlayers.kernels.cuda.jit.compiler import Target


@pytest.fixture(params=[90, 80, 89], ids="sm{}".format)
def less_shared_memory(request, monkeypatch):
    limit = Target(request.param).shared_limit
    monkeypatch.setattr(
        Variant, "shared_limit", property(lambda own: min(limit, Target(own.architecture).shared_limit))
    )
    kernels = programs.forward_kernel, programs.backward_kernel
    for cached in kernels:
        cached.cache_clear()
    yield
    for cached in kernels:
        cached.cache_clear()


@needs_cuda
@pytest.mark.parametrize(
    ("dtype", "head_dim", "value_dim"),
    [
        *((bfloat16, *dims) for dims in [(32, 32), (56, 64), (96, 96), (128, 120), (192, 128), (248, 256)]),
        *((float32, *dims) for dims in [(40, 40), (72, 88), (128, 128)]),
    ],
    ids=str,
)
def test_each_cards_tiles_give_the_formulas_results(less_shared_memory, dtype, head_dim, value_dim):
    sizes = {"q_len": 301, "k_len": 333, "head_dim": head_dim, "value_dim": value_dim}
    arguments = with_gradients(random_inputs(torch.device("cuda"), dtype, key_heads=1, **sizes))
    exact = exact_results(arguments, [("Causal", {"offset": 40})])
    got, naive = (backend_results(backend, arguments | {"mask": Causal(40)}) for backend in ("cutlass_mma", "naive"))
    assert_within_bounds(got, exact, naive, "cutlass_mma")

"""The steps that are fused in inference on a GPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stack_cases import CASES, batch_of, real_part, twins

from attnlayers import TransformerEncoderLayer
from attnlayers.kernels.cuda.norm import launch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("dtype", launch.DTYPES)
@given(tokens=st.integers(1, 300), pieces=st.integers(1, 256), has_bias=st.booleans(), level=st.sampled_from([0, 30]))
def test_the_norm_of_a_sum_is_exact_to_its_rounding(dtype, tokens, pieces, has_bias, level):
    x, branch = (torch.randn(2, 1, tokens, 8 * pieces, device="cuda") + level).to(dtype)
    weight, bias = torch.randn(2, 8 * pieces, device="cuda").to(dtype)
    centred = (x + branch).double() - (x + branch).double().mean(2, keepdim=True)
    exact = centred / (centred.square().mean(2, keepdim=True) + 1e-3).sqrt() * weight.double() + bias * has_bias
    got = launch.norm_of_sum(x, branch, weight, bias if has_bias else None, 1e-3)
    torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-4)


def test_the_kernel_leaves_what_it_cannot_take():
    x, weight = torch.randn(4, 4096, device="cuda").half(), torch.ones(4096, device="cuda").half()
    wide, odd, strided = (x, weight), (x[:, :12].contiguous(), weight[:12]), (x[:, :16], weight[:16])
    mixed, misaligned = (x[:1, :16], weight[:16].float()), (x[:1, 1:17], weight[:16])
    assert not any(launch.norm_of_sum(t, t, w, None, 1e-5) for t, w in (wide, odd, strided, mixed, misaligned))


@pytest.mark.parametrize("name", ["encoder", "decoder", "torch.nn"])
def test_an_optimised_stack_uses_it_in_16_bits(name, monkeypatch):
    (stock, model), (x, lengths) = twins(CASES[name].build, "cuda"), batch_of(CASES[name], [9, 2, 5], "cuda")
    results, norm_of_sum = [], launch.norm_of_sum
    monkeypatch.setattr(launch, "norm_of_sum", lambda *given: results.append(norm_of_sum(*given)) or results[-1])
    model.half()
    with torch.no_grad():
        for _ in range(2):
            got = real_part(CASES[name], model, x.half(), lengths)
            torch.testing.assert_close(got.float(), real_part(CASES[name], stock, x, lengths), rtol=0.02, atol=0.02)
    assert results and all(result is not None for result in results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_relu_that_comes_with_its_product_hides_no_nan(dtype):
    block = TransformerEncoderLayer(64, 2, 256, device="cuda", dtype=dtype)
    x = torch.randn(2, 99, 64, device="cuda", dtype=dtype)
    x[1, 5, 3] = torch.nan
    with torch.no_grad():
        fused = block.ffn(x)
    torch.testing.assert_close(fused, block.ffn(x), equal_nan=True, rtol=0.02, atol=0.01)

"""The CUDA int8 kernels against the portable product on the CPU, which test_int8*.py hold to float64."""

import pytest
import torch
from contract import needs_cuda
from hypothesis import given
from hypothesis import strategies as st

from attnlayers.kernels.cuda.int8 import launch
from attnlayers.kernels.cuda.jit.compiler import Target
from attnlayers.kernels.int8 import portable

pytestmark = needs_cuda
DTYPES = [torch.float16, torch.bfloat16, torch.float32]


@pytest.fixture(params=["own", "mma.sync"])
def product(request, monkeypatch):
    """The launcher, with this card's kernels or with those that serve every card."""
    if request.param == "mma.sync":
        architecture = launch.target_for(0).architecture
        monkeypatch.setattr(launch, "target_for", lambda _: Target(architecture))
    return launch.int8_linear


def operands(tokens, width, features, dtype, outlier_share=0.02):
    x = torch.randn(tokens, width) * torch.rand(tokens, 1)
    x += 40 * torch.randn_like(x) * (torch.rand(width) < outlier_share) * (torch.rand_like(x) < 0.6)
    weight = torch.randint(-128, 128, (features, width), dtype=torch.int8)
    return [x.to(dtype), weight, torch.rand(features) / 1000, torch.randn(features).to(dtype)]


def on_gpu(tensors):
    return [None if tensor is None else tensor.cuda() for tensor in tensors]


def assert_matches(got, tensors, threshold=6.0, by_column=False):
    """Within the rounding of the result, and of the float32 sums."""
    x, *layer = tensors
    expected = portable.int8_linear(x.float(), *layer, threshold, by_column)
    assert got.dtype == x.dtype and got.is_contiguous()
    magnitude = x.float().abs() @ layer[0].float().abs().T * layer[1]
    slack = 2e-6 * magnitude + 2 * torch.finfo(x.dtype).eps * expected.abs() + 1e-7
    assert ((got.cpu().float() - expected).abs() <= slack).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(
    tokens=st.sampled_from([1, 5, 9, 16, 31, 33, 100, 257, 700]),
    width=st.sampled_from([1, 16, 50, 64, 144, 576, 4112]),
    features=st.sampled_from([1, 7, 24, 129, 1544]),
    outlier_share=st.sampled_from([0, 0.01, 0.43, 1]),
    threshold=st.sampled_from([6.0, 0.3, None]),
    by_column=st.booleans(),
    bias=st.sampled_from([None, "same", torch.float32]),
)
def test_the_kernels_match(product, dtype, tokens, width, features, outlier_share, threshold, by_column, bias):
    tensors = operands(tokens, width, features, dtype, outlier_share)
    tensors[3] = None if bias is None else tensors[3] if bias == "same" else tensors[3].to(bias)
    assert_matches(product(*on_gpu(tensors), threshold, by_column), tensors, threshold, by_column)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "features"), [(40, 20000), (250, 4000), (500, 4000), (2500, 4040), (2309, 2047)])
def test_blocks_that_take_many_tiles(product, dtype, tokens, features):
    tensors = operands(tokens, 272, features, dtype, outlier_share=0.4)
    tensors[0][300:600].clamp_(-6, 6)  # tiles with outliers and without
    assert_matches(product(*on_gpu(tensors), 6.0, False), tensors)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 2, 9]), min_size=1, max_size=70)
    | st.lists(st.integers(0, 600), min_size=1, max_size=5),
    features=st.sampled_from([7, 136, 1544]),
    outlier_share=st.sampled_from([0, 0.01, 0.43]),
    by_column=st.booleans(),
)
def test_groups_match(product, dtype, sizes, features, outlier_share, by_column):
    x, weight, scale, _ = operands(sum(sizes), 400, len(sizes) * features, dtype, outlier_share)
    layer, ends = (weight.view(-1, features, 400), scale.view(-1, features)), torch.tensor(sizes).cumsum(0)
    got = product(*on_gpu([x, *layer]), None, 6.0, by_column, ends.cuda())
    exact = portable.int8_linear(x.float(), *layer, None, 6.0, by_column, ends)
    magnitude = portable.int8_linear(x.float().abs(), layer[0].clamp(min=-127).abs(), layer[1], None, None, False, ends)
    slack = 2e-6 * magnitude + 2 * torch.finfo(dtype).eps * exact.abs() + 1e-7
    assert ((got.cpu().float() - exact).abs() <= slack).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("columns", [slice(None), slice(16, 48), slice(3, 19)], ids=str)
def test_dequantising(dtype, columns):
    _, weight, scale, _ = on_gpu(operands(1, 80, 301, dtype))
    piece = weight[:, columns], scale[:, None].expand_as(weight)[:, columns]
    assert torch.equal(launch.dequantized(*piece, dtype), (piece[0] * piece[1]).to(dtype))


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("start", [0, 1])
def test_strided_operands(product, tokens, start):
    tensors = operands(tokens, 64, 40, torch.float16)
    x, weight, scale, bias = on_gpu(tensors)
    wide = torch.full((tokens, 96), torch.nan, dtype=x.dtype, device="cuda")
    wide[:, start : start + 64] = x
    scale, bias = (vector.repeat_interleave(2)[::2] for vector in (scale, bias))
    assert_matches(product(wide[:, start : start + 64], weight.T.contiguous().T, scale, bias, 6.0, False), tensors)


@pytest.mark.parametrize("tokens", [4, 70])
@pytest.mark.parametrize(("threshold", "by_column"), [(6.0, False), (6.0, True), (None, False)])
def test_a_token_that_is_not_finite_harms_no_other(product, tokens, threshold, by_column):
    x, *layer = on_gpu(operands(tokens, 64, 24, torch.float16))
    x[1, 0], x[2, 40] = torch.nan, torch.inf
    finite = product(x, *layer, threshold, by_column).isfinite()
    assert not finite[1:3].any() and finite[0].all() and finite[3:].all()


@pytest.mark.parametrize("tokens", [1, 40])
def test_the_widest_layer_does_not_overflow(product, tokens):
    width = portable.MAX_IN_FEATURES
    x, weight = torch.ones(tokens, width).cuda(), torch.full((8, width), -128, dtype=torch.int8).cuda()
    x[:, -1] = 1025
    out = product(x, weight, torch.full((8,), 1 / 128).cuda(), None, 6.0, False)
    torch.testing.assert_close(out, torch.full_like(out, -width - 1024))


def test_a_graph_follows_the_outlier_count(product):
    x, *layer = on_gpu(tensors := operands(100, 256, 64, torch.float16, outlier_share=0))
    product(x, *layer, 6.0, False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = product(x, *layer, 6.0, False)
    for share in (1, 0, 0.1):
        tensors[0] = operands(100, 256, 64, torch.float16, share)[0]
        x.copy_(tensors[0])
        graph.replay()
        assert_matches(out, tensors)

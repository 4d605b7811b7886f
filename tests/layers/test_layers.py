"""MultiHeadAttention and set_backend."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layer_checks import (
    assert_same_with_gradients,
    attention_formula,
    common_backends,
    every_backend,
    half_dtypes,
    masks,
)
from reference import error
from torch import nn

from attnlayers import Causal, MultiHeadAttention, Padding, UnsupportedError, Window, set_backend


@common_backends
@given(data=st.data())
def test_matches_the_formula(device, backend, data):
    torch.manual_seed(0)
    batch, kv_heads, group = (data.draw(st.integers(1, 3)) for _ in range(3))
    embed_dim, head_dim, q_len = (data.draw(st.integers(1, 12)) for _ in range(3))
    inputs = data.draw(st.integers(1, 3), label="how many of query, key and value are given")
    kv_dim, k_len = (embed_dim, q_len) if inputs == 1 else (data.draw(st.integers(1, 12)) for _ in range(2))
    options = {"num_kv_heads": kv_heads, "head_dim": head_dim, "kv_dim": kv_dim, "bias": data.draw(st.booleans())}
    layer = MultiHeadAttention(embed_dim, kv_heads * group, **options, backend=backend, device=device)
    shapes = [(batch, q_len, embed_dim), (batch, k_len, kv_dim), (batch, k_len, kv_dim)][:inputs]
    tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    mask, visible = data.draw(masks(batch, q_len, k_len, device))
    bias = None
    if data.draw(st.booleans()):
        bias = torch.randn(1, kv_heads * group, q_len, k_len, device=device, requires_grad=True)

    out, weights = layer(*tensors, mask=mask, attn_bias=bias, need_weights=True)
    exact, exact_weights = attention_formula(layer, *(tensors + tensors[-1:] * 2)[:3], visible, bias)
    assert error(weights, exact_weights) < 1e-5
    assert torch.equal(out, layer(*tensors, mask=mask, attn_bias=bias))
    leaves = [*tensors, *layer.parameters(), *([] if bias is None else [bias])]
    assert_same_with_gradients(out, exact, leaves, leaves)


@half_dtypes
@pytest.mark.parametrize("k_len", [77, 200])
def test_16_bit_cross_attention_on_every_backend(device, dtype, k_len):
    layer = MultiHeadAttention(96, 4, num_kv_heads=2, head_dim=64, kv_dim=40, device=device, dtype=dtype)
    x, memory = (torch.randn(shape, device=device, dtype=dtype) for shape in [(2, 150, 96), (2, k_len, 40)])
    lengths = torch.tensor([k_len, 30], device=device)
    visible = torch.arange(k_len, device=device) < lengths[:, None, None, None]
    exact, exact_weights = attention_formula(layer, x, memory, memory, visible)
    errors, eps = {}, torch.finfo(dtype).eps
    for layer.backend in every_backend(device):
        with torch.no_grad():
            out, weights = layer(x, memory, mask=Padding(lengths), need_weights=True)
        assert out.dtype == weights.dtype == dtype
        assert error(weights, exact_weights) < 2 * eps
        errors[layer.backend] = error(out, exact)
    assert errors["naive"] < 4 * eps
    assert max(errors.values()) <= 2 * errors["naive"] + 2 * eps, errors


@common_backends
def test_matches_torch_nn(device, backend):
    theirs = nn.MultiheadAttention(24, 3, kdim=10, vdim=10, batch_first=True, device=device, dtype=torch.float64)
    nn.init.normal_(theirs.in_proj_bias)
    ours = MultiHeadAttention(24, 3, kv_dim=10, backend=backend, device=device)
    state = theirs.out_proj.state_dict(prefix="out_proj.")
    for name, bias in zip("qkv", theirs.in_proj_bias.chunk(3), strict=True):
        state |= {f"{name}_proj.weight": getattr(theirs, f"{name}_proj_weight"), f"{name}_proj.bias": bias}
    ours.load_state_dict(state)
    inputs = [torch.randn(2, *shape, device=device, requires_grad=True) for shape in [(5, 24), (7, 10), (7, 10)]]
    is_padding = torch.arange(7, device=device) >= torch.tensor([[7], [3]], device=device)

    out, weights = ours(*inputs, mask=Padding([7, 3]), need_weights=True)
    exact, exact_weights = theirs(*(x.double() for x in inputs), is_padding, average_attn_weights=False)
    assert error(weights, exact_weights) < 1e-5
    assert_same_with_gradients(out, exact, [*inputs, ours.k_proj.weight], [*inputs, theirs.k_proj_weight])


@common_backends
def test_padding_with_a_window_has_finite_gradients(device, backend):
    layer = MultiHeadAttention(8, 2, backend=backend, device=device)
    x = torch.randn(1, 6, 8, device=device, requires_grad=True)
    layer(x, mask=Padding([3]) & Window(1, 1))[:, :3].sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *layer.parameters()))
    assert x.grad[:, :3].all() and not x.grad[:, 3:].any()


@common_backends
def test_a_wholly_masked_head_gives_zero(device, backend):
    layer = MultiHeadAttention(8, 2, backend=backend, device=device)
    layer.out_proj = nn.Identity()
    mask = torch.tensor([True, False], device=device).view(1, 2, 1, 1)
    out, weights = layer(torch.randn(2, 5, 8, device=device), mask=mask, need_weights=True)
    assert out.isfinite().all() and out[..., :4].all()
    assert not out[..., 4:].any() and not weights[:, 1].any()


@pytest.mark.parametrize("need_weights", [False, True])
def test_each_projection_is_called_once(device, need_weights):
    layer, calls = MultiHeadAttention(8, 2, device=device).eval(), []
    for name, child in layer.named_children():
        child.register_forward_hook(lambda *_, name=name: calls.append(name))
    with torch.no_grad():
        layer(torch.randn(1, 3, 8, device=device), need_weights=need_weights)
    assert calls == ["q_proj", "k_proj", "v_proj", "out_proj"]


def test_heads_reach_attend_as_views_of_the_projections():
    projected, received = [], []

    class Spy(MultiHeadAttention):
        def attend(self, *heads, **options):
            received.extend(head.data_ptr() for head in heads)
            return super().attend(*heads, **options)

    layer = Spy(8, 2)
    for projection in (layer.q_proj, layer.k_proj, layer.v_proj):
        projection.register_forward_hook(lambda module, inputs, out: projected.append(out))
    layer(torch.randn(2, 3, 8))
    assert received == [tensor.data_ptr() for tensor in projected]


def test_projections_may_be_weightless_shards_of_the_heads():
    class Shard(nn.Module):
        def __init__(self, matrix):
            super().__init__()
            self.matrix = matrix.detach()

        def forward(self, x):
            return x @ self.matrix.T

    layer, x = MultiHeadAttention(16, 4, num_kv_heads=2, bias=False), torch.randn(2, 5, 16)
    ranks = [copy.deepcopy(layer) for _ in range(2)]
    for index, rank in enumerate(ranks):
        for name, projection in layer.named_children():
            setattr(rank, name, Shard(projection.weight.chunk(2, int(name == "out_proj"))[index]))
    torch.testing.assert_close(sum(rank(x, mask=Causal()) for rank in ranks), layer(x, mask=Causal()))


def test_overrides_reach_the_output_and_the_weights():
    class RecencyOnly(MultiHeadAttention):
        def project(self, query, key, value):
            query, key, value = super().project(query, key, value)
            return query * 0, key, value

        def attend(self, query, key, value, *, attn_bias=None, **options):
            recency = torch.arange(1.0, key.shape[2] + 1).log().view(1, 1, 1, -1)
            return super().attend(query, key, value, attn_bias=recency, **options)

    layer, x = RecencyOnly(8, 2), torch.randn(1, 4, 8)
    out, weights = layer(x, need_weights=True)
    shares = torch.tensor([0.1, 0.2, 0.3, 0.4])
    torch.testing.assert_close(weights, shares.expand(1, 2, 4, 4))
    torch.testing.assert_close(out, layer.out_proj(layer.v_proj(shares @ x[0])).expand(1, 4, 8))


@common_backends
def test_dropout_is_for_training_only_and_spares_the_returned_weights(device, backend):
    layer = MultiHeadAttention(16, 2, dropout=0.5, backend=backend, device=device)
    x = torch.randn(2, 9, 16, device=device)
    exact, exact_weights = attention_formula(layer, x, x, x)
    out, weights = layer(x, need_weights=True)
    assert error(out, exact) > 1e-2
    assert error(weights, exact_weights) < 1e-5
    assert error(layer.eval()(x), exact) < 1e-5


@half_dtypes
def test_autocast(device, dtype):
    layer, x = MultiHeadAttention(128, 2, device=device), torch.randn(2, 20, 128, device=device)
    exact, _ = attention_formula(layer, x, x, x, Causal().to_dense(20, 20, device=device))
    for layer.backend in every_backend(device):
        with torch.autocast(device, dtype), torch.no_grad():
            out, weights = layer(x, mask=Causal(), need_weights=True)
        assert out.dtype == weights.dtype == dtype
        assert error(out, exact) < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(0, 3, 4), (2, 0, 4), (2, 3, 0), (0, 0, 0)])
def test_empty_inputs(device, batch, q_len, k_len):
    layer = MultiHeadAttention(128, 2, num_kv_heads=1, device=device, dtype=torch.float16)
    x, memory = (torch.randn(batch, length, 128, device=device).half() for length in (q_len, k_len))
    for layer.backend in every_backend(device):
        with torch.no_grad():
            out, weights = layer(x, memory, mask=Causal(), need_weights=True)
        assert weights.shape == (batch, 2, q_len, k_len)
        assert torch.equal(out, layer.out_proj.bias.expand(batch, q_len, 128))
    layer(x, memory).sum().backward()
    assert not layer.k_proj.weight.grad.any()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_keeps_the_backend_and_is_independent(clone):
    layer, x = MultiHeadAttention(8, 2, backend="naive"), torch.randn(1, 3, 8)
    twin = clone(layer)
    assert twin.backend == "naive" and torch.equal(twin(x), layer(x))
    twin.backend = "sdpa"
    assert layer.backend == "naive"


def test_the_named_backend_runs_the_call(device):
    layer = MultiHeadAttention(8, 2, backend="cutlass", device=device, dtype=torch.float64)
    with pytest.raises(UnsupportedError, match="cutlass"):
        layer(torch.randn(1, 3, 8, device=device, dtype=torch.float64), need_weights=True)


def test_set_backend_reaches_every_layer():
    model = nn.Sequential(nn.Linear(8, 8), nn.ModuleDict({"a": MultiHeadAttention(8, 2)}), MultiHeadAttention(8, 1))
    set_backend(model, "sdpa")
    assert model[1]["a"].backend == model[2].backend == "sdpa"
    assert repr(model).count("backend='sdpa'") == 2


def test_a_failed_switch_changes_nothing():
    class NeverSdpa(MultiHeadAttention):
        @MultiHeadAttention.backend.setter
        def backend(self, name):
            if name == "sdpa":
                raise ValueError("not sdpa")
            MultiHeadAttention.backend.fset(self, name)

    model = nn.Sequential(MultiHeadAttention(8, 2, backend="naive"), NeverSdpa(8, 2))
    for name, exception in [("sdpa", ValueError), ("flash", ValueError), (None, TypeError)]:
        with pytest.raises(exception):
            set_backend(model, name)
        assert [layer.backend for layer in model] == ["naive", "auto"]
    with pytest.raises(ValueError, match="backend must be one of"):
        model[0].backend = "flash"


def test_set_backend_needs_a_layer():
    with pytest.raises(ValueError, match="no attnlayers layer"):
        set_backend(nn.MultiheadAttention(8, 2), "sdpa")
    with pytest.raises(TypeError, match="Module"):
        set_backend("sdpa", MultiHeadAttention(8, 2))


@pytest.mark.parametrize(
    ("options", "exception", "message"),
    [
        ({"embed_dim": 0}, ValueError, "embed_dim must be at least 1"),
        ({"embed_dim": 8.0}, TypeError, "embed_dim must be an int"),
        ({"num_heads": 0}, ValueError, "num_heads must be at least 1"),
        ({"num_heads": 3}, ValueError, "num_heads must divide embed_dim"),
        ({"num_kv_heads": 3}, ValueError, "num_kv_heads must divide num_heads"),
        ({"head_dim": 0}, ValueError, "head_dim"),
        ({"kv_dim": -1}, ValueError, "kv_dim"),
        ({"dropout": 1.0}, ValueError, "dropout"),
        ({"bias": torch.zeros(8)}, TypeError, "bias must be a bool"),
        ({"backend": "flash"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_constructor_arguments(options, exception, message):
    with pytest.raises(exception, match=message):
        MultiHeadAttention(**{"embed_dim": 8, "num_heads": 4} | options)


@pytest.mark.parametrize(
    ("options", "exception", "message"),
    [
        ({"query": torch.zeros(3, 8)}, ValueError, r"query\[None\]"),
        ({"query": torch.zeros(2, 3, 7)}, ValueError, r"query must be \(batch, length, 8\)"),
        ({"query": torch.zeros(2, 3, 8).long()}, TypeError, "query must be a float tensor"),
        ({"key": None}, ValueError, "key must be given"),
        ({"key": Causal()}, TypeError, "key must be a float tensor"),
        ({"key": torch.zeros(2, 4, 8)}, ValueError, r"key must be \(batch, length, 6\)"),
        ({"key": torch.zeros(1, 4, 6)}, ValueError, "batch size"),
        ({"value": torch.zeros(2, 5, 6)}, ValueError, "value must have the key's shape"),
        ({"key": None, "value": torch.zeros(2, 3, 6)}, ValueError, "without key"),
        ({"mask": torch.zeros(3, 4)}, TypeError, "attn_bias="),
        ({"attn_bias": torch.zeros(3, 4).bool()}, TypeError, "mask="),
        ({"need_weights": "yes"}, TypeError, "need_weights"),
    ],
)
def test_bad_forward_arguments(options, exception, message):
    with pytest.raises(exception, match=message):
        MultiHeadAttention(8, 2, kv_dim=6)(**{"query": torch.zeros(2, 3, 8), "key": torch.zeros(2, 4, 6)} | options)

"""The position terms against their definitions in float64, on every backend, whole and in blocks."""

import math

import pytest
import strategies
import torch
from contract import random_inputs
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_checks import route, take_blocks  # noqa: F401
from reference import Definitions, error
from term_cases import HEAD_DIM, Call, cases, peak_requested, term_parts

import attnlayers
from attnlayers import ALiBi, Causal, DistanceBias, Padding, RelativeKeys, Window, attention, explain

pytestmark = pytest.mark.filterwarnings("ignore:the queries and the keys are packed apart")


@settings(max_examples=150)
@given(case=cases(), height=st.sampled_from([None, 4, 7]))
def test_any_terms_under_any_mask(case, height):
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        if height:
            take_blocks(patch, height)
        Call(case, "cpu", torch.float64).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@settings(max_examples=12)
@given(case=cases(), height=st.sampled_from([None, 8]))
def test_rounding_errors(device, dtype, case, height):
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        if height:
            take_blocks(patch, height)
        Call(case, device, dtype).check()


@pytest.mark.parametrize("height", [None, 128], ids=["whole", "blocks"])
def test_all_three_over_many_tiles(device, monkeypatch, height):
    if height:
        take_blocks(monkeypatch, height)
    parts = [("Window", {"left": 150, "right": 20}), ("Padding", {"key_lengths": [300, 170]})]
    terms = [
        ("RelativeKeys", {"query": (2, 2, 260, HEAD_DIM), "keys": (2, 99, HEAD_DIM)}, {"scale": None}),
        ("DistanceBias", {"table": (2, 40), "gate": (2, 2, 260)}, {}),
        ("ALiBi", {"slopes": (2,)}, {}),
    ]
    call = Call(((2, 2, 260, 300), parts, None, terms, None, {"scale": 0.25}), device, torch.float32)
    call.tensors[2, "slopes"] = torch.tensor([0.02, 0.1], device=device)
    call.check()


@given(data=st.data())
def test_to_dense_is_the_definition(data):
    shape, _ = data.draw(strategies.masks([]))
    kind, sizes, options = data.draw(term_parts(shape, st.sampled_from([None, 3, [-2] * shape[0]])))
    tensors = {name: torch.randn(size).half() for name, size in sizes.items()}
    dense = getattr(attnlayers, kind)(**tensors, **options).to_dense(*shape[2:])
    options |= {"scale": options["scale"] or HEAD_DIM**-0.5} if "scale" in options else {}
    exact = getattr(Definitions(*shape), kind)(**{name: t.double() for name, t in tensors.items()}, **options)
    assert dense.dtype == torch.float32 and error(dense.expand(shape), exact.expand(shape)) < 1e-6


@pytest.mark.parametrize("heads", [1, 6, 8, 12])
def test_the_papers_slopes_are_blooms(heads):
    bloom = pytest.importorskip("transformers.models.bloom.modeling_bloom")
    slopes = bloom.build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    torch.testing.assert_close(-ALiBi(heads).to_dense(1, 2)[0, :, 0, 0], slopes)


@pytest.mark.parametrize("is_decoder", [False, True])
def test_t5s_buckets_as_a_distance_bias(is_decoder):
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    config = t5.T5Config(d_model=8, d_kv=4, num_heads=2, is_decoder=is_decoder)
    layer, far = t5.T5Attention(config, has_relative_attention_bias=True, layer_idx=0), 128
    buckets = layer._relative_position_bucket(torch.arange(-far, far + 1), bidirectional=not is_decoder)
    ours, theirs = (
        DistanceBias(layer.relative_attention_bias(buckets).T).to_dense(300, 300),
        layer.compute_bias(300, 300),
    )
    assert torch.equal(ours, theirs)
    weight, upstream = layer.relative_attention_bias.weight, torch.randn_like(theirs)
    assert error(*(torch.autograd.grad(bias, weight, upstream)[0].double() for bias in (ours, theirs))) < 1e-5


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("sinks", [None, torch.tensor([-1e9, 0.0])], ids=["plain", "sinks"])
def test_a_tensors_large_level_rounds_no_term_away_and_its_finfo_min_hides(sinks):
    arguments, level = random_inputs("cpu", torch.float32), torch.full((9, 11), -1e9)
    hiding = torch.zeros(9, 11, dtype=torch.float16).index_fill(0, torch.tensor([2]), torch.finfo(torch.float16).min)
    out, lse = attention(**arguments, bias=level + ALiBi(2), sinks=sinks, return_lse=True)
    lowered = None if sinks is None else sinks + 1e9
    torch.testing.assert_close(out, attention(**arguments, bias=ALiBi(2), sinks=lowered))
    assert (lse[:, 0] == -1e9).all()
    for bias in (ALiBi(2) + hiding, hiding + ALiBi(2) + torch.ones(9, 11, dtype=torch.float16)):
        assert not attention(**arguments, bias=bias)[:, :, 2].any()


@pytest.mark.usefixtures("route")
def test_nan_in_a_terms_padded_rows_reaches_no_gradient():
    arguments, rows = random_inputs("cpu", torch.float32), torch.randn(2, 2, 9, 16)
    tables = torch.randn(2, 7, 16, requires_grad=True), torch.randn(2, 7, requires_grad=True)

    def gradients():
        bias = RelativeKeys(rows, tables[0]) + DistanceBias(tables[1], gate=rows[..., 0])
        return torch.autograd.grad(attention(**arguments, mask=Padding([11, 4], [9, 4]), bias=bias).sum(), tables)

    clean = gradients()
    rows[1, :, 4:] = math.nan
    torch.testing.assert_close(gradients(), clean)


@pytest.mark.usefixtures("route")
def test_autocast_casts_relative_keys_and_rounds_no_product():
    arguments, rows, keys = random_inputs("cpu", torch.float32), torch.randn(2, 2, 9, 16), torch.randn(2, 7, 16)
    with torch.autocast("cpu", torch.bfloat16):
        got, dense = attention(**arguments, bias=RelativeKeys(rows, keys)), RelativeKeys(rows, keys).to_dense(9, 11)
    halves = {name: tensor.bfloat16() for name, tensor in arguments.items()}
    assert torch.equal(got, attention(**halves, bias=RelativeKeys(rows.bfloat16(), keys.bfloat16())))
    assert torch.equal(dense, RelativeKeys(rows, keys).to_dense(9, 11))


def test_backward_sees_the_dropout_of_forward(device, monkeypatch):
    take_blocks(monkeypatch, 4)
    arguments = random_inputs(device, torch.float32)
    value = arguments["value"].requires_grad_()
    out = attention(**arguments, bias=ALiBi(2), dropout_p=0.5)
    upstream = torch.randn_like(out)
    (gradient,) = torch.autograd.grad(out, value, upstream)
    torch.testing.assert_close((gradient * value).sum(), (out * upstream).sum(), atol=1e-3, rtol=1e-3)
    assert not torch.equal(out, attention(**arguments, bias=ALiBi(2), dropout_p=0.5))


def test_memory_is_linear(device):
    def peak(length):
        query, keys = torch.randn(1, 1, length, 16, device=device), torch.randn(1, 2 * length, 16, device=device)
        bias = RelativeKeys(query.requires_grad_(), keys.requires_grad_()) + ALiBi(1)

        def step():
            return torch.autograd.grad(attention(query, query, query, bias=bias).sum(), (query, keys))

        step()
        return peak_requested(step, device)

    length = 1024 if device == "cpu" else 4096
    assert peak(2 * length) < 2.1 * peak(length)


def test_explain_names_the_rewrite():
    short, long = (random_inputs("cpu", torch.float32, q_len=n, k_len=n) for n in (9, 600))
    assert explain(**short, bias=ALiBi(2), backend="sdpa").kernel.endswith("the position terms as a dense bias")
    assert explain(**long, bias=ALiBi(2), backend="sdpa").kernel.endswith("dense bias, 128 queries at a time")
    assert explain(**long, bias=ALiBi(2), softcap=5.0, backend="sdpa").backend is None


def test_offsets_that_conflict_raise_and_a_terms_own_decides():
    arguments, mask = random_inputs("cpu", torch.float32), Causal(1) & Window(5, 5, 3)
    for conflicting in (mask, Causal() & Window(5, 5, 3), Causal([1, 2]) & Window(5, 5, [1, 3])):
        with pytest.raises(ValueError, match="conflict, so give the position term its own offset"):
            attention(**arguments, mask=conflicting, bias=ALiBi(2))
    with pytest.raises(ValueError, match="offset, 0, conflicts"):
        attention(**arguments, mask=Causal(1), bias=ALiBi(2, offset=0))
    term = ALiBi(2, offset=3)
    assert torch.equal(
        attention(**arguments, mask=mask, bias=term), attention(**arguments, mask=mask, bias=term.to_dense(9, 11))
    )


ROWS, KEYS, TABLE = torch.zeros(2, 2, 9, 16), torch.zeros(2, 5, 16), torch.zeros(2, 5)
BAD = [
    (lambda: ALiBi(3), ValueError, "slopes must be the number of query heads, 2"),
    (lambda: ALiBi(0.5), TypeError, "slopes must be a float tensor, or the number of heads"),
    (lambda: ALiBi(torch.ones(3, 2)), ValueError, r"slopes must have shape \(2 or 1, 2\)"),
    (lambda: ALiBi(torch.ones(2, device="meta")), ValueError, "slopes must be on the device"),
    (lambda: ALiBi(2, offset=[0]), ValueError, "offset must have one entry per sample"),
    (lambda: DistanceBias(TABLE.long()), TypeError, "table must be a float16"),
    (lambda: DistanceBias(TABLE[0]), ValueError, r"table must be \(H or 1, N\)"),
    (lambda: DistanceBias(TABLE[:, :0]), ValueError, "at least one entry"),
    (lambda: DistanceBias(TABLE.T), ValueError, r"table must have shape \(2 or 1, any\)"),
    (lambda: DistanceBias(TABLE, center=1.0), TypeError, "center must be an int"),
    (lambda: DistanceBias(TABLE, gate=torch.ones(2, 2, 11)), ValueError, "gate must have shape"),
    (lambda: RelativeKeys(ROWS[:, :, :8], KEYS), ValueError, r"RelativeKeys' query must have shape \(2, 2, 9, 16\)"),
    (lambda: RelativeKeys(ROWS, KEYS[..., :8]), ValueError, "keys must have the query's head dim"),
    (lambda: RelativeKeys(ROWS, torch.zeros(3, 5, 16)), ValueError, "keys must have 1 head or the query's 2"),
    (lambda: RelativeKeys(ROWS, KEYS.half()), TypeError, "keys must have the call's dtype"),
    (lambda: RelativeKeys(ROWS, KEYS, scale=torch.ones(())), TypeError, "scale must be a Python number"),
    (lambda: ALiBi(2) + torch.ones(9, 11, dtype=torch.bool), TypeError, "pass what is visible as mask="),
    (lambda: ALiBi(2) + torch.ones(9, 10), ValueError, "a 2-D bias must be"),
    (lambda: type("Mine", (ALiBi,), {"to_dense": None})(2), TypeError, "Mine overrides to_dense"),
]


@pytest.mark.parametrize(("term", "kind", "message"), BAD, ids=[row[2] for row in BAD])
def test_a_bad_term_is_named(term, kind, message):
    with pytest.raises(kind, match=message):
        attention(**random_inputs("cpu", torch.float32), bias=term())


def every_term(query, keys, table, plane):
    bias = plane + RelativeKeys(query, keys) + DistanceBias(table, gate=query[..., 0]) + ALiBi(query.shape[1])
    return attention(query, query, query, mask=Window(20, 9), bias=bias + plane, return_lse=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_terms_are_built_inside_one_compiled_graph(device, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(every_term, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for index, length in enumerate([37, 5, 600] if dynamic else [37]):
        shapes = (3, 2, length, 16), (2, 7, 16), (2, 9), (1, 1, 1, length)
        inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]

        def results(function, inputs=inputs):
            out, lse = function(*inputs)
            return out, lse, *torch.autograd.grad(out.square().sum() + lse.sum(), inputs)

        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got = results(compiled)
        assert max(error(one, other.double()) for one, other in zip(got, results(every_term), strict=True)) < 1e-4


@pytest.mark.parametrize("offsets", [0, 1, 2])
def test_an_exported_program_is_saved_and_trains_at_another_length(tmp_path, offsets):
    class Model(torch.nn.Module):
        def forward(self, query, table, offset):
            bias = DistanceBias(table, offset=offset if offsets else None) + ALiBi(
                2, offset=offset if offsets > 1 else 0
            )
            return attention(query, query, query, mask=Window(20, 9), bias=bias, backend="sdpa")

    def inputs(length):
        return torch.randn(2, 2, length, 16), torch.randn(2, 7, requires_grad=True), torch.tensor([1, -2])

    shapes = {2: torch.export.Dim("length", min=3)}, None, None
    torch.export.save(torch.export.export(Model(), inputs(37), dynamic_shapes=shapes), tmp_path / "model.pt2")
    given = inputs(50)
    outs = torch.export.load(tmp_path / "model.pt2").module()(*given), Model()(*given)
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), given[1]) for out in outs), atol=1e-4, rtol=1e-4
    )


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_a_long_call_is_traced_whole():
    def run(query, table):
        return attention(query, query, query, bias=DistanceBias(table) + ALiBi(2), backend="sdpa")

    table, other = torch.randn(2, 9), torch.randn(1, 2, 615, 16)
    traced = torch.jit.trace(run, (torch.randn(1, 2, 600, 16), table))
    torch.testing.assert_close(traced(other, table), run(other, table))


def test_inductor_runs_the_blocks(inductor, monkeypatch):
    take_blocks(monkeypatch, 4)
    torch.compiler.reset()
    arguments, table = random_inputs("cpu", torch.float32), torch.randn(2, 5, requires_grad=True)

    def run(table):
        return attention(**arguments, mask=Causal(), bias=DistanceBias(table))

    gradients = [
        torch.autograd.grad(f(table), table, arguments["query"]) for f in (torch.compile(run, fullgraph=True), run)
    ]
    torch.testing.assert_close(*gradients)

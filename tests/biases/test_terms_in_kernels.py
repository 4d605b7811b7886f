"""The position terms that our kernels compute themselves, over many tiles."""

import contextlib
from functools import partial
from typing import NamedTuple

import pytest
import strategies
import torch
from contract import needs_cuda, random_inputs, results, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import error
from term_cases import Call, agree_on_an_offset, peak_requested, term_parts
from torch import bfloat16, float16, float32

from attnlayers import ALiBi, Causal, DistanceBias, Global, Packed, Padding, RelativeKeys, Window, attention, explain

pytestmark = pytest.mark.filterwarnings("ignore:the queries and the keys are packed apart")
BACKENDS = {"cpu": ["block_sparse"], "cuda": ["cutlass", "cutlass_mma"]}


class Row(NamedTuple):
    """What selects the compiled kernels."""

    term: str
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    masks: tuple = ()
    plane: str | None = None
    softcap: float | None = None
    deterministic: bool = False

    def __str__(self):
        return "-".join(str(word).removeprefix("torch.") for word in (*self[:4], *self.masks, *self[5:]) if word)


ROWS = [
    Row("RelativeKeys", bfloat16, 64, 64),
    Row("RelativeKeys", float16, 128, 128),
    Row("RelativeKeys", float16, 44, 44, ("Dense",), deterministic=True),
    Row("RelativeKeys", bfloat16, 80, 32, ("Longformer",), "k", softcap=3.0),
    Row("RelativeKeys", float16, 32, 128, ("BlockSparse",), "qk", deterministic=True),
    Row("RelativeKeys", float32, 24, 24),
    Row("RelativeKeys", float32, 64, 64, deterministic=True),
    Row("RelativeKeys", float32, 128, 128),
    Row("DistanceBias", bfloat16, 64, 64),
    Row("DistanceBias", float16, 256, 256, ("Dense",), deterministic=True),
    Row("gated", float16, 64, 64, plane="k"),
    Row("gated", bfloat16, 128, 128, softcap=3.0, deterministic=True),
    Row("gated", float32, 64, 64),
    Row("ALiBi", bfloat16, 128, 128),
    Row("ALiBi", float16, 64, 64, ("Longformer",), deterministic=True),
    Row("ALiBi", float32, 32, 32, plane="qk"),
]


@contextlib.contextmanager
def deterministic(mode=True):
    torch.use_deterministic_algorithms(mode)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@st.composite
def cases(draw, row, longest):
    names = [*draw(st.lists(st.sampled_from(strategies.INTERVAL_MASKS), max_size=2)), *row.masks]
    batch = 1 if "Packed" in names else draw(st.sampled_from([2, 1]))
    q_len = draw(strategies.lengths(1, longest))
    shape = batch, draw(st.sampled_from([2, 3])), q_len, draw(st.just(q_len) | strategies.lengths(1, longest))
    parts = [draw(strategies.mask_part(name, shape)) for name in names]
    offset, own_offset = agree_on_an_offset(draw, shape, parts)
    name = "DistanceBias" if row.term == "gated" else row.term
    term = draw(term_parts(shape, st.just(own_offset), [name], row.head_dim, row.term == "gated"))
    plane = row.plane and draw(strategies.plane_shapes(row.plane, shape))
    options = {"scale": row.head_dim**-0.5, "softcap": row.softcap}
    options |= draw(st.sampled_from([{}, {"return_lse": True, "sinks": True}]))
    return shape, parts, offset, [term], plane, options


@pytest.mark.parametrize("row", ROWS, ids=str)
@given(data=st.data())
@settings(max_examples=8)
def test_a_term_matches_float64(device, row, data):
    torch.manual_seed(0)
    case = data.draw(cases(row, 600 if device == "cuda" else 270))
    call = Call(case, device, row.dtype, head_dim=row.head_dim, value_dim=row.value_dim)
    with deterministic(row.deterministic):
        call.check(BACKENDS[device])


def learned_term(kind, query, entries=99):
    """The term, and its tensors."""
    _, heads, _, head_dim = query.shape
    shapes = {
        "ALiBi": [(heads,)],
        "gated": [(heads, entries), query.shape[:3]],
        "RelativeKeys": [query.shape, (heads, entries, head_dim)],
    }[kind]
    tensors = [(torch.rand(shape) - 0.2).to(query).requires_grad_() for shape in shapes]
    make = {"ALiBi": ALiBi, "gated": lambda table, gate: DistanceBias(table, gate=gate), "RelativeKeys": RelativeKeys}
    return make[kind](*tensors), tensors


each_kind = pytest.mark.parametrize("kind", ["ALiBi", "gated", "RelativeKeys"])


@each_kind
def test_the_kernels_take_the_term_as_it_is_in_linear_memory(device, kind):
    def peak(length):
        query = torch.randn(1, 1, length, 64).to(device, bfloat16).requires_grad_()
        term, tensors = learned_term(kind, query)
        options = {"bias": term, "mask": Window(64, 64) | Global(2, 2)}
        assert "rewrite" not in explain(query, query, query, **options).kernel

        def step():
            return torch.autograd.grad(attention(query, query, query, **options).sum(), [query, *tensors])

        step()
        return peak_requested(step, device)

    assert peak(8192) < 2.1 * peak(4096)


@each_kind
def test_dropout_is_the_same_as_without_a_term_and_in_both_passes(device, kind):
    arguments = random_inputs(device, float16, q_len=200, k_len=150, head_dim=64)
    (term, tensors), leaves = learned_term(kind, arguments["query"]), [t.requires_grad_() for t in arguments.values()]
    for backend in BACKENDS[device]:
        found = []
        for bias in (term, term.to_dense(200, 150)):
            torch.manual_seed(0)
            out = attention(**arguments, bias=bias, dropout_p=0.3, backend=backend)
            found.append([out, *torch.autograd.grad(out.square().sum(), leaves + tensors)])
        assert max(error(got, dense.double()) for got, dense in zip(*found, strict=True)) < 0.01


@needs_cuda
@each_kind
@pytest.mark.parametrize("backend", BACKENDS["cuda"])
def test_deterministic_mode_repeats_every_gradient(backend, kind):
    query = torch.randn(2, 2, 2500, 64, device="cuda", dtype=float16, requires_grad=True)
    term, tensors = learned_term(kind, query)
    tensors = [query, *tensors]

    def gradients():
        return torch.autograd.grad(attention(query, query, query, bias=term, backend=backend), tensors, query)

    atomic = gradients()
    with deterministic():
        first = gradients()
        assert all(all(map(torch.equal, first, gradients())) for _ in range(3))
    assert max(error(got, other.double()) for got, other in zip(first, atomic, strict=True)) < 0.01


@pytest.mark.parametrize("kind", ["gated", "RelativeKeys"])
def test_nan_in_padded_rows_reaches_nothing(device, kind):
    arguments = random_inputs(device, float16, q_len=150, k_len=150, head_dim=64)
    term, tensors = learned_term(kind, arguments["query"])
    rows = tensors[kind == "gated"]
    for backend in BACKENDS[device]:
        found = []
        for filler in (1.0, torch.nan):
            rows.data[1, :, 70:] = filler
            out = attention(**arguments, mask=Padding([150, 70], [150, 70]), bias=term, backend=backend)
            found.append([out, *torch.autograd.grad(out.sum(), tensors)])
        torch.testing.assert_close(*found, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
def test_a_tables_level_rounds_no_score_away_and_its_lowest_value_hides(device, dtype):
    arguments = random_inputs(device, dtype, q_len=150, k_len=150, head_dim=64)
    hiding = torch.tensor([[0, torch.finfo(float32).min, -torch.inf]], device=device)
    for backend in BACKENDS[device]:
        for table, mask in ((torch.full((1, 9), -1e9, device=device), None), (hiding, Causal(-1))):
            out = attention(**arguments, bias=DistanceBias(table), backend=backend)
            assert error(out, attention(**arguments, mask=mask, backend="naive").double()) < 4 * max(
                torch.finfo(dtype).eps, 1e-6
            )


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
@pytest.mark.parametrize("offset", [2**25 + 77, -(2**29)])
def test_both_passes_round_a_far_distance_as_the_dense_bias_does(device, dtype, offset):
    arguments = with_gradients(random_inputs(device, dtype, q_len=150, k_len=150, head_dim=64))
    run = partial(attention, bias=ALiBi(torch.tensor([2.0, 0.25], device=device), offset=offset))
    naive = results(run, arguments | {"backend": "naive"})
    for backend in BACKENDS[device]:
        for name, got in results(run, arguments | {"backend": backend}).items():
            assert error(got, naive[name].double()) < 8 * max(torch.finfo(dtype).eps, 2e-6), (backend, name)


@pytest.mark.parametrize("term", [ALiBi(2) + ALiBi(2), ALiBi(2)], ids=["a sum", "offsets that differ between rows"])
def test_what_the_kernels_do_not_take_is_rewritten(device, term):
    mask = Packed([0, 4, 9], [0, 7, 11], restart=True) if isinstance(term, ALiBi) else None
    arguments = random_inputs(device, float32, batch=1)
    assert "dense bias" in explain(**arguments, mask=mask, bias=term, backend="block_sparse").kernel

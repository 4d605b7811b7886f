"""The kernel for a few queries: uneven samples, latent values and int8."""

import pytest
import torch
from contract import (
    assert_within_bounds,
    backend_results,
    build_mask,
    exact_results,
    needs_cuda,
    random_inputs,
    with_gradients,
)
from reference import error
from torch import bfloat16, float16

from attnlayers import ALiBi, Causal, Padding, attention, explain
from attnlayers.backends._stored import Stored

pytestmark = [needs_cuda, pytest.mark.parametrize("backend", ["cutlass", "cutlass_mma"])]

LENGTHS = [9001, 0, 1, 478, 33, 1024, 2]


def check(arguments, parts, backend):
    exact = exact_results(arguments, parts)
    arguments = arguments | {"mask": build_mask(parts, "cuda")}
    assert "shared out by length" in explain(**arguments, backend=backend).kernel
    assert_within_bounds(backend_results(backend, arguments), exact, backend_results("naive", arguments), str(parts))


def uneven(dtype=bfloat16, **sizes):
    sizes = {"batch": len(LENGTHS), "heads": 8, "key_heads": 2, "q_len": 1, "k_len": LENGTHS[0]} | sizes
    return random_inputs("cuda", dtype, **sizes) | {"return_lse": True}


@pytest.mark.parametrize(
    ("q_len", "head_dim", "value_dim"), [(1, 128, 128), (3, 64, 64), (7, 40, 72), (16, 128, 128), (9, 256, 256)]
)
def test_uneven_samples_share_the_card(q_len, head_dim, value_dim, backend):
    arguments = uneven(q_len=q_len, head_dim=head_dim, value_dim=value_dim)
    padding, ends = ("Padding", {"key_lengths": LENGTHS}), [length - q_len for length in LENGTHS]
    check(arguments | {"sinks": torch.randn(8, device="cuda") + 5}, [padding], backend)
    check(arguments, [("Window", {"left": 700, "right": 0, "offset": ends}), padding], backend)
    check(
        arguments,
        [("Padding", {"key_lengths": LENGTHS, "query_lengths": [1, 1, 0] + [q_len] * 4, "side": "left"})],
        backend,
    )


@pytest.mark.parametrize("lengths", [[1100, 1090, 1000, 0], [130, 64, 1, 99]])
def test_samples_that_are_even_enough_stay_whole(lengths, backend):
    arguments = uneven(batch=4, heads=32, key_heads=32, q_len=2, k_len=1100, head_dim=64)
    check(with_gradients(arguments), [("Padding", {"key_lengths": lengths})], backend)


def test_many_samples_and_few_keys(backend):
    lengths = torch.randint(60, (1500,)).index_fill(0, torch.tensor([777]), 1030).tolist()
    check(
        uneven(batch=1500, heads=2, key_heads=1, k_len=1030, head_dim=64),
        [("Padding", {"key_lengths": lengths})],
        backend,
    )


def test_every_feature_of_the_scores_and_the_gradients(backend):
    arguments, padding = uneven(float16, head_dim=64), ("Padding", {"key_lengths": LENGTHS})
    union = {"first": [("Window", {"left": 300, "right": 0})], "second": [("Global", {"keys": 4})]}
    check(with_gradients(arguments | {"value": arguments["value"] + 3}), [padding], backend)
    check(arguments, [("Union", union), ("Padding", {"key_lengths": LENGTHS, "side": "left"})], backend)
    planes = {"bias": torch.randn(7, 8, 1, 9001, device="cuda").half(), "softcap": 2.0}
    check(
        arguments | planes, [("Dense", {"visible": torch.arange(9001).view(1, 1, 1, -1) % 700 < 300}), padding], backend
    )


def test_nan_in_padding_changes_no_bit(backend):
    arguments = uneven(head_dim=64) | {"mask": Padding(torch.tensor(LENGTHS).cuda()), "backend": backend}
    clean, is_real = attention(**arguments), arguments["mask"].to_dense(1, 9001).mT
    poisoned = {name: arguments[name].where(is_real, torch.nan) for name in ("key", "value")}
    assert all(map(torch.equal, attention(**arguments | poisoned), clean))


@pytest.mark.parametrize(("heads", "q_len"), [(16, 1), (40, 2)])
def test_latent_values_are_the_keys_first_columns(heads, q_len, backend):
    arguments = uneven(batch=3, heads=heads, key_heads=1, q_len=q_len, k_len=2100, head_dim=576)
    others, parts = arguments["value"][..., :512], [("Padding", {"key_lengths": [2100, 0, 77]}), ("Causal", {})]
    latent = arguments | {"value": arguments["key"][..., :512]}
    assert "latent" in explain(**latent, backend=backend).kernel
    check(latent, parts, backend)
    check(latent | {"value": others}, parts, backend)


@pytest.mark.parametrize(
    ("dtype", "q_len", "dims"), [(bfloat16, 1, (128, 128)), (float16, 5, (64, 48)), (bfloat16, 20, (256, 256))], ids=str
)
def test_int8_is_read_where_it_lies(dtype, q_len, dims, backend, monkeypatch):
    heads = [torch.randint(-127, 128, (7, 2, 9001, dim), dtype=torch.int8, device="cuda") for dim in dims]
    scales = [torch.rand(7, 2, 9001, 1, device="cuda") * size for size in (0.02, 1e-5)]
    query, lengths = torch.randn(7, 8, q_len, dims[0], device="cuda").to(dtype), torch.tensor(LENGTHS).cuda()
    is_real = Padding(lengths).to_dense(1, 9001).mT
    stored = Stored(*heads, *(scale.where(is_real, torch.nan) for scale in scales))
    monkeypatch.setattr(Stored, "gathered", None)
    wide = query.double(), *(tensor.double() * scale for tensor, scale in zip(heads, scales, strict=True))
    for bias in (None, ALiBi(8)) if q_len == 1 else (None,):
        options = {"mask": Padding(lengths) & Causal(lengths - q_len), "bias": bias}
        got, exact = (
            attention(query, stored, stored, **options, backend=backend),
            attention(*wide, **options, backend="naive"),
        )
        for sample, right in zip(got, exact, strict=True):
            size = right.abs().max().clamp(min=1e-9)
            assert error(sample.double() / size, right / size) < 1e-2

"""Each mask means what its definition says, alone and under `&`."""

import itertools
import sys

import pytest
import torch
from contract import build_mask, check_backends, random_inputs, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Definitions
from strategies import INTERVAL_MASKS, masks

from attnlayers import BlockSparse, Causal, Chunked, Packed, Padding, Window

NAMES = (*INTERVAL_MASKS, "BlockSparse", "Dense")
INT64 = torch.iinfo(torch.int64)


def picture(mask, q_len, k_len, sample=0):
    return " ".join("".join(".x"[seen] for seen in row) for row in mask.to_dense(q_len, k_len)[sample, 0].tolist())


def check_dense_form(shape, parts, device):
    dense = (Window(None, None) & build_mask(parts, device)).to_dense(*shape[2:], device=device)
    assert (dense.dtype, dense.dim(), dense.device.type) == (torch.bool, 4, device)
    assert torch.equal(dense.expand(shape).cpu(), Definitions(*shape).visible(parts))


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (Causal(), "xxx.. xxxx. xxxxx"),
        (Causal(0), "x.... xx... xxx.."),
        (Causal(-1), "..... x.... xx..."),
        (Causal([1]), "xx... xxx.. xxxx."),
        (Window(1, 0), ".xx.. ..xx. ...xx"),
        (Window(0, None, offset=1), ".xxxx ..xxx ...xx"),
        (Chunked(2), "xxxx. xxxx. xxxxx"),
        (Chunked(2, left_chunks=0, offset=0), "xx... xx... ..xx."),
        (Chunked(2, offset=-1), "..... xx... xx..."),
        (Padding([2]), "xx... xx... xx..."),
        (Padding([2], [1], side="left"), "..... ..... ...xx"),
        (Padding([4]) & Causal(), "xxx.. xxxx. xxxx."),
        (Packed([0, 1, 1, 2]), "x.... .x... ....."),
        (Packed([0, 2, 3], [0, 1, 4]), "x.... x.... .xxx."),
        (BlockSparse(torch.tensor([[[[True, False], [False, True]]]]), (2, 3)), "xxx.. xxx.. ...xx"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_worked_examples(mask, expected):
    assert picture(mask, 3, 5) == expected


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=60)
@given(data=st.data())
def test_each_mask_matches_its_definition(device, name, data):
    check_dense_form(*data.draw(masks([name])), device)


@pytest.mark.parametrize("names", list(itertools.combinations_with_replacement(NAMES, 2)), ids="&".join)
@settings(max_examples=15)
@given(data=st.data())
def test_each_pair_shows_what_both_show(names, data):
    check_dense_form(*data.draw(st.permutations(names).flatmap(masks)), "cpu")


@settings(max_examples=80)
@given(st.lists(st.sampled_from(INTERVAL_MASKS), min_size=1, max_size=4).flatmap(masks))
def test_attention_follows_chains_of_interval_masks(device, drawn):
    (batch, heads, q_len, k_len), parts = drawn
    check_backends(random_inputs(device, torch.float16, batch=batch, heads=heads, q_len=q_len, k_len=k_len), parts)


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("offset", [2**31, -(2**31), 2**32 + 1, INT64.max, INT64.min])
def test_huge_offsets_do_not_wrap(device, offset, as_tensor):
    arguments = random_inputs(device, torch.float16)
    given_offset = torch.tensor([offset, offset], device=device) if as_tensor else offset
    for mask, sees_all in [
        (Causal(given_offset), offset > 0),
        (Window(3, None, given_offset), offset < 0),
        (Window(3, 3, given_offset), False),
        (Chunked(4, None, given_offset), offset > 0),
        (Chunked(4, 1, given_offset), False),
    ]:
        assert (mask.to_dense(9, 11) == sees_all).all(), mask
        check_backends(arguments | {"mask": mask}, same_as=[] if sees_all else [("Padding", {"key_lengths": [0, 0]})])


@pytest.mark.parametrize("offset", [None, [2, 2]])
@pytest.mark.parametrize("far", [2**31, 2**32 + 1, sys.maxsize, 10**30])
def test_huge_distances_mean_unlimited(device, far, offset):
    arguments = random_inputs(device, torch.float16)
    for mask in (Window(far, far, offset), Chunked(far, far, offset)):
        assert mask.to_dense(9, 11).all()
        check_backends(arguments | {"mask": mask})


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32], ids=str)
def test_narrow_index_dtypes_do_not_wrap(device, dtype):
    parts = [("Padding", {"key_lengths": [3, 120], "side": "left"}), ("Causal", {"offset": [127, 127]})]
    check_backends(random_inputs(device, torch.float16, q_len=300, k_len=300), parts, index_dtype=dtype)


def test_index_tensors_may_be_strided(device):
    table = torch.tensor([[0, 3], [4, 7], [9, 1]], device=device)
    arguments = random_inputs(device, torch.float16, batch=3)
    mask = Padding(table[:, 1], table[1, :1].expand(3)) & Causal(table[:, 0])
    parts = [("Padding", {"key_lengths": [3, 7, 1], "query_lengths": [4, 4, 4]}), ("Causal", {"offset": [0, 4, 9]})]
    check_backends(arguments | {"mask": mask}, same_as=parts)
    arguments = random_inputs(device, torch.float16, batch=1)
    check_backends(arguments | {"mask": Packed(table[:, 0])}, same_as=[("Packed", {"cu_seqlens": [0, 4, 9]})])


def test_a_mask_follows_writes_to_its_lengths(device):
    lengths = torch.tensor([11, 11], device=device)
    arguments = random_inputs(device, torch.float16) | {"mask": Padding(lengths)}
    check_backends(arguments)
    lengths[0] = 3
    check_backends(arguments, same_as=[("Padding", {"key_lengths": [3, 11]})])


def test_a_mask_made_in_inference_mode_can_be_trained_with(device):
    with torch.inference_mode():
        visible = torch.rand(9, 11, device=device) < 0.7
    check_backends(with_gradients(random_inputs(device, torch.float32)), [("Dense", {"visible": visible})])


def test_block_sparse_copies_its_layout():
    layout = torch.ones(1, 1, 1, 2, dtype=torch.bool)
    mask = BlockSparse(layout, (2, 1))
    layout.zero_()
    mask.layout.zero_()
    assert picture(mask, 2, 2) == "xx xx"


def test_a_bool_tensor_combines_on_either_side():
    visible = torch.tensor([[True, True], [False, True]])
    assert picture(visible & Causal(), 2, 2) == picture(Causal() & visible, 2, 2) == "x. .x"


def test_to_dense_takes_the_device_of_the_masks_tensors():
    assert Causal().to_dense(2, 2).device.type == "cpu"
    assert (Padding([1]) & Causal(torch.zeros(1, dtype=torch.int64, device="meta"))).to_dense(2, 2).is_meta


def test_repr_shows_every_part():
    assert repr(Causal() & Window(1, None)) == "Causal(offset=None) & Window(left=1, right=None, offset=None)"

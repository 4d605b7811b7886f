"""Our kernels' lowered code beside a large level in the bias, offsets in the heads and huge scores."""

import pytest
import torch
from ascend_checks import check
from contract import assert_within_bounds, backend_results, build_mask
from large_values import LEVEL_CASES, levelled_call, offset_call, opposed_call

pytestmark = pytest.mark.usefixtures("triton_device")


@pytest.mark.parametrize(("dtype", "level"), [(torch.float32, -1e9), (torch.float32, 1e9), (torch.bfloat16, -1e9)])
@pytest.mark.parametrize("case", LEVEL_CASES)
def test_a_large_level_rounds_no_score_away(case, dtype, level):
    arguments, parts, exact = levelled_call(case, "cpu", dtype, level, 310)
    arguments = arguments | {"mask": build_mask(parts, "cpu"), "return_lse": True}
    got, naive = backend_results("block_sparse", arguments), backend_results("naive", arguments)
    assert_within_bounds(got, exact(return_lse=True), naive, "block_sparse")


@pytest.mark.parametrize("offset", [8, 64])
@pytest.mark.parametrize("k_len", [1, 2, 3, 256])
def test_offsets(k_len, offset):
    check(offset_call(torch.bfloat16, offset, k_len=k_len), [("Causal", {"offset": 0})])


@pytest.mark.parametrize("k_len", [1, 2, 3, 4, 300])
def test_huge_equal_scores(k_len):
    check(opposed_call(torch.bfloat16, k_len))

"""The arithmetic and the rules by which the host plans a launch. They need no GPU."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from attnlayers.kernels.cuda.attention.geometry import divisor
from attnlayers.kernels.cuda.attention.tiling import key_splits, size_class
from attnlayers.kernels.cuda.attention.variants import SizeClass

LARGEST = 2**31 - 1


@given(st.integers(1, LARGEST), st.integers(0, LARGEST))
@example(1, LARGEST)
@example(7, LARGEST)
@example(2**30 + 1, LARGEST)
def test_a_divisor_gives_the_exact_quotient(value, number):
    _, reciprocal, shift = divisor(value)
    multiple = number // value * value
    for dividend in (number, multiple, max(0, multiple - 1)):
        assert 2 * dividend * reciprocal >> 32 + shift == dividend // value


@given(st.integers(1, 500), st.integers(0, 5000), st.integers(1, 300))
def test_split_keys_fit_the_card_and_leave_no_job_idle(jobs, key_tiles, slots):
    splits = key_splits(jobs, key_tiles, slots)
    assert splits == 1 or (jobs * splits <= slots and (splits - 1) * -(-key_tiles // splits) < key_tiles)


@pytest.mark.parametrize(
    ("batch_heads", "q_len", "reach", "is_positional", "expected"),
    [
        (4096, 1, 100_000, False, "small"),
        (12, 200, 200, False, "small"),
        (8, 1000, 9000, False, "even"),  # few jobs, but keys enough to share out
        (700, 128, 128, False, "medium"),  # half of a tall tile would be empty
        (700, 500, 500, False, "even"),
        (700, 500, 500, True, "medium"),
        (34, 1000, 1000, False, "medium"),  # four tall tiles would make a wave of their own
        (600, 1024, 1024, False, "even"),  # which 192 does not divide
        (600, 1536, 1536, False, "large"),
        (64, 8000, 8000, True, "large"),
        (64, 8000, 257, True, "medium"),  # a narrow window
    ],
)
def test_size_classes(batch_heads, q_len, reach, is_positional, expected):
    assert size_class(batch_heads, q_len, reach, is_positional, 132, 192) is SizeClass(expected)


@pytest.mark.parametrize(("large_tile_q", "length"), [(192, 1024), (192, 1400), (256, 1152)])
def test_large_tiles_are_taken_only_where_a_causal_mask_hides_little_of_them(large_tile_q, length):
    assert size_class(640, length, length, True, 132, large_tile_q) is SizeClass.MEDIUM
    assert size_class(640, 6 * large_tile_q, 6 * large_tile_q, True, 132, large_tile_q) is SizeClass.LARGE

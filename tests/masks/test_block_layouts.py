"""The ways to get a block layout."""

import math

import pytest
import torch
from contract import build_mask, random_inputs
from reference import Definitions
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from attnlayers import BlockSparse, Causal, Packed, Padding

UNUSED = 65535


def test_indices_in_the_sabi_format(device):
    indices = torch.tensor([[[[0, 3], [UNUSED, UNUSED], [2, UNUSED]]]]).to(torch.uint16).to(device)
    mask = BlockSparse.from_indices(indices, 4, (256, 128))
    assert mask.layout.tolist() == [[[[1, 0, 0, 1], [0, 0, 0, 0], [0, 0, 1, 0]]]] and mask.block_shape == (256, 128)
    assert mask.to_indices().dtype == torch.uint16 and mask.to_indices().tolist() == indices.tolist()
    assert BlockSparse.from_indices(torch.tensor([[[[3, 1, 3]]]]), 4).to_indices().tolist() == [[[[1, 3]]]]


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (1, 1, 2, 40_000), (1, 1, 0, 3), (1, 1, 3, 0)])
@pytest.mark.parametrize("density", [0, 0.4, 1])
def test_indices_round_trip(shape, density):
    layout = torch.rand(shape) < density
    assert torch.equal(BlockSparse.from_indices(BlockSparse(layout).to_indices(), shape[3]).layout, layout)


def flex_mask(mask_mod, q_len, k_len, block_shape=(128, 128)):
    return create_block_mask(mask_mod, 2, 2, q_len, k_len, device="cpu", BLOCK_SIZE=block_shape)


@pytest.mark.parametrize(("q_len", "k_len", "block_shape"), [(256, 384, (128, 128)), (200, 301, (64, 128))])
def test_a_flex_mask_of_whole_blocks(q_len, k_len, block_shape):
    rows, columns = block_shape
    layout = torch.rand(2, 2, math.ceil(q_len / rows), math.ceil(k_len / columns)) < 0.5
    block_mask = flex_mask(lambda b, h, i, j: layout[b, h, i // rows, j // columns], q_len, k_len, block_shape)
    mask = BlockSparse.from_block_mask(block_mask)
    assert torch.equal(mask.layout, layout) and mask.block_shape == block_shape


def test_a_flex_mask_made_from_lists():
    counts, indices = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[2, 0, 1], [1, 0, 2]]]]).int()
    assert BlockSparse.from_block_mask(BlockMask.from_kv_blocks(counts, indices)).layout.tolist() == [
        [[[0, 0, 1], [1, 1, 0]]]
    ]
    narrowed = BlockMask.from_kv_blocks(counts, indices, mask_mod=lambda b, h, i, j: j >= 128)
    assert BlockSparse.from_block_mask(narrowed).layout.tolist() == [[[[0, 0, 1], [0, 1, 0]]]]


def test_a_flex_mask_that_splits_a_block_is_refused():
    block_mask = flex_mask(lambda b, h, i, j: (b == 0) | (i != 199) | (j != 130), 200, 300)
    with pytest.raises(ValueError, match=r"whole blocks of \(128, 128\).*\[1, 0, 1, 1\]"):
        BlockSparse.from_block_mask(block_mask)


def rows_of(mask):
    return " ".join("".join(".x"[shown] for shown in row) for row in mask.layout[0, 0].tolist())


def test_local_and_global_blocks(device):
    make = BlockSparse.local_global_random
    assert rows_of(make(600, 600, device=device)) == "xxxxx xxx.. xxxx. x.xxx x..xx"
    assert rows_of(make(6, 12, (4, 2), local_blocks=0, global_blocks=0, device=device)) == "...xx. .....x"


def test_random_blocks_are_extra_and_follow_the_generator(device):
    def layout(seed, random_blocks=3):
        options = {"num_heads": 2, "generator": torch.Generator().manual_seed(seed), "device": device}
        return BlockSparse.local_global_random(20, 20, (1, 1), random_blocks=random_blocks, **options).layout

    fixed, drawn = layout(0, random_blocks=0), layout(0)
    assert (drawn >= fixed).all() and torch.equal(drawn.sum(3), (fixed.sum(3) + 3).clamp(max=20))
    assert torch.equal(drawn, layout(0)) and not torch.equal(drawn, layout(1)) and not torch.equal(*drawn[0])
    assert layout(0, random_blocks=99).all()


@pytest.mark.parametrize("side", ["right", "left"])
def test_top_k_ranks_the_mean_scores_and_ignores_padding(device, side):
    query, key, _ = random_inputs("cpu", torch.float32, heads=4, key_heads=2, q_len=37, k_len=70).values()
    parts = [("Padding", {"key_lengths": [70, 21], "query_lengths": [20, 37], "side": side})]
    visible = Definitions(2, 4, 37, 70).visible(parts)
    scores = (query.double() @ key.double().repeat_interleave(2, 1).mT).masked_fill(~visible, math.nan)
    means = [[block.nanmean((2, 3)) for block in row.split(6, 3)] for row in scores.split(8, 2)]
    means = torch.stack([torch.stack(row, 2) for row in means], 2).nan_to_num(-math.inf, neginf=-math.inf)
    expected = (means >= means.topk(3).values[..., -1:]) & means.isfinite()

    query[~visible.any(3)], key[~visible.any(2)[:, :2]] = math.nan, math.nan
    mask = BlockSparse.top_k(query.to(device), key.to(device), 3, (8, 6), mask=build_mask(parts, device))
    assert torch.equal(mask.layout.cpu(), expected) and mask.block_shape == (8, 6)


@pytest.mark.parametrize("block_shape", [(8, 8), (16, 4), (4, 12)])
@pytest.mark.parametrize(
    "part", [("Causal", {}), ("Window", {"left": 40, "right": 0}), ("Causal", {"offset": [0, 0]})], ids=str
)
def test_top_k_lets_no_later_token_change_what_a_query_sees(device, block_shape, part):
    query, key, _ = random_inputs(device, torch.float32, q_len=61, k_len=61).values()
    mask = build_mask([part], device)

    def seen():
        return (BlockSparse.top_k(query, key, 3, block_shape, mask=mask) & mask).to_dense(61, 61)

    before = seen()
    assert before.diagonal(dim1=2, dim2=3).all() and before.sum() < mask.to_dense(61, 61).expand_as(before).sum()
    for cut in (57, 49, 42, 33):
        query[:, :, cut:], key[:, :, cut:] = 9 * torch.randn(2, 2, 2, 61 - cut, 16, device=device)
        assert torch.equal(seen()[:, :, :cut], before[:, :, :cut])


@pytest.mark.parametrize("other", ["causal", "blocks", "tensor"])
def test_top_k_spends_its_blocks_on_what_the_mask_shows(device, other):
    query, key, _ = random_inputs(device, torch.float32, q_len=64, k_len=64).values()
    shown = torch.ones(1, 1, 8, 8, dtype=torch.bool, device=device).tril()
    blocks = BlockSparse(shown, (8, 8))
    mask = {"causal": Causal(), "blocks": blocks, "tensor": blocks.to_dense(64, 64)}[other]
    layout = BlockSparse.top_k(query, key, 3, (8, 8), mask=mask).layout
    assert (layout <= shown).all() and (layout.sum(3) == shown.sum(3).clamp(max=3)).all()
    assert (BlockSparse.top_k(query, key, 99, (8, 8), mask=mask).layout == shown).all()


def test_top_k_leaves_no_packed_token_without_a_key(device):
    query, key, _ = random_inputs(device, torch.float32, batch=1, q_len=64, k_len=64).values()
    mask = Packed([0, 3, 21, 23, 64])
    assert (BlockSparse.top_k(query, key, 1, (16, 4), mask=mask) & mask).to_dense(64, 64).any(3).all()


def test_top_k_compiles_whole_and_reads_no_value(device):
    def choose(query, key, lengths):
        return BlockSparse.top_k(query, key, 2, mask=Causal() & Padding(lengths, lengths)).layout

    query, key, _ = random_inputs(device, torch.float32, q_len=500, k_len=500).values()
    tensors = query, key, torch.tensor([500, 290], device=device)
    torch.compiler.reset()
    assert torch.equal(torch.compile(choose, fullgraph=True, backend="aot_eager")(*tensors), choose(*tensors))
    assert choose(*(tensor.to("meta") for tensor in tensors)).shape == (2, 2, 4, 4)


def test_the_picture(device):
    layout = torch.tensor([[[[1, 0, 0], [1, 1, 0]], [[1, 0, 0], [0, 1, 0]]]], device=device).bool()
    title, *picture = str(BlockSparse(layout)).splitlines()
    assert title.endswith("sparsity 58.3%") and picture == ["██····", "▒▒██··"]
    large = str(BlockSparse(torch.eye(929, dtype=torch.bool, device=device)[None, None])).splitlines()[1:]
    assert len(large) == 32 and large[0].startswith("░░") and large[0].endswith("··")


HEADS = torch.zeros(2, 4, 9, 8)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda: BlockSparse.from_indices(torch.tensor([[[[0, 4]]]]), 4),
            ValueError,
            r"0 and 3.*got 4 at \[0, 0, 0, 1\]",
        ),
        (lambda: BlockSparse.from_indices(torch.tensor([[[[-1]]]]), 4), ValueError, "be 65535 for an unused.*got -1"),
        (lambda: BlockSparse.from_indices(torch.tensor([[0]]), 4), ValueError, r"query blocks, n\), got \(1, 1\)"),
        (lambda: BlockSparse.from_indices(HEADS, 4), TypeError, "indices must be an integer tensor"),
        (lambda: BlockSparse.from_indices(HEADS.long(), 70_000), ValueError, "at most 65535"),
        (lambda: BlockSparse(torch.ones(1, 1, 1, 70_000).bool()).to_indices(), ValueError, "at most 65535"),
        (lambda: BlockSparse.from_block_mask(HEADS), TypeError, "FlexAttention BlockMask"),
        (lambda: BlockSparse.local_global_random(9, 9, (0, 4)), ValueError, r"block_shape\[0\] must be at least 1"),
        (lambda: BlockSparse.local_global_random(9, 9, local_blocks=-1), ValueError, "local_blocks must be at least 0"),
        (lambda: BlockSparse.top_k(HEADS, HEADS, 0), ValueError, "k must be at least 1"),
        (lambda: BlockSparse.top_k(HEADS, HEADS, 1, 128), TypeError, "block_shape must be a pair"),
        (lambda: BlockSparse.top_k(HEADS, HEADS[:, :3], 1), ValueError, r"\(2, a divisor of 4, length, 8\)"),
        (lambda: BlockSparse.top_k(HEADS[0], HEADS, 1), ValueError, "query must be 4-D"),
    ],
)
def test_errors_give_the_expected_value(make, error, message):
    with pytest.raises(error, match=message):
        make()

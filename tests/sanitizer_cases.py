"""Ragged, empty and out-of-range calls of every kernel, to run under compute-sanitizer. See docs/development.md."""

import itertools
import sys
from unittest import mock

import torch

from attnlayers import (
    ALiBi,
    BlockSparse,
    Causal,
    DistanceBias,
    Global,
    Int8Linear,
    KVCache,
    MultiHeadAttention,
    Packed,
    Padding,
    RelativeKeys,
    RotaryEmbedding,
    Window,
    attention,
)
from attnlayers.kernels.cuda.attention import backward
from attnlayers.kernels.cuda.int8 import launch as int8
from attnlayers.kernels.cuda.jit.compiler import Target
from attnlayers.kernels.cuda.norm.launch import norm_of_sum


def on_gpu(values):
    return torch.tensor(values).cuda()


def run(backend, dtype, batch, q_len, k_len, head_dim=60, bias_shape=None, level=0, value_dim=None, **options):
    shapes = [(batch, 2, q_len, head_dim), (batch, 1, k_len, head_dim), (batch, 1, k_len, value_dim or head_dim)]
    leaves = [torch.randn(shape).to("cuda", dtype).requires_grad_() for shape in [*shapes, bias_shape or (1,)]]
    bias = leaves[3] + level if bias_shape else None
    out, lse = attention(*leaves[:3], bias=bias, return_lse=True, backend=backend, **options)
    gradients = torch.autograd.grad((out, lse), leaves[: 4 if bias_shape else 3], (out.detach(), torch.ones_like(lse)))
    assert all(tensor.isfinite().all() for tensor in (out, *gradients))


def run_term(backend, dtype, kind, q_len, k_len, head_dim=60, offset=None, **options):
    query, key = (torch.randn(2, 2, length, head_dim).to("cuda", dtype).requires_grad_() for length in (q_len, k_len))
    table = torch.randn(2, 91, head_dim).to("cuda", dtype).requires_grad_()
    term = {
        "slope": ALiBi(table[:, 0, 0].abs(), offset=offset),
        "scalars": DistanceBias(table[..., 0], offset=offset),
        "gated": DistanceBias(table[..., 0], gate=query[..., 0], offset=offset),
        "vectors": RelativeKeys(query, table, offset=offset),
    }[kind]
    out = attention(query, key, key, bias=term, backend=backend, **options)
    assert all(
        tensor.isfinite().all() for tensor in (out, *torch.autograd.grad(out, (query, key, table), out.detach()))
    )


def run_pages(backend, dtype, q_len, page_size, head_dim=64, latent=False):
    pool = torch.randn(5, 2, page_size, head_dim).to("cuda", dtype)
    table = (
        torch.randint(-3, 9, (3, -(-1100 // page_size)), dtype=torch.int32).cuda() * on_gpu([[1], [10**8], [1]]).int()
    )
    pages = {"page_table": table, "key_lengths": on_gpu([10**12, 37, -5])}
    query = torch.randn(3, 4, q_len, head_dim).to("cuda", dtype)
    out = attention(query, pool, pool[..., :512] if latent else pool.clone(), **pages, mask=Causal(), backend=backend)
    assert out.isfinite().all()


@torch.no_grad()
def run_cache(**options):
    layer = MultiHeadAttention(96, 2, num_kv_heads=1, rotary=RotaryEmbedding(24))
    # Without projections, so that the sanitizers meet no kernel of cuBLAS's.
    layer.q_proj = layer.out_proj = torch.nn.Identity()
    layer.k_proj, layer.v_proj = torch.nn.ZeroPad1d((0, -48)), torch.nn.ZeroPad1d((-48, 0))
    cache, x, mask = KVCache(1030, **options), torch.randn(3, 45, 96).cuda().bfloat16(), Window(1000, 0)
    layer(x, mask=mask & Padding(on_gpu([45, 0, 17]), side="left"), cache=cache)
    assert layer(x[:, :1], mask=mask, cache=cache).isfinite().all()
    assert layer(x[:2, :9], mask=mask, cache=cache.select([2, 0])).isfinite().all()


def run_int8(dtype, tokens, width, features, outliers):
    layer = Int8Linear.from_float(torch.nn.Linear(width, features), outliers=outliers).to("cuda", dtype)
    assert layer((3 * torch.randn(tokens, width)).to("cuda", dtype)).isfinite().all()


def run_groups(tokens, ends):
    x, weight = 3 * torch.randn(tokens, 272).half(), torch.randint(-127, 128, (len(ends), 72, 272), dtype=torch.int8)
    int8.int8_linear(x.cuda(), weight.cuda(), torch.rand(len(ends), 72).cuda(), None, 6.0, False, on_gpu(ends))


def run_8bit(batch, q_len, k_len, head_dim, mask):
    query, key = torch.randn(batch, 2, q_len, head_dim), torch.randn(batch, 1, k_len, head_dim)
    heads = (each.cuda().bfloat16() for each in (query, key, key))
    assert attention(*heads, mask=mask, return_lse=True, backend="cutlass_8bit")[0].isfinite().all()


def eight_bits():
    for dtype, tokens in itertools.product((torch.float16, torch.float32), (0, 1, 13, 31, 67)):
        run_int8(dtype, tokens, 272, 72, "token")
        run_int8(dtype, tokens, 50, 7, "column")
    run_int8(torch.float16, 1031, 272, 4040, "token")  # more tiles than multiprocessors
    with mock.patch.object(int8, "target_for", lambda _: Target(90)):  # as on other cards
        for dtype, features in ((torch.float16, 4040), (torch.float32, 2047)):
            run_int8(dtype, 531, 272, features, "token")
    for tokens in (5, 301):
        run_groups(tokens, [0, 3, 3, tokens - 1])
        run_groups(tokens, [900, -7, 2, 1, 10**9])
    weight = torch.ones(37, 48, dtype=torch.int8).cuda()[:, 16:]
    assert int8.dequantized(weight, torch.ones(37, 1).cuda().expand_as(weight), torch.float16).all()
    for head_dim in (60, 104):
        lengths, counts = on_gpu([-5, 0, 1, 129, 10**12]), on_gpu([0, 3, 10**12])
        run_8bit(1, 1, 1, head_dim, Causal())
        run_8bit(5, 133, 261, head_dim, Padding(lengths, lengths.flip(0), "left") & Window(200, 9, lengths))
        run_8bit(1, 133, 261, head_dim, Packed(on_gpu([3, 900, 70, -4]), on_gpu([0, 300, 10, 999])))
        run_8bit(70, 133, 700, head_dim, Padding(torch.randint(700, (70,)).cuda()))
        run_8bit(3, 133, 517, head_dim, (Window(20, 9) | Global(counts, counts.flip(0))) & Padding(counts, side="left"))
        for rows, columns in ((50, 7), (64, 64)):
            layout = torch.rand(2, 2, -(-133 // rows), -(-261 // columns)) < 0.5
            run_8bit(2, 133, 261, head_dim, BlockSparse(layout.cuda(), (rows, columns)))


def exact_kernels():
    families = [("cutlass", torch.bfloat16), ("cutlass_mma", torch.bfloat16), ("cutlass", torch.float32)]
    for family in families:
        for batch, q_len, k_len in ((0, 3, 3), (1, 0, 3), (1, 3, 0), (1, 1, 1), (2, 1, 1301), (2, 131, 67)):
            run(*family, batch, q_len, k_len, mask=Causal())
        for side in ("left", "right"):
            lengths = on_gpu([-5, 0, 1, 129, 10**12])
            run(*family, 5, 133, 261, mask=Padding(lengths, lengths.flip(0), side) & Window(200, 9, lengths))
        run(*family, 1, 133, 261, mask=Packed(on_gpu([3, 900, 70, -4]), on_gpu([0, 300, 10, 999])))
        lengths = torch.randint(134, (40,)).cuda()  # more jobs than multiprocessors
        run(*family, 40, 133, 133, mask=Padding(lengths, lengths))
        dense = (torch.rand(2, 1, 43, 131) < 0.7).cuda()
        run(*family, 2, 43, 131, bias_shape=(2, 2, 43, 131), mask=dense, dropout_p=0.2, sinks=torch.randn(2).cuda())
        run(*family, 2, 43, 391, bias_shape=(2, 2, 43, 391), mask=dense[..., :1].repeat(1, 1, 1, 391), dropout_p=0.2)
        run(*family, 2, 43, 391, bias_shape=(2, 2, 43, 391), level=-1e9, mask=Causal())
        for rows, columns in ((128, 256), (50, 7), (64, 64)):
            layout = torch.rand(2, 2, -(-133 // rows), -(-261 // columns)) < 0.5
            run(*family, 2, 133, 261, mask=BlockSparse(layout.cuda(), (rows, columns)))
        counts = on_gpu([0, 3, 10**12])
        run(*family, 3, 133, 517, mask=(Window(20, 9) | Global(counts, counts.flip(0))) & Padding(counts, side="left"))
        for k_len in (400, 403):  # whose tiles are listed
            run(*family, 2, 389, k_len, mask=Window(70, 200).to_dense(389, k_len).cuda())
        for kind in ("slope", "scalars", "gated", "vectors"):
            run_term(*family, kind, 267, 131, offset=on_gpu([-(10**12), 7]))
            run_term(*family, kind, 131, 267, mask=Window(70, 9) & Padding(on_gpu([0, 200]), on_gpu([131, 65])))
    for family in families[:2]:
        run_term(*family, "vectors", 131, 131, head_dim=128)
    torch.use_deterministic_algorithms(True)
    for kind in ("gated", "vectors"):
        run_term(*families[0], kind, 131, 267)
    torch.use_deterministic_algorithms(False)
    for head_dim, bias_shape in ((20, None), (20, (33, 1, 1, 261)), (60, None)):  # tiles of 256 queries
        lengths = torch.randint(450, (33,)).cuda()
        run(*families[0], 33, 411, 261, head_dim, bias_shape, mask=Padding(lengths, lengths))
    run(*families[0], 1, 971, 9001, head_dim=20)  # and with split keys
    for family, bias_shape in itertools.product(families[:2], [(1, 1, 43, 131), (2, 1, 1, 131)]):
        run(*family, 2, 43, 131, head_dim=250, bias_shape=bias_shape)
    for family, head_dim in itertools.product(families[1:], (92, 124, 250)):  # with 32 rows to a warp, or a swizzle
        run(*family, 2, 131, 197, head_dim, mask=Causal())
    run_pages(*families[1], 131, 16, 256)
    for family in families:
        for q_len, page_size in ((1, 16), (70, 16), (131, 256)):
            run_pages(*family, q_len, page_size)
    with mock.patch.object(backward, "_bundle", lambda *_: 2):  # as in a large call
        for family, dims in itertools.product(families[:2], [(60, 60), (190, 128), (510, 510)]):
            run(*family, 2, 131, 197, dims[0], value_dim=dims[1], mask=Causal())
    run_pages(*families[0], 3, 16, 576, latent=True)
    run(*families[0], 3, 7, 1301, bias_shape=(3, 2, 1, 1301), mask=Padding(on_gpu([1301, 0, 3])))
    for options, dtype in itertools.product(
        [{}, {"rolling": True}, {"num_pages": 9, "page_size": 16}], [None, torch.int8]
    ):
        run_cache(**options, dtype=dtype)
    for tokens, width in ((1, 8), (7, 264), (130, 2048)):
        x, branch, weight = (torch.randn(shape).half().cuda() for shape in ((tokens, width), (tokens, width), width))
        assert norm_of_sum(x, branch, weight, weight.clone() if tokens > 1 else None, 1e-5) is not None


if __name__ == "__main__":
    torch.manual_seed(0)
    for part in sys.argv[1:] or ["exact_kernels", "eight_bits"]:
        globals()[part]()
    torch.cuda.synchronize()
    print("all cases ran")

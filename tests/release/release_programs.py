"""The programs that each release exports. A stored one is opened without this file."""

import dataclasses

import torch
from torch import Tensor, nn

from attnlayers import (
    ALiBi,
    BlockSparse,
    Causal,
    Chunked,
    DistanceBias,
    Global,
    Int8Linear,
    MultiHeadAttention,
    Padding,
    RelPositionMultiHeadAttention,
    Window,
    attention,
    quantize_int8,
)

LENGTH = 136  # two blocks of 128


@dataclasses.dataclass
class Program:
    module: nn.Module
    operator: str
    inputs: list[tuple[Tensor, ...]]  # it is traced on the first; with several, their length is dynamic
    backward: bool
    tolerance: float


class EveryOperand(nn.Module):
    """Between them, these calls give each operand of the operator a value that shows in the result."""

    def __init__(self, backend, other_backend):
        super().__init__()
        self.backend, self.other_backend = backend, other_backend

    def forward(self, x, lengths, bias, sinks, layout):
        heads, index = (x, x[:, :1].flip(2), x[:, 1:]), torch.arange(LENGTH, device=x.device)
        left = Padding(lengths, lengths - 3, side="left") & Window(20, 5)
        right = Padding(lengths, lengths - 3) & Chunked(24, 1) & ((index[:, None] + index) % 3 > 0)
        large, small = BlockSparse(layout[..., :2, :2]) & Causal(), BlockSparse(layout, (32, 48))
        outputs = [
            attention(*heads, mask=left, bias=bias, scale=0.3, backend=self.backend),
            attention(*heads, mask=right, backend=self.other_backend),
            attention(*heads, mask=small, backend="block_sparse"),
            *attention(*heads, mask=large, softcap=2.0, sinks=sinks, return_lse=True, backend=self.backend),
        ]
        return tuple(out[:, :, ::5] for out in outputs)  # to keep the file small


class Terms(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    def forward(self, x, table, gate):
        calls = [
            {"bias": ALiBi(2), "mask": Window(9, 9) | Global(3, 2)},
            {"bias": DistanceBias(table, center=2, gate=gate), "mask": Causal()},
        ]
        return tuple(attention(x, x.flip(2), x, **call, backend=self.backend)[:, :, ::5] for call in calls)


class Pages(nn.Module):
    def forward(self, query, pool, table, lengths):
        return attention(query, pool, pool.flip(2), page_table=table, key_lengths=lengths, mask=Causal())


class EightBits(nn.Module):
    def forward(self, x):
        return attention(x, x.flip(2), x, mask=Causal(), backend="cutlass_8bit")[:, :, ::5]


class Routed(nn.Module):
    """Int8 experts, behind a router that does not depend on rounding."""

    def __init__(self):
        from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

        super().__init__()
        self.experts = MixtralExperts(MixtralConfig(hidden_size=32, intermediate_size=16, num_local_experts=3))
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.2)

    def forward(self, x):
        chosen = torch.arange(2 * len(x), device=x.device).view(-1, 2) % 3
        return self.experts(x, chosen, (chosen + 1).to(x.dtype) / 4)


class Padded(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths):
        distances = torch.arange(x.shape[1], device=x.device, dtype=x.dtype)[None, None, None] / 16
        return self.layer(x, mask=Window(9, 2) & Padding(lengths), attn_bias=distances)


def programs(device):
    is_cuda = device == "cuda"
    dtype, tolerance = (torch.float16, 1e-2) if is_cuda else (torch.float32, 1e-4)
    backend, other_backend = ("cutlass", "cutlass_mma") if is_cuda else ("block_sparse", "block_sparse")
    attends = "_attention_v2"

    def random(*shape):
        return torch.randn(shape).to(device, dtype)

    def lengths(*values):
        return torch.tensor(values, device=device)

    def padded(layer):
        for parameter in layer.parameters():
            nn.init.normal_(parameter, std=0.2)
        return Padded(layer.to(device, dtype)), [(random(2, n, 32), lengths(n, n - 4)) for n in (12, 21)]

    def int8(**options):
        return Int8Linear(64, 32, threshold=2.0, dtype=dtype, **options).to(device)

    layout = torch.tensor([[1, 0, 1], [0, 1, 0], [1, 1, 0], [0, 0, 1], [1, 0, 1]], dtype=torch.bool)
    layout = torch.stack([layout, torch.ones_like(layout)]).to(device)[None]
    sinks = random(2)
    operands = random(2, 2, LENGTH, 16 if is_cuda else 4), lengths(LENGTH, 90), random(1, 2, 1, LENGTH), sinks, layout
    layer, layer_inputs = padded(MultiHeadAttention(32, 2, backend=backend))
    relative, relative_inputs = padded(RelPositionMultiHeadAttention(32, 2, backend=backend))
    by_rows = Padded(RelPositionMultiHeadAttention(32, 2, backend="sdpa").to(device, dtype))
    terms = random(1, 2, LENGTH, 16), random(2, 7), random(1, 2, LENGTH)
    pages = random(2, 4, 1, 16), random(4, 2, 16, 16), lengths([3, 0], [1, 2]), lengths(20, 7)
    experts = quantize_int8(Routed().to(device, dtype), threshold=2.0)
    only_on_gpus = {
        "pages": Program(Pages(), "_attention_stored", [pages], False, tolerance),
        "8 bits": Program(EightBits(), attends, [(random(1, 2, LENGTH, 64),)], False, 0.2),
    }
    return (only_on_gpus if is_cuda else {}) | {
        "attention": Program(EveryOperand(backend, other_backend), attends, [operands], False, tolerance),
        "training": Program(layer, attends, layer_inputs, True, tolerance),
        "conformer": Program(relative, attends, relative_inputs, True, tolerance),
        "terms": Program(Terms(backend), attends, [terms], True, tolerance),
        "blocks of rows": Program(by_rows, "_row_blocks", relative_inputs, True, tolerance),
        "experts": Program(experts, "_int8_grouped", [(random(5, 32),)], True, max(tolerance, 1e-2)),
        "int8": Program(int8(outliers="column"), "_int8_linear", [(random(5, 64),)], False, tolerance),
        "int8 training": Program(int8(), "_int8_linear_train", [(random(5, 64),)], True, tolerance),
    }

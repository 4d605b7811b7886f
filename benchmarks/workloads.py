"""The workloads and their targets, as data."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch


class Work(NamedTuple):
    flops: float
    exponentials: float
    bytes: float


@dataclass(frozen=True)
class Case:
    batch: int
    q_len: int
    heads: int
    head_dim: int
    k_len: int | None = None  # None is q_len
    key_heads: int | None = None  # None is heads
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    bias: Literal["full", "key"] | None = None
    shortest: int | None = None  # if given, the samples' lengths are spread from this up to q_len
    backward: bool = False  # time forward and backward together; a bias is then learned
    dropout: float = 0

    def __str__(self) -> str:
        lengths = f"{self.q_len}×{self.k_len}" if self.k_len else self.q_len
        heads = f"{self.heads}/{self.key_heads}" if self.key_heads else self.heads
        features = [self.causal and "causal", self.bias and f"{self.bias} bias", self.shortest and "padded"]
        features += [self.dropout and f"dropout {self.dropout}", self.backward and "with backward"]
        return " ".join([f"({self.batch}, {lengths}, {heads}, {self.head_dim})", *filter(None, features)])

    def lengths(self) -> list[tuple[int, int]]:
        """Each sample's count of queries and of keys."""
        if not self.shortest:
            return [(self.q_len, self.k_len or self.q_len)] * self.batch
        return [(length, length) for length in torch.linspace(self.shortest, self.q_len, self.batch).long().tolist()]

    def work(self) -> Work:
        """The least that a call does: it computes each visible score once in a pass, and moves each tensor once."""
        lengths = self.lengths()
        queries, keys = map(sum, zip(*lengths, strict=True))
        scores = self.heads * sum(q_len * k_len for q_len, k_len in lengths) / (2 if self.causal else 1)
        elements = 2 * self.head_dim * (queries * self.heads + keys * (self.key_heads or self.heads))
        elements += {None: 0, "key": keys, "full": scores}[self.bias]
        # Backward has five products, repeats the exponentials, reads each tensor again and moves its gradient.
        products, passes, moves = (7, 2, 3) if self.backward else (2, 1, 1)
        return Work(2 * products * scores * self.head_dim, passes * scores, moves * elements * self.dtype.itemsize)


@dataclass(frozen=True)
class Workload:
    summary: str
    cases: list[Case]
    mean: float  # target for the geometric mean of the speed-ups
    least: float  # and for the smallest
    peers: tuple[str, ...] = ("cudnn", "flash", "efficient")  # the fastest on each case is the rival
    clock: Literal["device", "host"] = "device"
    device: str = "cuda"
    backend: str = "cutlass"


_HALF = torch.float16
_SHORT = [
    Case(*shape, dtype=_HALF)
    for shape in (
        (32, 128, 16, 64),
        (64, 128, 16, 16),
        (64, 128, 16, 32),
        (64, 512, 16, 16),
        (64, 512, 16, 32),
        (64, 512, 16, 64),
        (64, 1024, 16, 128),
        (64, 1024, 16, 256),
    )
]

_LONG = [Case(2, 8192, 2048 // dim, dim, causal=causal) for dim in (64, 128, 256) for causal in (False, True)]
_LONG_TRAINING = [replace(case, backward=True) for case in _LONG]

WORKLOADS = {
    "long": Workload("bf16 forward at length 8192", _LONG, mean=1.05, least=0.95, peers=("cudnn",)),
    "long-training": Workload("the same with backward", _LONG_TRAINING, mean=1.25, least=0.9, peers=("cudnn",)),
    "flash4": Workload("the long forward up to head dim 128", _LONG[:4], mean=1.08, least=1, peers=("flash4",)),
    "flash4-wide": Workload("the same at 256, near the card's limit", _LONG[4:], mean=1, least=1, peers=("flash4",)),
    "mma": Workload("the long forward on mma.sync", _LONG, mean=0.9, least=0, peers=("flash",), backend="cutlass_mma"),
    "mma-training": Workload(
        "the same with backward", _LONG_TRAINING, mean=1.03, least=0, peers=("flash",), backend="cutlass_mma"
    ),
    "float32": Workload(
        "an ASR encoder's shape in float32",
        [Case(16, 1024, 8, 24, dtype=torch.float32, backward=backward) for backward in (False, True)],
        mean=2.5,
        least=2.5,
    ),
    "float32-wide": Workload(
        "wider heads in float32",
        [
            Case(4, 1024, 8, dim, dtype=torch.float32, backward=back)
            for dim, back in ((64, False), (64, True), (128, False))
        ],
        mean=0,
        least=0,
    ),
    "float32-training": Workload(
        "the widest of them with backward",
        [Case(4, 1024, 8, 128, dtype=torch.float32, backward=True)],
        mean=1.25,
        least=1.25,
    ),
    "dropout": Workload(
        "bf16 training with dropout", [Case(16, 1024, 8, 64, backward=True, dropout=0.1)], mean=1.15, least=1.15
    ),
    "learned-bias": Workload(
        "bf16 training with a learned bias", [Case(16, 1024, 8, 64, backward=True, bias="full")], mean=2, least=2
    ),
    "padded": Workload(
        "bf16 forward on lengths from 200 to 1500; the peer gets a key mask",
        [Case(32, 1500, 8, 64, shortest=200)],
        mean=3,
        least=3,
    ),
    "short": Workload("fp16 forward at lengths up to 1024", _SHORT, mean=1.25, least=0.95),
    "full-bias": Workload(
        "the short shapes with a (B, H, T, T) bias", [replace(case, bias="full") for case in _SHORT], mean=1.5, least=1
    ),
    "key-bias": Workload(
        "the longer of them with a (B, 1, 1, T) bias",
        [replace(case, bias="key") for case in _SHORT if case.q_len > 128],
        mean=1.8,
        least=1,
    ),
    "inference": Workload(
        "fp16 forward on one sample: detection, diffusion and ViT shapes",
        [
            Case(1, 900, 8, 32, k_len=6000, dtype=_HALF),
            Case(1, 4096, 8, 32, dtype=_HALF),
            Case(1, 4096, 8, 40, k_len=77, dtype=_HALF),
            Case(1, 197, 12, 64, dtype=_HALF),
        ],
        mean=1.3,
        least=1,
    ),
    "ordinary": Workload(
        "bf16 forward at odd lengths and head dims",
        [
            Case(8, 1500, 20, 64),
            Case(16, 577, 16, 80),
            Case(4, 2731, 12, 96, causal=True),
            Case(24, 333, 8, 48),
            Case(2, 3001, 32, 128, key_heads=8, causal=True),
            Case(6, 1111, 16, 72),
        ],
        mean=1.05,
        least=0.9,
    ),
    "decode": Workload(
        "bf16, one query over many keys",
        [Case(batch, 1, 32, 128, k_len=keys, key_heads=8) for batch, keys in ((1, 4096), (1, 65536), (32, 8192))],
        mean=1,
        least=0.9,
    ),
    "host": Workload(
        "host time of one eager call", [Case(1, 16, 2, 64)], mean=0.8, least=0.8, peers=("default",), clock="host"
    ),
    "cpu": Workload(
        "float32 forward on the CPU: what holding SDPA to our rules costs",
        [Case(2, 512, 4, 64, dtype=torch.float32, **extra) for extra in ({}, {"causal": True}, {"shortest": 100})],
        mean=0,
        least=0,
        peers=("default",),
        clock="host",
        device="cpu",
        backend="auto",
    ),
}

FIRST_CALL_SECONDS = 5

_SMALL_STEP, _LARGE_STEP = Case(2, 128, 8, 64, backward=True), Case(16, 1024, 8, 64, backward=True)
# By wall time, each with its least speed-up over SDPA.
EAGER_TRAINING = [
    *((replace(_SMALL_STEP, **extra), 0.8) for extra in ({}, {"shortest": 18}, {"dropout": 0.1}, {"bias": "full"})),
    (replace(_LARGE_STEP, dropout=0.1), 1.15),
    (replace(_LARGE_STEP, bias="full"), 2),
]
NEW_LENGTH_FACTOR = 6  # the most host time at a new length, over SDPA's at one that it knows

"""The Conformer's attention layer on an hour of speech, by wall time, beside NeMo's own Longformer layer.

pip install --no-deps nemo-toolkit==3.0.0
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnlayers import RelPositionMultiHeadAttention, Window, load_checkpoint

from . import terms
from .timing import duel, peak_bytes, wall_timer

_WIDTH, _HEADS, _REACH = 512, 8, 128
_FRAMES = {"cuda": 45_000, "cpu": 300}
_TARGETS = {False: 4, True: 3}  # without and with backward


def _step(layer: nn.Module, forward: Callable[[], Tensor], x: Tensor, upstream: Tensor | None) -> list[Tensor]:
    with torch.set_grad_enabled(upstream is not None):
        out = forward()
    return [out] if upstream is None else [out, torch.autograd.grad(out, [x, *layer.parameters()], upstream)[0]]


def measure(device: str = "cuda") -> list[dict[str, Any]]:
    from tests.nemo_modules import import_nemo  # which needs none of NeMo's dependencies

    torch.manual_seed(0)
    nemo, frames, context = import_nemo().mha, _FRAMES[device], [_REACH, _REACH]
    biases = [nn.Parameter(torch.randn(_HEADS, _WIDTH // _HEADS) / 4) for _ in range(2)]
    theirs = nemo.RelPositionMultiHeadAttentionLongformer(_HEADS, _WIDTH, 0.0, *biases, att_context_size=context)
    ours = RelPositionMultiHeadAttention(_WIDTH, _HEADS)
    load_checkpoint(ours, theirs.state_dict())
    ours, theirs = (layer.to(device, torch.bfloat16) for layer in (ours, theirs))
    x, upstream = (torch.randn(1, frames, _WIDTH, device=device, dtype=torch.bfloat16) for _ in range(2))
    encoding = nemo.LocalAttRelPositionalEncoding(att_context_size=context, d_model=_WIDTH, dropout_rate=0.0)
    encoding.extend_pe(frames, device, torch.bfloat16)
    pos_emb, no_padding = encoding(x)[1], torch.zeros(1, frames, dtype=torch.bool, device=device)
    x.requires_grad_()
    sides = (ours, partial(ours, x, mask=Window(*context))), (theirs, partial(theirs, x, x, x, no_padding, pos_emb))

    rows = []
    for backward, target in _TARGETS.items():
        runs = [partial(_step, *side, x, upstream if backward else None) for side in sides]
        for got, expected in zip(*(run() for run in runs), strict=True):
            if not (error := (got - expected).float().norm() / expected.float().norm()) < 0.02:
                raise AssertionError(f"the layers differ by {error:.1e}")
        rows.append(
            {
                "case": f"{frames} frames" + ", with backward" * backward,
                "peak_bytes": {
                    side: peak_bytes(run, device) for side, run in zip(("ours", "beside"), runs, strict=True)
                },
                "seconds": {"beside": duel(*(wall_timer(run, device) for run in runs))},
                "target": target,
            }
        )
    return rows


text = partial(terms.text, heading="long-speech: the Conformer's attention layer beside NeMo's, by wall time")

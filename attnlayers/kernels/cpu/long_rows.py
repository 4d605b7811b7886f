"""Sums over a row's keys. torch's softmax and products add term after term, so their error grows with the row."""

import torch
from torch import Tensor

_LONG_ROW = 2**13  # up to here that error stays under 5e-6 in float32, for terms that vary
_PIECE = 2**9  # holds it there even for equal terms, whose errors add up


def softmax_in_place(scores: Tensor) -> Tensor:
    weights = torch.softmax(scores, 2, out=scores)
    if weights.shape[2] > _LONG_ROW:
        weights /= weights.sum(2, keepdim=True)  # which adds in a tree
    return weights


def product_over_keys(by_score: Tensor, by_key: Tensor) -> Tensor:
    """(n, rows, keys) times (n, keys, width)."""
    if by_score.shape[2] <= _LONG_ROW:
        return torch.bmm(by_score, by_key)
    return torch.stack(list(map(torch.bmm, by_score.split(_PIECE, 2), by_key.split(_PIECE, 1)))).sum(0)

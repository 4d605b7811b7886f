"""One case's random inputs, the calls that rivals make on them, and the check of their results."""

from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnlayers

from .workloads import Case

KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
PEERS = (*KERNELS, "flash4", "default")  # the last leaves the choice to torch
Results = tuple[Tensor, ...]  # the output, then any gradients


def textbook_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None, *, causal: bool
) -> Tensor:
    """For one head, in the inputs' dtype."""
    scores = query @ key.T * query.shape[1] ** -0.5
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ value


class Problem:
    def __init__(self, case: Case, device: str) -> None:
        def random(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=case.dtype, device=device)

        torch.manual_seed(0)
        self.case, k_len = case, case.k_len or case.q_len
        self.query = random(case.batch, case.heads, case.q_len, case.head_dim)
        self.key, self.value = random(2, case.batch, case.key_heads or case.heads, k_len, case.head_dim)
        bias_shapes = {"full": (case.batch, case.heads, case.q_len, k_len), "key": (case.batch, 1, 1, k_len)}
        self.key_mask: Tensor | None = None
        self.bias = random(*bias_shapes[case.bias]) if case.bias else None
        self.mask: attnlayers.Mask | None = attnlayers.Causal(0) if case.causal else None
        self.lengths = case.lengths()
        if case.shortest:
            self.lengths = [self.lengths[index] for index in torch.randperm(case.batch)]
            lengths = torch.tensor([length for length, _ in self.lengths], device=device)
            self.mask = attnlayers.Padding(lengths, lengths)
            self.key_mask = (torch.arange(k_len, device=device) < lengths[:, None])[:, None, None]
        self.grad_out = random(*self.query.shape)
        self.inputs = [tensor for tensor in (self.query, self.key, self.value, self.bias) if tensor is not None]

    def ours(self, backend: str, *, dropout: bool = True) -> Results:
        def forward(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
            rate = self.case.dropout * dropout
            return attnlayers.attention(query, key, value, mask=self.mask, bias=bias, dropout_p=rate, backend=backend)

        return self._results(forward)

    def peer(self, kernel: str, *, dropout: bool = True) -> Results:
        def forward(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = self.key_mask) -> Tensor:
            rate, grouped = self.case.dropout * dropout, bool(self.case.key_heads)
            return F.scaled_dot_product_attention(query, key, value, bias, rate, self.case.causal, enable_gqa=grouped)

        if kernel == "flash4":
            return self._results(self._flash4)
        if kernel not in KERNELS:
            return self._results(forward)
        with sdpa_kernel(KERNELS[kernel]):
            return self._results(forward)

    def _flash4(self, *heads: Tensor) -> Tensor:
        from flash_attn.cute import flash_attn_func

        out, _ = flash_attn_func(*(tensor.transpose(1, 2) for tensor in heads), causal=self.case.causal)
        return out.transpose(1, 2)

    def _results(self, forward: Callable[..., Tensor]) -> Results:
        if not self.case.backward:
            return (forward(*self.inputs),)
        leaves = [tensor.detach().requires_grad_() for tensor in self.inputs]
        out = forward(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, self.grad_out)

    def checked_error(self, run: Callable[..., Results]) -> float:
        """The relative error in the first and the last head. Raises if no rounding explains it."""
        results = run(dropout=False)
        errors = [
            (got[index, index, : len(exact)].cpu() - exact).norm() / exact.norm()
            for index, reference in self._references.items()
            for got, exact in zip(results, reference, strict=True)
        ]
        error = torch.stack(errors).max().item()
        if not error < max(1e-5, 2 * torch.finfo(self.case.dtype).eps):
            raise AssertionError(f"{self.case}: a result is off by {error:.1e}")
        if self.case.dropout:
            self._check_dropout(results, run())
        return error

    def _check_dropout(self, plain: Results, dropped: Results) -> None:
        """On random inputs, dropout adds noise of p / (1 - p) times each result's own power."""
        expected = (self.case.dropout / (1 - self.case.dropout)) ** 0.5
        for clean, noisy in zip(plain, dropped, strict=True):
            noise = ((noisy.float() - clean).norm() / clean.float().norm()).item()
            if not abs(noise / expected - 1) < 0.05:
                raise AssertionError(f"{self.case}: dropout changed a result by {noise:.3f}, not {expected:.3f}")

    @cached_property
    def _references(self) -> dict[int, Results]:
        return {index: self._exact(index) for index in (0, -1)}

    def _exact(self, index: int) -> Results:
        """One head of one sample, in float64 on the CPU."""
        q_len, k_len = self.lengths[index]
        leaves = [tensor[index, index].cpu().double().requires_grad_(self.case.backward) for tensor in self.inputs]
        query, key, value, *bias = leaves
        out = textbook_attention(query[:q_len], key[:k_len], value[:k_len], *bias, causal=self.case.causal)
        grad_out = self.grad_out[index, index].cpu().double()
        gradients = torch.autograd.grad(out, leaves, grad_out[:q_len]) if self.case.backward else ()
        return out.detach(), *gradients

"""A subclass with a logarithmic relative of ALiBi, which is not built in. It keeps every backend and the KVCache.

Needs no download. Exits with 1 if decoding token by token differs from the full pass.
"""

import sys

import torch
from torch import Tensor

import attnlayers


class LogDistanceAttention(attnlayers.MultiHeadAttention):
    """Each head lowers a score by a learned multiple of log(1 + distance), where `ALiBi` takes the distance itself."""

    def __init__(self, embed_dim: int, num_heads: int, device: str) -> None:
        super().__init__(embed_dim, num_heads, device=device)
        self.slopes = torch.nn.Parameter(torch.linspace(2, 0.5, num_heads, device=device))

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        mask: attnlayers.Mask | Tensor | None = None,
        attn_bias: Tensor | None = None,
        need_weights: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        # With a cache, the queries are not the last keys, and each sample's may lie elsewhere.
        positions = self.query_positions(query, key, mask)
        distances = (positions[:, None, :, None] - torch.arange(key.shape[2], device=key.device)).abs()
        penalty = -self.slopes[:, None, None] * distances.log1p()
        attn_bias = penalty if attn_bias is None else attn_bias + penalty
        return super().attend(query, key, value, mask=mask, attn_bias=attn_bias, need_weights=need_weights)


@torch.no_grad()
def main() -> int:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    decoder = attnlayers.TransformerDecoder(2, 64, 4, 128, cross_attention=False, device=device).eval()
    for block in decoder.layers:
        block.self_attn = LogDistanceAttention(64, 4, device)
    x = torch.randn(2, 24, 64, device=device)

    print("Largest gap between the full pass and 16 tokens at once, then 8 one by one:")
    gaps = []
    for backend in attnlayers.available_backends(device):
        decoder.backend = backend
        cache = attnlayers.KVCache(32)
        steps = [decoder(tokens, cache=cache) for tokens in x.split([16] + [1] * 8, 1)]
        gaps.append((torch.cat(steps, 1) - decoder(x)).abs().max().item())
        print(f"{backend:<13} {gaps[-1]:.1e}")
    return int(not all(gap < 1e-4 for gap in gaps))


if __name__ == "__main__":
    sys.exit(main())

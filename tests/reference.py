"""Attention and its masks in float64, written from their definitions and sharing no code with the package."""

import math

import torch


class Definitions:
    """Each mask's definition over (B, H, Tq, Tk) scores, under its class's name and with its class's arguments."""

    def __init__(self, batch, heads, q_len, k_len):
        self.shape, self.q_len, self.k_len = (batch, heads, q_len, k_len), q_len, k_len
        self.row, self.column = torch.arange(q_len).view(1, 1, -1, 1), torch.arange(k_len).view(1, 1, 1, -1)
        self.i, self.j, self.default_offset, self.first_key = self.row, self.column, k_len - q_len, torch.tensor(0)

    def visible(self, parts):
        """What all of the (name, arguments) parts show. From here on, positions count as these parts say."""
        origin, first_key = torch.zeros_like(self.row), torch.tensor(0)
        for name, arguments in leaves(parts):
            if name == "Packed" and arguments.get("restart"):
                rows = arguments["cu_seqlens"]
                columns = arguments.get("key_cu_seqlens") or rows
                self.i, self.default_offset = self.row.clone(), torch.zeros_like(self.row)
                for n in range(len(rows) - 1):
                    own = (0, 0, slice(rows[n], rows[n + 1]))
                    self.i[own] -= rows[n]
                    self.default_offset[own] = columns[n + 1] - columns[n] - (rows[n + 1] - rows[n])
                    origin[own] = columns[n]
            if name == "Padding" and arguments.get("side") == "left":
                first_key = first_key.maximum(self.k_len - _per_sample(arguments["key_lengths"]))
        self.j, self.first_key = self.column - origin, (first_key - origin).clamp(min=0)
        return self._all(parts)

    def _all(self, parts):
        visible = torch.ones(self.shape, dtype=torch.bool)
        for name, arguments in parts:
            visible &= getattr(self, name)(**arguments)
        return visible

    def position(self, offset):
        return self.i + (self.default_offset if offset is None else _per_sample(offset))

    def Union(self, first, second):
        binding = [part for part in leaves(first + second) if part[0] in ("Padding", "Packed")]
        return (self._all(first) | self._all(second)) & self._all(binding)

    def Global(self, keys, queries=0, offset=None):
        is_global_query = self.position(offset) - self.first_key < _per_sample(queries)
        return (self.j - self.first_key < _per_sample(keys)) | is_global_query

    def Causal(self, offset=None):
        return self.j <= self.position(offset)

    def Window(self, left, right, offset=None):
        ahead = (self.j - self.position(offset)).double()
        return (ahead >= (-math.inf if left is None else -left)) & (ahead <= (math.inf if right is None else right))

    def Chunked(self, size, left_chunks=None, offset=None):
        behind = (self.position(offset) // size - self.j // size).double()
        return (behind >= 0) & (behind <= (math.inf if left_chunks is None else left_chunks))

    def Padding(self, key_lengths, query_lengths=None, side="right"):
        def inside(index, total, lengths):
            return (index if side == "right" else total - 1 - index) < _per_sample(lengths)

        keys = inside(self.column, self.k_len, key_lengths)
        return keys if query_lengths is None else keys & inside(self.row, self.q_len, query_lengths)

    def Packed(self, cu_seqlens, key_cu_seqlens=None, restart=False):
        rows, columns = cu_seqlens, key_cu_seqlens or cu_seqlens
        visible = torch.zeros(self.q_len, self.k_len, dtype=torch.bool)
        for n in range(len(rows) - 1):
            visible[rows[n] : rows[n + 1], columns[n] : columns[n + 1]] = True
        return visible

    def BlockSparse(self, layout, block_shape=(128, 128)):
        tiled = layout.cpu().repeat_interleave(block_shape[0], 2).repeat_interleave(block_shape[1], 3)
        return tiled[:, :, : self.q_len, : self.k_len]

    def Dense(self, visible):
        return visible.cpu()

    # The position terms, likewise.

    def entry(self, entries, center, offset):
        return (self.j - self.position(offset) + (entries // 2 if center is None else center)).clamp(0, entries - 1)

    def ALiBi(self, slopes, offset=None):
        return -slopes.view(-1, self.shape[1], 1, 1) * (self.j - self.position(offset)).abs()

    def DistanceBias(self, table, center=None, gate=None, offset=None):
        head = torch.arange(len(table)).view(1, -1, 1, 1)
        return table[head, self.entry(table.shape[1], center, offset)] * (1 if gate is None else gate[..., None])

    def RelativeKeys(self, query, keys, scale, center=None, offset=None):
        entry = self.entry(keys.shape[1], center, offset).expand(self.shape)
        return scale * (query @ keys.mT).gather(3, entry)


def leaves(parts):
    """The parts, with those on both sides of a union in its place."""
    found = []
    for name, arguments in parts:
        found += leaves(arguments["first"] + arguments["second"]) if name == "Union" else [(name, arguments)]
    return found


def _per_sample(values):
    return torch.as_tensor(values).view(-1, 1, 1, 1)


def exact_attention(query, key, value, *, visible=None, bias=None, scale=None, softcap=None, sinks=None):
    """(out, lse) from float64 tensors. A bias of -inf hides its key."""
    group = query.shape[1] // key.shape[1]
    key_head = torch.arange(query.shape[1], device=query.device) // group
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    scores = scale * torch.einsum("bhid,bhjd->bhij", query, key[:, key_head])
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    if visible is not None:
        scores = scores.masked_fill(~visible.to(query.device), -math.inf)
    sink = scores.new_full((1,), -math.inf) if sinks is None else sinks
    logits = torch.cat([scores, sink.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], 3)
    peak = logits.detach().amax(3, keepdim=True)
    is_empty = peak == -math.inf
    terms = torch.exp(logits - peak.masked_fill(is_empty, 0))
    total = terms.sum(3, keepdim=True).masked_fill(is_empty, 1)
    return (terms / total)[..., :-1] @ value[:, key_head], (peak + total.log()).squeeze(3)


def error(got, exact):
    """max|got - exact| / max(1, max|exact|). Infinite for a NaN, or unless every -inf is matched."""
    assert got.shape == exact.shape
    got, is_hidden = got.detach().double(), exact == -math.inf
    if not torch.equal(got == -math.inf, is_hidden) or got.isnan().any():
        return math.inf
    got, exact = got.masked_fill(is_hidden, 0), exact.detach().masked_fill(is_hidden, 0)
    return ((got - exact).abs().max() / exact.abs().max().clamp(min=1)).item() if exact.numel() else 0.0


def error_bound(dtypes, naive_error):
    """The error allowed in a result that has passed through these dtypes; the coarsest one decides."""
    coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    if coarsest.itemsize == 2:
        assert math.isfinite(naive_error), "naive's own result is not finite"
        return 2 * naive_error + 2 * torch.finfo(coarsest).eps
    return 1e-5 if coarsest == torch.float32 else 1e-12

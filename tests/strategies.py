"""Hypothesis strategies for masks and for whole calls."""

import math
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
LAYOUTS = ("contiguous", "heads_inside", "sliced", "odd_rows", "odd_offset", "expanded", "every_other", "columns")
INTERVAL_MASKS = ("Causal", "Window", "Chunked", "Padding", "Packed")
TILE_EDGES = [edge + step for edge in (64, 128, 192, 256, 384, 576) for step in (-1, 0, 1)]


@dataclass(frozen=True)
class Features:
    """The traits of a call that select a compiled kernel.

    `bias` and `dense` name the score dims that the tensor spans: "qk", "k", "q", or "" for neither.
    """

    dtype: torch.dtype
    head_dim: int  # calls draw any of the 16 sizes up to this one
    value_dim: int
    bias: str | None = None
    bias_dtype: torch.dtype | None = None  # the query's by default
    dense: str | None = None
    softcap: bool = False
    block_sparse: bool = False
    union: bool = False

    def __str__(self):
        words = [self.dtype, f"d{self.head_dim}", f"v{self.value_dim}"]
        words += [] if self.bias is None else [f"bias_{self.bias}", self.bias_dtype or self.dtype]
        words += [] if self.dense is None else [f"dense_{self.dense}"]
        words += [name for name in ("softcap", "block_sparse", "union") if getattr(self, name)]
        return "-".join(str(word).removeprefix("torch.") for word in words)


def any_features():
    planes = st.sampled_from([None, None, "qk", "k", "q", ""])
    seldom = st.sampled_from([False, False, False, True])
    dims, floats = st.sampled_from([16, 32]), st.sampled_from(FLOATS)
    return st.builds(Features, floats, dims, dims, planes, floats, planes, seldom, seldom, seldom)


def laid_out(tensor, layout):
    """A tensor of this shape with other strides. Gaps hold NaN (or True), so a stray read shows."""
    if layout == "contiguous":
        return tensor
    if layout == "heads_inside":
        return tensor.transpose(1, 2).contiguous().transpose(1, 2) if tensor.dim() == 4 else tensor
    if layout == "columns":
        return tensor.mT.contiguous().mT
    if layout == "expanded":
        return tensor[:1, :1].expand(tensor.shape) if tensor.dim() == 4 else tensor
    *outer, rows, width = tensor.shape
    filler = math.nan if tensor.is_floating_point() else True
    if layout == "sliced":
        view = tensor.new_full((*outer, rows + 3, width + 16), filler)[..., 1 : rows + 1, 8 : width + 8]
    elif layout == "odd_rows":
        view = tensor.new_full((*outer, rows, width + 1), filler)[..., :width]
    elif layout == "odd_offset":
        view = tensor.new_full((tensor.numel() + 1,), filler)[1:].view(tensor.shape)
    else:
        view = tensor.new_full((*outer, rows, 2 * width), filler)[..., ::2]
    return view.copy_(tensor)


def lengths(shortest, longest):
    edges = [edge for edge in TILE_EDGES if edge <= longest]
    anywhere = st.sampled_from(range(longest, shortest - 1, -1))  # st.integers would favour the short ones
    return st.one_of(anywhere, *([st.sampled_from(edges), st.integers(shortest, 20)] if edges else []))


def _up_to(limit):
    """0 to `limit`, simplest at the limit, so that a mask seldom hides everything."""
    return st.sampled_from(range(limit, -1, -1))


def _random_bools(draw, shape):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    return torch.rand(shape, generator=generator) < draw(st.sampled_from([0.7, 0.95, 0.2]))


@st.composite
def plane_shapes(draw, spans, shape):
    batch, heads, q_len, k_len = shape
    if spans == "qk" and draw(st.integers(0, 3)) == 3:
        return q_len, k_len
    leading = draw(st.sampled_from([batch, 1])), draw(st.sampled_from([heads, 1]))
    return *leading, q_len if "q" in spans else 1, k_len if "k" in spans else 1


@st.composite
def mask_part(draw, name, shape, spans="qk"):
    """(name, arguments) of one mask for (B, H, Tq, Tk) scores."""
    batch, heads, q_len, k_len = shape

    def per_sample(values):
        return st.lists(values, min_size=batch, max_size=batch)

    def boundaries(count, limit):
        return [0, *sorted(draw(st.lists(_up_to(limit), min_size=count, max_size=count)))]

    shift = st.integers(-q_len - 2, k_len + 2)
    offset = st.one_of(st.none(), st.just(0), shift, per_sample(shift))
    distance = st.one_of(_up_to(k_len), st.none(), st.integers(0, 3))
    if name == "Causal":
        return name, {"offset": draw(offset)}
    if name == "Window":
        return name, {"left": draw(distance), "right": draw(distance), "offset": draw(offset)}
    if name == "Chunked":
        size, left_chunks = draw(_up_to(k_len // 2)) + 1, draw(st.none() | st.integers(0, 3))
        return name, {"size": size, "left_chunks": left_chunks, "offset": draw(offset)}
    if name == "Global":
        count = st.integers(0, 4) | per_sample(st.integers(0, 4)) | _up_to(k_len + 1)
        return name, {"keys": draw(count), "queries": draw(count), "offset": draw(offset)}
    if name == "Restart":
        return "Packed", draw(mask_part("Packed", shape))[1] | {"restart": True}
    if name == "Longformer":
        local = draw(mask_part(draw(st.sampled_from(["Window", "Chunked", "Causal"])), shape))
        if local[0] == "Window":  # narrow enough to leave tiles out
            local[1].update(left=draw(st.integers(0, 70)), right=draw(st.integers(0, 70)))
        return "Union", {"first": [local], "second": [draw(mask_part("Global", shape))]}
    if name == "Union":
        kinds = st.sampled_from(["Window", "Global", "Causal", "Chunked", "Dense", "BlockSparse", "Padding"])
        sides = [draw(st.lists(kinds, min_size=1, max_size=2)) for _ in range(2)]
        first, second = ([draw(mask_part(kind, shape, spans)) for kind in side] for side in sides)
        return name, {"first": first, "second": second}
    if name == "Padding":
        keys, queries = draw(per_sample(_up_to(k_len))), draw(st.none() | per_sample(_up_to(q_len)))
        return name, {"key_lengths": keys, "query_lengths": queries, "side": draw(st.sampled_from(["right", "left"]))}
    if name == "Packed":
        count = draw(st.sampled_from([3, 2, 1, 6, 0]))
        if draw(st.booleans()):
            return name, {"cu_seqlens": boundaries(count, min(q_len, k_len))}
        return name, {"cu_seqlens": boundaries(count, q_len), "key_cu_seqlens": boundaries(count, k_len)}
    if name == "BlockSparse":
        rows, columns = draw(st.sampled_from([(4, 4), (1, 1), (3, 7), (64, 32), (128, 128), (64, 64), (192, 128)]))
        blocks = (batch, heads, math.ceil(q_len / rows), math.ceil(k_len / columns))
        leading = draw(plane_shapes("", blocks))[:2]
        return name, {"layout": _random_bools(draw, (*leading, *blocks[2:])), "block_shape": (rows, columns)}
    visible = _random_bools(draw, draw(plane_shapes(spans, shape)))
    if k_len > 128 and draw(st.booleans()):  # with empty tiles and full ones
        rows, columns = (torch.arange(size) // draw(st.sampled_from([256, 150])) for size in visible.shape[-2:])
        generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
        kinds = torch.randint(3, (*visible.shape[:-2], 8, 8), generator=generator)[..., rows[:, None] % 8, columns % 8]
        visible = (visible | (kinds == 1)) & (kinds != 0)
    return "Dense", {"visible": visible}


@st.composite
def masks(draw, names):
    """((B, H, Tq, Tk), parts) with one part for each name."""
    batch = 1 if {"Packed", "Restart"} & set(names) else draw(st.integers(1, 3))
    shape = (batch, draw(st.integers(1, 3)), draw(st.integers(0, 20)), draw(st.integers(0, 20)))
    spans = draw(st.sampled_from(["qk", "k", "q", ""]))
    return shape, [draw(mask_part(name, shape, spans)) for name in names]


@dataclass
class Call:
    """A recipe for `attention`'s arguments, short enough to read when a property fails."""

    features: Features
    shape: tuple  # (B, H, Tq, Tk)
    key_heads: int
    head_dim: int
    value_dim: int
    layouts: dict
    parts: list
    index_dtype: torch.dtype | None
    bias_shape: tuple | None
    bias_hides: str | None
    sinks_dtype: torch.dtype | None
    options: dict
    seed: int

    def build(self, device):
        """The arguments but for the mask, and the mask's parts."""
        generator, dtype = torch.Generator().manual_seed(self.seed), self.features.dtype
        batch, heads, q_len, k_len = self.shape

        def normal(shape, dtype):
            return torch.randn(shape, generator=generator).to(device, dtype)

        tensors = {
            "query": normal((batch, heads, q_len, self.head_dim), dtype),
            "key": normal((batch, self.key_heads, k_len, self.head_dim), dtype),
            "value": normal((batch, self.key_heads, k_len, self.value_dim), dtype),
        }
        if self.bias_shape is not None:
            bias = tensors["bias"] = normal(self.bias_shape, self.features.bias_dtype or dtype)
            if self.bias_hides is not None:
                hidden = normal(self.bias_shape, torch.float32) > 0.7
                bias.masked_fill_(hidden, -math.inf if self.bias_hides == "-inf" else torch.finfo(bias.dtype).min)
        arguments = {name: laid_out(tensor, self.layouts[name]) for name, tensor in tensors.items()}
        if self.sinks_dtype is not None:
            arguments["sinks"] = normal((heads, 2), self.sinks_dtype)[:, 1]
        parts = [
            (name, {"visible": laid_out(part["visible"].to(device), self.layouts["mask"])} if name == "Dense" else part)
            for name, part in self.parts
        ]
        return arguments | self.options, parts


@st.composite
def calls(draw, features, longest):
    """Calls with these features, on inputs of unit scale."""
    names = draw(st.lists(st.sampled_from(INTERVAL_MASKS), max_size=3))
    if features.union:
        names = [
            draw(st.sampled_from(["Restart", name])) if name == "Packed" else name for name in dict.fromkeys(names)
        ]
        names.append("Longformer")
    batch = 1 if {"Packed", "Restart"} & set(names) else draw(st.sampled_from([2, 1, 3]))
    heads, key_heads = draw(st.sampled_from([(2, 2), (4, 2), (3, 1), (1, 1), (6, 2)]))
    q_len = draw(lengths(1, longest))
    shape = (batch, heads, q_len, draw(st.just(q_len) | lengths(1, longest)))
    names += ["Dense"] * (features.dense is not None) + ["BlockSparse"] * features.block_sparse
    parts = [draw(mask_part(name, shape, features.dense)) for name in draw(st.permutations(names))]

    shortfall = st.one_of(st.sampled_from([0, 8]), st.integers(0, 15))
    head_shortfall = draw(shortfall)
    head_dim = features.head_dim - head_shortfall
    value_dim = features.value_dim - draw(st.just(head_shortfall) | shortfall)
    layout = st.sampled_from(LAYOUTS)
    layouts = draw(st.fixed_dictionaries(dict.fromkeys(("query", "key", "value", "bias", "mask"), layout)))

    # Half of the calls take neither sinks nor the LSE, which some backends refuse.
    has_sinks, return_lse = draw(
        st.just((False, False)) | st.sampled_from([(True, True), (False, True), (True, False)])
    )
    factor = draw(st.sampled_from([None, None, 0.5, 1.5, -1.0, 0.0]))
    return Call(
        features,
        shape,
        key_heads,
        head_dim,
        value_dim,
        layouts,
        parts,
        index_dtype=draw(st.sampled_from([torch.int64, torch.int32, None])),
        bias_shape=None if features.bias is None else draw(plane_shapes(features.bias, shape)),
        bias_hides=draw(st.sampled_from([None, "-inf", "finfo.min"])),
        sinks_dtype=draw(st.sampled_from(FLOATS)) if has_sinks else None,
        options={
            "scale": None if factor is None else factor / math.sqrt(head_dim),
            "softcap": draw(st.sampled_from([2.0, 0.5, 30.0])) if features.softcap else None,
            "return_lse": return_lse,
        },
        seed=draw(st.integers(0, 2**16)),
    )

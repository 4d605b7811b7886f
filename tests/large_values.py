"""Calls with a large level in the bias or an offset in the heads, and their float64 results."""

import torch
from contract import exact_results, random_inputs, with_gradients
from reference import Definitions

LEVEL_CASES = ["rows", "left_padding", "hidden_peak", "row_bias", "sinks", "blocks"]


def levelled_call(case, device, dtype, level, length):
    """The arguments, the mask's parts, and the exact results. The float32 bias holds the level and its steps."""
    arguments = random_inputs(device, dtype, batch=1, q_len=length, k_len=length)
    position, parts, sinks = torch.arange(length), [], None
    if case == "rows":
        bias = torch.randn(1, 2, length, length)
        bias[:, :, ::2] += level
    elif case == "left_padding":  # the first rows see the level alone
        bias, parts = torch.where(position < 2 * length // 3, level, 0.0)[None, None, None], [("Causal", {})]
    elif case == "hidden_peak":
        visible = torch.rand(length, length) < 0.5
        bias, parts = torch.where(visible, level, 2 * abs(level))[None, None], [("Dense", {"visible": visible})]
    elif case == "row_bias":
        bias = torch.where(position % 2 == 0, level, 0.0)[None, None, :, None]
    elif case == "sinks":
        bias, sinks = torch.full((1, 1, 1, length), level), torch.tensor([level, 0.3])
        arguments["sinks"] = sinks.to(device)
    else:
        layout = torch.eye(-(-length // 128), dtype=torch.bool)[None, None]
        bias, parts = torch.where(position < 128, level, 0.0)[None, None, None], [("BlockSparse", {"layout": layout})]
    arguments = with_gradients(arguments | {"bias": bias.to(device)})
    return arguments, parts, lambda **options: _exact_without_level(arguments | options, parts, bias, sinks)


def _exact_without_level(arguments, parts, bias, sinks):
    """float64 resolves only 1e-7 at 1e9, so each row's level comes off first, which is exact."""
    query, key = arguments["query"], arguments["key"]
    shape = (*query.shape[:3], key.shape[2])
    level = bias.double().expand(shape).masked_fill(~Definitions(*shape).visible(parts), -torch.inf).amax(3, True)
    if sinks is not None:
        level = level.maximum(sinks.double()[:, None, None])
    level = level.nan_to_num(neginf=0).to(query.device)
    lowered = {"bias": (arguments["bias"].double() - level).expand(shape)}
    if sinks is not None:
        lowered["sinks"] = arguments["sinks"].double() - level[0, :, 0, 0]
    exact = exact_results(arguments | lowered, parts)
    exact["bias"] = exact["bias"].sum_to_size(bias.shape)
    return exact | ({"lse": exact["lse"] + level[..., 0]} if "lse" in exact else {})


def offset_call(dtype, offset=8, device="cpu", **sizes):
    arguments = random_inputs(device, torch.float32, **{"batch": 1, "q_len": 256, "k_len": 256, "head_dim": 64} | sizes)
    arguments["value"] += offset
    arguments["key"][..., 0] += offset
    return with_gradients({name: tensor.to(dtype) for name, tensor in arguments.items()})


def opposed_call(dtype, k_len, device="cpu"):
    """Every score is -4e8."""
    arguments = random_inputs(device, dtype, batch=1, q_len=4, k_len=k_len)
    arguments["query"].fill_(1e4)
    arguments["key"].fill_(-1e4)
    return with_gradients(arguments)

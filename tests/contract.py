"""Holds every backend to the contract: it refuses exactly what is declared here, and is right on the rest."""

import math

import pytest
import torch
from reference import Definitions, error, error_bound, exact_attention

import attnlayers
from attnlayers import UnsupportedError, attention, available_backends

DIFFERENTIABLE = ("query", "key", "value", "bias", "sinks")
TUNED_FOR = [(13, 0), (13, 2)]  # the NVRTCs that torch pins; others allocate registers differently, and may spill a few

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
half_and_single = pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)


def expected_refusals(backend, arguments, compile_budget=1):
    """One regular expression for each reason that the backend must give. If there is none, it must run the call.

    `compile_budget` is the activation memory budget of a compiled call.
    """
    query, value = arguments["query"], arguments["value"]
    needs_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs(arguments).values())
    has_dropout = arguments.get("dropout_p", 0) > 0
    is_fused_in_torch = query.is_cuda and query.dtype != torch.float64
    refused = {
        "auto": {},
        "naive": {},
        "sdpa": {
            "return_lse": arguments.get("return_lse", False),
            "softcap": arguments.get("softcap") is not None,
            "sinks": arguments.get("sinks") is not None,
            "activation_memory_budget": compile_budget < 1
            and has_dropout
            and needs_gradients
            and not is_fused_in_torch,
        },
        "cutlass": {
            "float64": query.dtype == torch.float64,
            "head dim": max(query.shape[3], value.shape[3]) > (256 if query.dtype == torch.float32 else 576),
        },
    }
    refused["cutlass_mma"] = refused["cutlass"]
    refused["block_sparse"] = refused["cutlass"] if query.is_cuda else {}
    return [reason for reason, applies in refused[backend].items() if applies]


def able_backends(arguments):
    """The backends, `auto` included, that must run this call. Checks that the others refuse it and say why."""
    able = []
    for backend in [*available_backends(arguments["query"].device), "auto"]:
        if reasons := expected_refusals(backend, arguments):
            with pytest.raises(UnsupportedError) as refusal:
                attention(**arguments, backend=backend)
            for reason in reasons:
                refusal.match(f"(?i){reason}")
        else:
            able.append(backend)
    return able


def inputs(arguments):
    return {name: arguments[name] for name in DIFFERENTIABLE if arguments.get(name) is not None}


def with_gradients(arguments, names=DIFFERENTIABLE):
    """The same call on leaves, with the same strides, that require gradients."""
    return arguments | {name: t.detach().requires_grad_() for name, t in inputs(arguments).items() if name in names}


def build_mask(parts, device, index_dtype=torch.int64):
    """The package's mask for (name, arguments) parts. Lists stay lists if `index_dtype` is None."""

    def placed(value):
        if isinstance(value, list) and index_dtype is not None:
            return torch.tensor(value, dtype=index_dtype, device=device)
        return value.to(device) if isinstance(value, torch.Tensor) else value

    mask = None
    for name, arguments in parts:
        if name == "Union":
            part = build_mask(arguments["first"], device, index_dtype) | build_mask(
                arguments["second"], device, index_dtype
            )
        else:
            arguments = {key: placed(value) for key, value in arguments.items()}
            part = arguments["visible"] if name == "Dense" else getattr(attnlayers, name)(**arguments)
        mask = part if mask is None else mask & part
    return mask


def random_inputs(device, dtype, *, batch=2, heads=2, key_heads=None, q_len=9, k_len=11, head_dim=16, value_dim=None):
    shapes = {
        "query": (batch, heads, q_len, head_dim),
        "key": (batch, key_heads or heads, k_len, head_dim),
        "value": (batch, key_heads or heads, k_len, value_dim or head_dim),
    }
    return {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}


def upstream_gradients(arguments):
    """Gradients for the output and the LSE that every float dtype holds exactly."""
    query, generator = arguments["query"], torch.Generator().manual_seed(1)
    shapes = {"out": (*query.shape[:3], arguments["value"].shape[3]), "lse": query.shape[:3]}
    return {
        name: (torch.randn(s, generator=generator) * 16).round().to(query.device) / 16 for name, s in shapes.items()
    }


def results(function, arguments, upstream=None):
    """The outputs of `function(**arguments)`, and the gradient of each input that requires one, by name."""
    returned = function(**arguments)
    outputs = dict(zip(("out", "lse"), returned, strict=True)) if arguments.get("return_lse") else {"out": returned}
    leaves = {name: tensor for name, tensor in inputs(arguments).items() if tensor.requires_grad}
    if not leaves or not torch.is_grad_enabled():
        return outputs
    upstream = upstream or upstream_gradients(arguments)
    reached = [name for name, tensor in outputs.items() if tensor.requires_grad]
    gradients = torch.autograd.grad(
        [outputs[name] for name in reached],
        list(leaves.values()),
        [upstream[name].to(outputs[name].dtype) for name in reached],
    )
    return outputs | dict(zip(leaves, gradients, strict=True))


def backend_results(backend, arguments, upstream=None):
    return results(attention, arguments | {"backend": backend}, upstream)


def exact_results(arguments, parts=()):
    """What `results` should give, with the mask taken from its (name, arguments) parts."""
    query, bias = arguments["query"], arguments.get("bias")
    visible = Definitions(*query.shape[:3], arguments["key"].shape[2]).visible(parts).to(query.device)
    if bias is not None:
        visible = visible & (bias.double() != torch.finfo(bias.dtype).min) & (bias.double() != -math.inf)

    def formula(return_lse=False, mask=None, **arguments):
        out, lse = exact_attention(**arguments, visible=visible)
        return (out, lse) if return_lse else out

    widened = {name: t.detach().double().requires_grad_(t.requires_grad) for name, t in inputs(arguments).items()}
    return results(formula, arguments | widened)


def assert_within_bounds(got, exact, naive, label):
    assert got.keys() == exact.keys()
    for name, tensor in got.items():
        assert tensor.dtype == naive[name].dtype, f"{label}: {name}"
        measured = error(tensor, exact[name])
        bound = error_bound([got["out"].dtype, tensor.dtype], error(naive[name], exact[name]))
        assert measured <= bound, f"{label}: the error in {name} is {measured:.3g}, over {bound:.3g}"


def check_backends(arguments, parts=(), *, same_as=(), exact=None, upstream=None, index_dtype=torch.int64):
    """Compares every able backend with float64, and returns their results by backend.

    The mask is built from `parts`; or it is among the arguments already, and means the `same_as` these parts.
    """
    query = arguments["query"]
    exact = exact or exact_results(arguments, parts or same_as)
    if parts:
        arguments = arguments | {"mask": build_mask(parts, query.device, index_dtype)}
    by_backend = {backend: backend_results(backend, arguments, upstream) for backend in able_backends(arguments)}
    for backend, got in by_backend.items():
        if not torch.is_autocast_enabled(query.device.type):
            assert got["out"].dtype == query.dtype, backend
        if "lse" in got:
            assert got["lse"].dtype == torch.promote_types(query.dtype, torch.float32), backend
        assert_within_bounds(got, exact, by_backend["naive"], backend)
    return by_backend

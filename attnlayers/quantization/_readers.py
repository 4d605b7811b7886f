"""Finds the layers whose `weight` another module reads, since it would take int8 values for the real ones.

Running the model would need an input, and would miss branches. So this looks in the bytecode for `name.weight`,
and for the dtype of a module's first parameter.
"""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType

from torch import nn

from ._experts import SCALES
from ._peft import is_adapter, only_calls_its_base
from ._weights import is_linear

_SAME_IN_INT8 = {"device", "dim", "is_cuda", "ndim", "numel", "shape", "size"}
_INT8_CHECKS = {"int8", "is_floating_point"}
# These read weights only for their fused path, which quantize_int8 switches off.
_EXEMPT = (nn.Module, nn.TransformerEncoder, nn.TransformerEncoderLayer)


def weight_readers(model: nn.Module) -> dict[int, str]:
    """By the id of each module whose weight is read, the name of a class that reads it."""
    reads = {kind: set(_reads(kind)) for kind in {type(module) for module in model.modules()}}
    readers: dict[int, str] = {}
    for parent in model.modules():
        paths = reads[type(parent)] | {(path, False) for path in _handed_to_readers(parent)}
        paths |= {(path, False) for path in _asked_for_their_dtype(parent)}
        if is_adapter(parent):
            paths = set() if only_calls_its_base(parent) else {("base_layer", False)}
        for path, checks_for_int8 in paths:
            # T5 casts the input to a weight's dtype unless that is int8. The cast matters only if dtypes are mixed.
            if checks_for_int8 and len({p.dtype for p in parent.parameters() if p.is_floating_point()}) <= 1:
                continue
            below = dict(parent.named_modules(remove_duplicate=False))
            for name in [path] if path in below else [name for name in below if name.endswith(f".{path}")]:
                # A wrapper's `weight` may be that of a layer inside it.
                readers |= {id(module): type(parent).__name__ for module in below[name].modules()}
    return readers


def _asked_for_their_dtype(parent: nn.Module) -> Iterator[str]:
    """The layers whose weight `next(self.a.parameters()).dtype` finds, in any method that may run later."""
    for path in _first_parameter_reads(type(parent)):  # type: ignore[arg-type]
        if (module := dict(parent.named_modules(remove_duplicate=False)).get(path)) is not None:
            first = next((name for name, _ in module.named_parameters(path)), "")
            if first.endswith(".weight"):
                yield first.removesuffix(".weight")


@functools.cache
def _first_parameter_reads(kind: type) -> frozenset[str]:
    methods = {name for base in kind.__mro__ for name in vars(base)} - {"__init__"}
    codes = (code for code in _code_of(kind, methods) if {"parameters", "dtype"} <= set(code.co_names))
    chains = (".".join(chain) for code in codes for chain in _chains(code, through_calls=True) if chain[0] == "self")
    return frozenset(chain.partition(".parameters.dtype")[0][5:] for chain in chains if ".parameters.dtype" in chain)


def _handed_to_readers(parent: nn.Module) -> Iterator[str]:
    """Its linear layers, or lists of them, that it does more with than call, if that code reads some layer's weight."""
    handed = _handed_on(type(parent))  # type: ignore[arg-type]
    for name, child in parent.named_children():
        if name in handed and is_linear(child):
            yield name
        elif name in handed and isinstance(child, (nn.ModuleList, nn.ModuleDict, nn.Sequential)):
            yield from (f"{name}.{inner}" for inner, part in child.named_children() if is_linear(part))


@functools.cache
def _handed_on(kind: type) -> frozenset[str]:
    codes = list(_code_of(kind, {"forward"}))
    scopes = [vars(sys.modules[base.__module__]) for base in kind.__mro__ if base.__module__ in sys.modules]
    named = (scope.get(name) for code in codes for name in code.co_names for scope in scopes)
    # Ours look at a layer's type before they read its weight.
    functions = (each for each in named if inspect.isfunction(each) and "attnlayers." not in str(each.__module__))
    helpers = {getattr(inspect.unwrap(each), "__code__", each.__code__) for each in functions}
    uses = (use for code in (*codes, *helpers) for use in _weight_uses(code))
    if all(path or attribute in _SAME_IN_INT8 for path, attribute in uses):
        return frozenset()
    return frozenset(name for code in codes for name in _attributes_as_values(code))


def _attributes_as_values(code: CodeType) -> Iterator[str]:
    """Those that are neither called at once nor looked into."""
    for this, following in itertools.pairwise(dis.get_instructions(code)):
        is_called = sys.version_info >= (3, 12) and (this.arg or 0) & 1
        if this.opname == "LOAD_ATTR" and not is_called and following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            yield this.argval


def _reads(kind: type) -> Iterator[tuple[str, bool]]:
    """The dotted names before `.weight`, each with whether the code that reads it looks out for int8."""
    for code in _code_of(kind, {"forward"}):
        uses = set(_weight_uses(code))
        for path, attribute in uses:
            if path and attribute not in _SAME_IN_INT8:
                is_type_check = attribute in ("dtype", None) and (path, "dtype") in uses
                yield path, is_type_check and not _INT8_CHECKS.isdisjoint(code.co_names)


def _code_of(kind: type, methods: set[str]) -> Iterator[CodeType]:
    """Their code, and that of the methods and properties that they name, and so on."""
    pending, seen = set(methods), set()
    # A class that `convert` or `optimize` made has no code of its own, only that of its bases.
    bases = [base for base in kind.__mro__ if base not in _EXEMPT and "_made_from" not in vars(base)]
    while pending:
        seen.add(name := pending.pop())
        for member in (vars(base).get(name) for base in bases):
            function = member.fget if isinstance(member, property) else member
            if inspect.isroutine(function) and (outer := getattr(inspect.unwrap(function), "__code__", None)):
                for code in _with_inner_code(outer):
                    pending |= set(code.co_names) - seen
                    yield code


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _weight_uses(code: CodeType) -> Iterator[tuple[str, str | None]]:
    """("a.b", "shape") for `self.a.b.weight.shape`, ("a", None) for `self.a.weight`, and ("", None) for `x.weight`."""
    if {"weight", *SCALES}.isdisjoint(code.co_names):
        return
    for start, *chain in _chains(code):
        if "weight" in chain[1:]:
            at = chain.index("weight", 1)
            yield ".".join(chain[:at]), next(iter(chain[at + 1 :]), None)
        elif stacked := [at for at in range(1, len(chain)) if chain[at] in SCALES and chain[at - 1] == "experts"]:
            yield ".".join(chain[: stacked[0]]), next(iter(chain[stacked[0] + 1 :]), None)
        elif chain[:1] == ["weight"] and start != "self":
            yield "", next(iter(chain[1:]), None)


def _chains(code: CodeType, through_calls: bool = False) -> Iterator[list[str]]:
    """["self", "a", "b"] for `self.a.b`, and ["", "a"] for the attribute `a` of anything else."""
    chain, passed = [""], ("EXTENDED_ARG", *("CALL", "PRECALL") * through_calls)
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
        elif not instruction.opname.startswith(passed):
            yield chain
            loaded = instruction.argval
            chain = ["self" if (loaded[-1] if isinstance(loaded, tuple) and loaded else loaded) == "self" else ""]

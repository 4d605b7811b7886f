"""What a module's Python code mentions. It needs no source file, and runs nothing."""

import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

_SDPA = "scaled_dot_product_attention"
_DISPATCHERS = {"dispatch_attention_fn"}  # diffusers' finds its way to SDPA in a table
_DEPTH = 3  # of the functions that a method calls
_ATTENDS = re.compile(
    r"[Ss]oftmax|multi_head_attention_forward|flex_attention|memory_efficient_attention|flash_attn_\w+"
)
_NAMED_SO = re.compile(r"Attention|Attn|MHA|MHSA")
_QUERIES = re.compile(r"(w|to_|linear_|in_proj_)?(q|qkv|query)(_?(proj|net|linear|key_value))?|c_attn", re.IGNORECASE)


@functools.cache
def words_of(cls: type) -> frozenset[str]:
    """The names that the class's methods use, and in quotes their strings and keywords."""
    bases = [base for base in cls.__mro__ if base.__name__ != "PreTrainedModel"]  # which only checks the names
    methods = [inspect.unwrap(member) for base in bases for member in vars(base).values() if inspect.isfunction(member)]
    return frozenset(word for method in methods for word in _words_in(getattr(method, "__code__", None)))


def _words_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield repr(constant)
    elif isinstance(constant, tuple):
        for part in constant:
            yield from _words_in(part)
    elif isinstance(constant, CodeType):
        yield from constant.co_names
        yield from _words_in(constant.co_consts)


def looks_like_attention(module: nn.Module) -> bool:
    """By its name or its query's projection, beside a softmax or a library's attention function."""
    cls: type = type(module)
    members = (name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False)))
    if not any(_NAMED_SO.search(base.__name__) for base in cls.__mro__) and not any(map(_QUERIES.fullmatch, members)):
        return False
    return any(map(_ATTENDS.fullmatch, words_of(cls))) or bool(methods_calling_sdpa(cls))


@functools.cache
def methods_calling_sdpa(cls: type) -> frozenset[str]:
    """Those that call torch's SDPA themselves, or through plain functions."""
    members = [(name, member) for base in cls.__mro__ for name, member in vars(base).items() if name != "__init__"]
    return frozenset(name for name, member in members if _calls_sdpa(_function(member), _DEPTH))


def holds_caller_of_sdpa(module: nn.Module) -> bool:
    """In an attribute that is no module, such as diffusers' `processor`."""
    held: list[Any] = [value for value in vars(module).values() if callable(value) and not isinstance(value, nn.Module)]
    calls = _calls_sdpa.__wrapped__  # the cache would keep a closure alive, and the model in it
    return any(
        _is_sdpa(each) or calls(_function(each), _DEPTH) or methods_calling_sdpa(each.__class__) for each in held
    )


def _function(member: object) -> FunctionType | None:
    member = member.func if isinstance(member, functools.partial) else member
    member = inspect.unwrap(member) if isinstance(member, (FunctionType, staticmethod, classmethod)) else member  # type: ignore[arg-type]
    return member if isinstance(member, FunctionType) else None


def _is_sdpa(value: object) -> bool:
    return inspect.isbuiltin(value) and value.__name__ == _SDPA


@functools.cache
def _calls_sdpa(function: FunctionType | None, depth: int) -> bool:
    if function is None or (function.__module__ or "").partition(".")[0] in ("torch", "attnlayers"):
        return False
    words, scope = set(_words_in(function.__code__)), function.__globals__
    named = [scope[word] for word in words if word in scope]
    named += [vars(home)[word] for home in named if isinstance(home, ModuleType) for word in words & vars(home).keys()]
    if any(map(_is_sdpa, named)) or (_SDPA in words and _SDPA not in scope) or words & _DISPATCHERS:
        return True
    return depth > 0 and any(_calls_sdpa(_function(value), depth - 1) for value in named)

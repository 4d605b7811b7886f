"""The public interface as plain data, which this script prints, and the ways in which a later one may not differ.

Annotations are left out, so they may widen.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import runpy
from unittest import mock

import torch

MODULES = (
    "attnlayers",
    "attnlayers.distributed",
    *(f"attnlayers.interop.{n}" for n in ("nemo", "sdpa", "flash_attn", "transformers")),
)
SPECIAL_METHODS = "__init__", "__and__", "__rand__", "__or__", "__ror__", "__add__", "__radd__", "__getitem__"
POSITIONAL, VARIADIC = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"), ("VAR_POSITIONAL", "VAR_KEYWORD")


def describe_function(function):
    """Each parameter as [name, kind, the default's repr or None]."""
    parameters = inspect.signature(function).parameters.values()
    return {
        "parameters": [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]
    }


def describe_class(name, cls, public):
    ours = [base for base in cls.__mro__ if base.__module__.split(".")[0] == cls.__module__.split(".")[0]]
    bases = [base for base in cls.__mro__[1:] if base in public or base not in ours]
    found = {
        name: {
            "bases": [base.__name__ for base in bases if base.__module__ != "abc"],
            "abstract": sorted(getattr(cls, "__abstractmethods__", ())),
        }
    }
    members = {member for base in ours for member in vars(base)} - {"extra_repr"}  # every module inherits one
    members |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for member in sorted(member for member in members if member[0] != "_" or member in SPECIAL_METHODS):
        value = getattr(cls, member, None)
        if not inspect.isroutine(value):
            found[f"{name}.{member}"] = {"settable": isinstance(value, property) and value.fset is not None}
        elif not any(parameter[0] == "_" for parameter in inspect.signature(value).parameters):
            # A constructor with private parameters, as AttentionCall's, is not for users.
            found[f"{name}.{member}"] = describe_function(value)
    return found


def describe_names(objects):
    found, classes = {}, [value for value in objects.values() if inspect.isclass(value)]
    for name, value in objects.items():
        found |= describe_class(name, value, classes) if value in classes else {name: describe_function(value)}
    return found


def describe_parser(name, parser):
    found = {name: {}}
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command, inner in action.choices.items():
                found |= describe_parser(f"{name} {command}", inner)
            continue
        for flag in action.option_strings or [action.dest]:
            found[f"{name} {flag}"] = {
                "default": repr(action.default),
                "nargs": action.nargs,
                "type": action.type.__name__ if action.type in (int, float) else None,
                "choices": None if action.choices is None else list(action.choices),
                "required": action.required,
            }
    return found


def command_parser():
    """The command is stopped as it starts to parse, so it does not matter which module builds the parser."""
    stopped = mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit)
    with stopped as parse:
        try:
            runpy.run_module("attnlayers", run_name="__main__")
        except SystemExit:
            return parse.call_args.args[0]


def describe_interface():
    importlib.import_module("attnlayers")  # an exported program may count on no other import
    schemas = [schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("attnlayers::")]
    found = {f"{schema.name}.{schema.overload_name or 'default'}": {"schema": str(schema)} for schema in schemas}
    modules = map(importlib.import_module, MODULES)
    objects = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    return dict(sorted(found.items())) | describe_names(objects) | describe_parser("attnlayers", command_parser())


def parameter_breaks(old, new):
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind in VARIADIC:
            if kind not in [each[1] for each in new] or (kind == "VAR_POSITIONAL" and new[place][1] != kind):
                yield f"*{name} is gone or has moved"
        elif name not in now:
            yield f"{name} is gone"
        elif now[name][1] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is now {now[name][1]}"
        elif kind in POSITIONAL and now[name][0] != place:
            yield f"{name} has moved"
        elif default is not None and now[name][2] != default:
            yield f"{name}'s default was {default}, and is {now[name][2]}"
    for name, kind, default in new:
        if default is None and kind not in VARIADIC and name not in [each[0] for each in old]:
            yield f"{name} is new and required"


# How a trait may change. Any other must stay as it is.
MAY_BECOME = {
    "bases": lambda old, new: set(old) <= set(new),
    "abstract": lambda old, new: set(new) <= set(old),
    "settable": lambda old, new: new or not old,
    "choices": lambda old, new: new is None or (old is not None and set(old) <= set(new)),
    "required": lambda old, new: old or not new,
}


def breaks(old, new):
    """Every difference that could stop a program written against `old`."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name, traits in new.items():
        if name not in old and traits.get("required") and name.rpartition(" ")[0] in old:
            found.append(f"{name} is new and required")
        for trait, was in old.get(name, {}).items():
            if trait not in traits:
                found.append(f"{name} is another kind of thing now")
            elif trait == "parameters":
                found += [f"{name}: {problem}" for problem in parameter_breaks(was, traits[trait])]
            elif was != traits[trait] and not (trait in MAY_BECOME and MAY_BECOME[trait](was, traits[trait])):
                found.append(f"{name}: {trait} was {was}, and is {traits[trait]}")
    return found


if __name__ == "__main__":
    lines = [f"  {json.dumps(name)}: {json.dumps(traits)}" for name, traits in describe_interface().items()]
    print("{", ",\n".join(lines), "}", sep="\n")

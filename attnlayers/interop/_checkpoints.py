"""torch.nn and NeMo checkpoints in our own layers."""

import pickle
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from einops import rearrange
from torch import Tensor, nn

from .._checks import describe
from .._lossless import overflow, same_values, tie_conflicts, unaliased
from .._torch_private import checkpoint_metadata, is_extra_state, load_pre_hooks, loads_like, with_metadata
from ..layers import (
    ConformerEncoder,
    ConformerEncoderLayer,
    MultiHeadAttention,
    RelPositionMultiHeadAttention,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from ._rollback import copied, restored_on_error

Model = TypeVar("Model", bound=nn.Module)

# What others call our children: torch.nn first, then NeMo.
_ATTENTION = {
    "q_proj": ("query_net", "linear_q"),
    "k_proj": ("key_net", "linear_k"),
    "v_proj": ("value_net", "linear_v"),
    "out_proj": ("out_projection", "linear_out"),
    "pos_proj": ("linear_pos",),
}
_BLOCK = {
    "self_attn": ("first_sub_layer",),
    "self_attn_norm": ("norm1", "layer_norm_1"),
    "ffn.up_proj": ("linear1", "second_sub_layer.dense_in"),
    "ffn.down_proj": ("linear2", "second_sub_layer.dense_out"),
    "ffn_norm": ("norm2", "layer_norm_2"),
}
_BLOCK_WITH_CROSS_ATTENTION = {
    **_BLOCK,
    "cross_attn": ("multihead_attn", "second_sub_layer"),
    "cross_attn_norm": ("norm2", "layer_norm_2"),
    "ffn.up_proj": ("linear1", "third_sub_layer.dense_in"),
    "ffn.down_proj": ("linear2", "third_sub_layer.dense_out"),
    "ffn_norm": ("norm3", "layer_norm_3"),
}
# NeMo's names; then those of transformers' Parakeet, where they differ.
_RELATIVE_ATTENTION = {
    **_ATTENTION,
    "out_proj": (*_ATTENTION["out_proj"], "o_proj"),
    "pos_proj": ("linear_pos", "relative_k_proj"),
    "pos_bias_u": ("bias_u",),
    "pos_bias_v": ("bias_v",),
}
_CONFORMER_BLOCK = {
    "first_ffn_norm": ("norm_feed_forward1",),
    "first_ffn.up_proj": ("feed_forward1.linear1",),
    "first_ffn.down_proj": ("feed_forward1.linear2",),
    "self_attn_norm": ("norm_self_att",),
    "conv_norm": ("norm_conv",),
    "conv.in_proj": ("conv.pointwise_conv1",),
    "conv.depthwise": ("conv.depthwise_conv",),
    "conv.norm": ("conv.batch_norm",),
    "conv.out_proj": ("conv.pointwise_conv2",),
    "last_ffn_norm": ("norm_feed_forward2",),
    "last_ffn.up_proj": ("feed_forward2.linear1",),
    "last_ffn.down_proj": ("feed_forward2.linear2",),
    "final_norm": ("norm_out",),
}
_STACK = {"final_norm": ("norm", "final_layer_norm")}
_PROJECTIONS = ("q_proj", "k_proj", "v_proj")  # in the order in which torch.nn packs them


def load_checkpoint(model: Model, state_dict: Mapping[str, Any], *, prefix: str = "") -> Model:
    """Loads a torch.nn, NeMo, Parakeet or attnlayers `state_dict` into our layers in `model`, and returns `model`.

    Other modules in `model` load under their own keys. Only keys that start with `prefix` count. Each must be used,
    each of the model's must be found, values must fit the model's dtypes, and tied weights must get equal values;
    otherwise `ValueError` says which, and the model stays as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {describe(model)}")
    if not isinstance(state_dict, Mapping) or not all(isinstance(key, str) for key in state_dict):
        raise TypeError(f"state_dict must map names to tensors, as from torch.load(path); got {describe(state_dict)}")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a str, got {describe(prefix)}")
    prefix = prefix and prefix.removesuffix(".") + "."
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError(f"this {type(model).__name__} has lazy modules with no shapes yet; call it once first")
    translation = _Translation(model, state_dict, prefix)
    _refuse(model, translation.problems())
    entries = translation.entries | unaliased(translation.entries, model)
    with restored_on_error(model):
        try:
            missing, unused = model.load_state_dict(with_metadata(entries, translation.metadata), strict=False)
        except RuntimeError:
            _refuse(model, {"cannot load": list(translation.resized.values())})
            raise
        _refuse(model, {"nothing found for": missing, "no place for": unused})
    return model


def _refuse(model: nn.Module, problems: Mapping[str, list[str]]) -> None:
    if listed := "".join(f"\n  - {problem} {_some(keys)}" for problem, keys in problems.items() if keys):
        raise ValueError(f"the checkpoint does not fit this {type(model).__name__}, which is unchanged:{listed}")


class _Translation:
    """A checkpoint's entries and its modules' versions, under the model's names."""

    def __init__(self, model: nn.Module, theirs: Mapping[str, Any], prefix: str) -> None:
        self.model, self.theirs, self.prefix = model, theirs, prefix
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.targets = model.state_dict(keep_vars=True)
        self.entries: dict[str, Any] = {}
        self.used: set[str] = set()
        self.missing: list[str] = []
        self.misfits: list[str] = []
        self.resized: dict[str, str] = {}  # misfits, unless their module resizes them as it loads
        # Without a version, a module would take the checkpoint for its oldest kind, and reset what that lacked.
        self.metadata = checkpoint_metadata(self.targets)
        self.outdated: dict[str, str] = {}  # by their path, ours for each module that an older version saved
        self._take_versions()
        for key in self.targets:
            self._take_entry(key)
        self._take_outdated_entries()

    def _take_versions(self) -> None:
        recorded = checkpoint_metadata(self.theirs)
        for path, own in self.metadata.items():
            names = (name for name, _ in _sources(self.model, _joined(path, "*"), self.prefix))
            paths = (parent for parent, _, last in (name.rpartition(".") for name in names) if last == "*")
            if (source := next((each for each in paths if recorded.get(each)), None)) is not None:
                self.metadata[path] = recorded[source]
                if recorded[source].get("version") != own.get("version"):
                    self.outdated[source] = path

    def _take_entry(self, key: str) -> None:
        path, target = key.rpartition(".")[0], self.targets[key]
        sources = _sources(self.model, key, self.prefix)
        name, third = next((source for source in sources if source[0] in self.theirs), (None, None))
        if name is None:
            if path not in self.outdated.values():
                self.missing.append(key)
            return
        self.used.add(name)
        value = self.theirs[name]
        if not self._is_copied_in_place(key):
            self.entries[key] = copied(value)  # the module may keep it, or it may be another module's own
            return
        if ".pointwise_conv" in name and isinstance(value, Tensor) and value.shape == (*target.shape, 1):
            value = value[..., 0]  # ours is a linear layer
        shape = tuple(target.shape) if third is None else (3 * target.shape[0], *target.shape[1:])
        wrong_shape = f"it needs shape {shape}, got {describe(value)}"
        misfit = _misfit(value, target) if isinstance(value, Tensor) else wrong_shape
        if not misfit and value.shape != shape:
            if not isinstance(target, nn.Parameter) and self._has_own_loading(path):
                self.resized[key] = f"{name} for {key} ({wrong_shape})"
            else:
                misfit = wrong_shape
        if misfit:
            self.misfits.append(f"{name} for {key} ({misfit})")
        else:
            self.entries[key] = value if third is None else rearrange(value, "(qkv e) ... -> qkv e ...", qkv=3)[third]

    def _take_outdated_entries(self) -> None:
        """Only the module knows what its older versions called their entries."""
        for name, value in self.theirs.items():
            source, _, last = name.rpartition(".")
            if source in self.outdated and name not in self.used:
                self.entries[_joined(self.outdated[source], last)] = value
                self.used.add(name)

    def _is_copied_in_place(self, key: str) -> bool:
        return isinstance(self.targets.get(key), Tensor) and not is_extra_state(key)

    def _has_own_loading(self, path: str) -> bool:
        module = self.modules.get(path)
        return module is not None and (not loads_like(module, nn.Module) or bool(load_pre_hooks(module)))

    def problems(self) -> dict[str, list[str]]:
        return {
            "nothing found for": self.missing,
            "no place for": [name for name in self.theirs if name.startswith(self.prefix) and name not in self.used],
            "cannot load": self.misfits,
            "it has different values for what the model ties:": self._conflicts(),
        }

    def _conflicts(self) -> list[str]:
        tensors, conflicts = {}, []
        first_keys: dict[tuple[int, str], str] = {}
        for key, value in self.entries.items():
            path, _, last = key.rpartition(".")
            if self._is_copied_in_place(key) and key not in self.resized:
                tensors[key] = self.targets[key]
            elif path in self.modules:  # tied only by being the same entry of the same module
                first = first_keys.setdefault((id(self.modules[path]), last), key)
                if first != key and not _same(self.entries[first], value):
                    conflicts.append(f"{first} and {key}")
        return tie_conflicts(tensors, self.entries.__getitem__) + conflicts


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return same_values(first, second)
    if type(first) is not type(second):
        return False
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, (list, tuple)):
        return len(first) == len(second) and all(map(_same, first, second))
    return first is second or (first == second) is True or pickle.dumps(first) == pickle.dumps(second)


def _sources(module: Any, key: str, prefix: str) -> Iterator[tuple[str, int | None]]:
    """Every name that the module's key may have elsewhere, and which third of that tensor it is, if packed."""
    child, _, rest = key.partition(".")
    if not rest:
        yield from ((prefix + name, None) for name in (key, *_other_names(module).get(key, ())))
        return
    yield from _sources(getattr(module, child, None), rest, f"{prefix}{child}.")
    if isinstance(module, ConformerEncoder) and f".{prefix}".endswith(".layers."):  # the rest of theirs subsamples
        yield from _sources(module.layers, rest, prefix)
    for ours, others in _other_names(module).items():
        if key.startswith(f"{ours}."):
            for other in others:
                yield from _sources(module.get_submodule(ours), key.removeprefix(f"{ours}."), f"{prefix}{other}.")
    if isinstance(module, MultiHeadAttention) and child in _PROJECTIONS:
        yield f"{prefix}{child}_{rest}", None
        yield f"{prefix}in_proj_{rest}", _PROJECTIONS.index(child)


def _other_names(module: Any) -> Mapping[str, tuple[str, ...]]:
    if isinstance(module, MultiHeadAttention):
        return _RELATIVE_ATTENTION if isinstance(module, RelPositionMultiHeadAttention) else _ATTENTION
    if isinstance(module, ConformerEncoderLayer):
        return _CONFORMER_BLOCK
    if isinstance(module, TransformerDecoderLayer) and module.cross_attn is not None:
        return _BLOCK_WITH_CROSS_ATTENTION
    if isinstance(module, (TransformerEncoderLayer, TransformerDecoderLayer)):
        return _BLOCK
    return _STACK if isinstance(module, (TransformerEncoder, TransformerDecoder)) else {}


def _misfit(value: Tensor, target: Tensor) -> str | None:
    if target.is_meta:
        return "the model is on the meta device; call to_empty first"
    if (value.is_floating_point(), value.is_complex()) != (target.is_floating_point(), target.is_complex()):
        return f"it needs {target.dtype}, got {value.dtype}"
    return "it is on the meta device" if value.is_meta else overflow(value, target.dtype)


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:6]) + (f" and {len(keys) - 6} more" if len(keys) > 6 else "")

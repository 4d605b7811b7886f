"""The tensor-parallel plan: which parameters are split, and which models it refuses."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from ..layers import (
    ConformerEncoderLayer,
    MultiHeadAttention,
    RelPositionMultiHeadAttention,
    TransformerDecoderLayer,
    TransformerEncoderLayer,
)
from ..layers._feed_forward import FeedForward
from ..layers._switch import HoldsAttention
from . import _split_calls
from ._refusals import check_layers, overridden

_BY_OUTPUT = ("q_proj", "k_proj", "v_proj", "pos_proj", "gate_proj", "up_proj")
_BY_INPUT = ("out_proj", "down_proj")
_HEAD_NORMS = ("q_norm", "k_norm")
_HEAD_PARAMETERS = ("pos_bias_u", "pos_bias_v")


class TensorParallel(ParallelStyle):
    """The plan for every attnlayers layer inside a module: `parallelize_module(model, mesh, TensorParallel())`.

    Each rank computes its part of the heads and of the feed-forward width. Inputs, masks, biases and outputs stay plain
    tensors, whole and equal on every rank. If a layer cannot be split, `UnsupportedError` names it and nothing changes.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if device_mesh.ndim != 1:
            raise ValueError(f"TensorParallel needs a 1-D mesh, such as mesh['tp'], got {device_mesh.ndim} dims")
        check_layers(module, "tensor-parallel", partial(_refusals, ranks=device_mesh.size(), uses=_uses(module)))
        for part in list(module.modules()):
            if isinstance(part, MultiHeadAttention):
                self._split_attention(part, device_mesh)
            elif isinstance(part, FeedForward):
                self._split_projections(part, device_mesh)
                _split_calls.adapt_feed_forward(part, device_mesh)
            elif isinstance(part, HoldsAttention):
                # Norms become DTensors too, since an optimiser's batched steps take no mix of DTensors and tensors.
                for norm in _norms(part).values():
                    self._distribute(norm, device_mesh, Replicate())
                    _split_calls.adapt_norm(norm, device_mesh)
            if isinstance(part, (TransformerEncoderLayer, TransformerDecoderLayer)):
                _split_calls.adapt_residual_dropout(part.dropout, device_mesh)
        return module

    def _split_attention(self, layer: MultiHeadAttention, mesh: DeviceMesh) -> None:
        self._split_projections(layer, mesh)
        self._distribute(layer, mesh, Shard(0))
        for norm in _children(layer, _HEAD_NORMS).values():
            self._distribute(norm, mesh, Replicate())
            _split_calls.adapt_head_norm(norm, mesh)
        _split_calls.adapt_attention(layer, mesh)

    def _split_projections(self, module: nn.Module, mesh: DeviceMesh) -> None:
        for name, linear in _children(module, _BY_OUTPUT + _BY_INPUT).items():
            style = ColwiseParallel() if name in _BY_OUTPUT else RowwiseParallel()
            parallelize_module(linear, mesh, style, src_data_rank=self.src_data_rank)

    def _distribute(self, module: nn.Module, mesh: DeviceMesh, placement: Placement) -> None:
        for name, parameter in list(module.named_parameters(recurse=False)):
            distributed = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=self.src_data_rank)
            module.register_parameter(name, nn.Parameter(distributed, parameter.requires_grad))


def _children(module: nn.Module, names: Iterable[str]) -> dict[str, nn.Module]:
    return {name: child for name in names if (child := getattr(module, name, None)) is not None}


def _norms(block: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in block.named_children() if isinstance(child, (nn.LayerNorm, nn.RMSNorm))}


def _uses(model: nn.Module) -> Counter[nn.Parameter]:
    """How many places each parameter has. A block that is used twice is split once, so it counts once."""
    paths = (name.rpartition(".") for name, _ in model.named_modules(remove_duplicate=False) if name)
    places = {(model.get_submodule(parent), child) for parent, _, child in paths}
    children = [parent.get_submodule(child) for parent, child in places]
    return Counter(parameter for module in (model, *children) for parameter in module.parameters(recurse=False))


def _ties(module: nn.Module, uses: Counter[nn.Parameter], prefix: str = "") -> list[str]:
    tied = [name for name, parameter in module.named_parameters(prefix) if uses[parameter] > 1]
    return [f"{name} is tied to another parameter, and DTensors would untie them" for name in tied]


def _refusals(module: nn.Module, ranks: int, uses: Counter[nn.Parameter]) -> list[str]:
    if isinstance(module, ConformerEncoderLayer):
        return ["the plan does not know how to split its convolution; use fully_shard"]
    if isinstance(module, HoldsAttention):
        return [reason for name, norm in _norms(module).items() for reason in _ties(norm, uses, name)]
    if not isinstance(module, (MultiHeadAttention, FeedForward)):
        return []
    if any(isinstance(parameter, DTensor) for parameter in module.parameters()):
        return ["its parameters are DTensors already; apply TensorParallel once, and before fully_shard"]
    kinds = dict.fromkeys(_BY_OUTPUT + _BY_INPUT, nn.Linear) | dict.fromkeys(_HEAD_NORMS, nn.RMSNorm)
    reasons = _ties(module, uses) + [
        f"{name} must be a plain nn.{kinds[name].__name__}, got {type(child).__name__}"
        for name, child in _children(module, kinds).items()
        if type(child) is not kinds[name]
    ]
    for name, _ in module.named_parameters():
        if name.partition(".")[0] not in (
            *kinds,
            *_HEAD_PARAMETERS,
            *{"sinks"}.intersection(getattr(module, "_given_options", ())),
        ):
            reasons.append(f"the plan does not know how to split {name}")
    if isinstance(module, MultiHeadAttention):
        return reasons + _attention_refusals(module, ranks)
    if isinstance(module.down_proj, nn.Linear) and module.down_proj.in_features % ranks:
        reasons.append(f"ffn_dim must be a multiple of the {ranks} ranks, got {module.down_proj.in_features}")
    return reasons


def _attention_refusals(layer: MultiHeadAttention, ranks: int) -> list[str]:
    names = overridden(layer, [MultiHeadAttention, RelPositionMultiHeadAttention])
    reasons = [f"it overrides {name}, which would see only this rank's heads" for name in names]
    if layer.num_heads % ranks:
        reasons.append(f"num_heads must be a multiple of the {ranks} ranks, got {layer.num_heads}")
    elif layer.num_kv_heads % ranks and ranks % layer.num_kv_heads:
        reasons.append(f"num_kv_heads must be a multiple or a divisor of the {ranks} ranks, got {layer.num_kv_heads}")
    elif (width := layer.num_kv_heads * layer.head_dim) % ranks:
        reasons.append(f"num_kv_heads × head_dim must be a multiple of the {ranks} ranks, got {width}")
    elif (width := layer.num_kv_heads * layer._given_options.get("value_head_dim", layer.head_dim)) % ranks:
        reasons.append(f"num_kv_heads × value_head_dim must be a multiple of the {ranks} ranks, got {width}")
    return reasons

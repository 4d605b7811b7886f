"""What exists only for the imports, pickles and exported programs of earlier releases."""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import diagnostics, layers, masks, quantization
from .backends._operators import attend
from .backends._row_block_operators import Arguments, attend_in_blocks
from .cache import KVCache
from .kernels.block_lists import GRAIN, list_blocks, listed_size
from .kernels.operands import NO_TERM, Operands
from .kernels.scoring import Scoring
from .quantization._model import _check_before_loading
from .quantization._peft import _refuse_merge

# The modules in which the pickles of 0.1 look for each of these.
_PICKLED_IN: dict[str, list[Any]] = {
    "layers._attention": [layers.MultiHeadAttention],
    "layers._cache": [KVCache],
    "layers._compare": [diagnostics.Comparison, diagnostics.ComparisonRow, diagnostics.compare_backends],
    "layers._decoder": [layers.TransformerDecoder, layers.TransformerDecoderLayer],
    "layers._encoder": [layers.TransformerEncoder, layers.TransformerEncoderLayer],
    "layers._int8": [quantization.Int8Linear],
    "layers._int8_model": [quantization.quantize_int8, _check_before_loading],
    "layers._int8_peft": [_refuse_merge],
    "layers._relative": [layers.RelPositionMultiHeadAttention],
    "layers._rotary": [layers.RotaryEmbedding],
    "masks._block_sparse": [masks.BlockSparse],
    "masks._lengths": [masks.Packed, masks.Padding],
    "masks._positions": [masks.Causal, masks.Chunked, masks.Window],
}

for _path, _members in _PICKLED_IN.items():
    _module = sys.modules.setdefault(f"attnlayers.{_path}", ModuleType(f"attnlayers.{_path}"))
    vars(_module).update({member.__name__: member for member in _members})
    # `weights_only=True` goes by name, and a user who allows a class allows only its present one.
    torch.serialization.add_safe_globals(
        [(member, f"{_module.__name__}.{member.__name__}") for member in _members if isinstance(member, type)]
    )

for _package in (diagnostics, quantization):  # 0.1 had their names in `attnlayers.layers`
    vars(layers).update({name: getattr(_package, name) for name in _package.__all__})
    layers.__all__.extend(_package.__all__)


# The earlier operators. Their arguments go by name to today's.

_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks"
_CUDA = (
    f"{_INPUTS}, Tensor? mask, float scale, float? softcap, float dropout_p, bool portable, SymInt min_diagonal, "
    "SymInt max_diagonal, Tensor? key_start, Tensor? key_end, Tensor? query_start, Tensor? query_end, "
    "Tensor? row_start, Tensor? row_end, Tensor? layout, SymInt block_rows, SymInt block_columns, "
    "Tensor? query_counts, Tensor? query_indices, Tensor? query_order, Tensor? key_counts, Tensor? key_indices, "
    "Tensor? key_order"
)
_CPU = (
    f"{_INPUTS}, Tensor start, Tensor end, Tensor? mask, Tensor? layout, Tensor? seed, SymInt block_rows, "
    "SymInt block_columns, float scale, float? softcap, float dropout_p"
)
_ASCEND = (
    f"{_INPUTS}, Tensor? mask, Tensor row_start, Tensor row_end, Tensor? counts_by_query, Tensor? indices_by_query, "
    "Tensor? counts_by_key, Tensor? indices_by_key, SymInt block_rows, SymInt block_columns, float scale, "
    "float dropout_p"
)
_RELATIVE = (
    "Tensor query, Tensor key, Tensor value, Tensor position_query, Tensor table, Tensor? bias, Tensor? key_start, "
    "Tensor? key_end, Tensor? query_start, Tensor? query_end, Tensor? row_start, Tensor? row_end, Tensor? dense, "
    "Tensor? layout, SymInt block_rows, SymInt block_columns, SymInt min_diagonal, SymInt max_diagonal, "
    "SymInt first_diagonal, float dropout_p, str backend"
)
_WITHOUT_TERMS = (
    f"{_INPUTS}, Tensor? dense, Tensor? key_start, Tensor? key_end, Tensor? query_start, Tensor? query_end, "
    "Tensor? row_start, Tensor? row_end, Tensor? layout, Tensor? query_counts, Tensor? query_indices, "
    "Tensor? query_order, Tensor? key_counts, Tensor? key_indices, Tensor? key_order, SymInt block_rows, "
    "SymInt block_columns, SymInt min_diagonal, SymInt max_diagonal, float dropout_p, float scale, float? softcap"
)
_RENAMED = {
    "mask": "dense",
    "start": "row_start",
    "end": "row_end",
    "counts_by_query": "query_counts",
    "indices_by_query": "query_indices",
    "counts_by_key": "key_counts",
    "indices_by_key": "key_indices",
}

_library = torch.library.Library("attnlayers", "FRAGMENT")


def _names_in(declared: str) -> list[str]:
    return [_RENAMED.get(name, name) for name in declared.replace(",", "").split()[1::2]]


def _with_todays_lists(operands: Operands) -> Operands:
    """Those operators were given lists of 128 × 128 for any block that is no multiple of that."""
    layout, sizes = operands.layout, (operands.block_rows, operands.block_columns)
    if layout is None or all(listed_size(size, layout.device) % GRAIN == 0 for size in sizes):
        return operands
    blocks = list_blocks(layout, *sizes, operands.query.shape[2], operands.key.shape[2])
    names = [f"{side}_{name}" for side in ("query", "key") for name in blocks.by_query._fields]
    lists: dict[str, Any] = dict(zip(names, (*blocks.by_query, *blocks.by_key), strict=True))
    return operands._replace(**lists)


def _define_forward(schema: str, kernels: str = "") -> None:
    names = _names_in(schema[schema.index("(") + 1 : schema.index(")")])
    results = schema.partition("->")[2].count("Tensor")

    def run(*arguments: Any) -> tuple[Tensor, ...]:
        given = dict(zip(names, arguments, strict=True))
        given["scoring"] = Scoring(given["scale"], given.get("softcap"))
        given = {"min_diagonal": -given["query"].shape[2], "max_diagonal": given["key"].shape[2]} | given
        given["term"], given["center"], given["term_scale"] = NO_TERM
        operands = _with_todays_lists(Operands._make(map(given.get, Operands._fields)))
        name = "cutlass_mma" if given.get("portable") else given.get("kernels", kernels)
        out, lse = attend(name, given.get("return_lse", True), *operands.flattened())
        return out, lse, *(out.new_empty(0) for _ in range(results - 2))  # the others served only its own autograd

    _library.impl(_library.define(schema), run, "CompositeImplicitAutograd")


def _relative_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    given = dict(zip(_names_in(_RELATIVE), arguments, strict=True))
    inputs = [given.get(name) for name in ("query", "key", "value", "sinks", "bias", "table", "position_query")]
    first = given["first_diagonal"]
    given |= {
        "inputs": [tensor for tensor in inputs if tensor is not None],
        "has_input": [tensor is not None for tensor in inputs],
        "offsets": [None],
        "centers": [-first],
        "visible_diagonals": [first, first + given["table"].shape[1] - 1],
        "scale": given["query"].shape[3] ** -0.5,
        "return_lse": False,
    }
    out, _ = attend_in_blocks(given["backend"], Arguments._make(map(given.get, Arguments._fields)).blocks())
    return out, out.new_empty(0)


def _refuse_backward(*arguments: Any) -> None:
    raise RuntimeError(
        "only the autograd of an earlier attnlayers could call this operator; trace the backward pass again"
    )


_define_forward(f"_cuda_infer({_CUDA}, bool return_lse) -> (Tensor, Tensor)", "cutlass")
_define_forward(f"_cuda_train({_CUDA}) -> (Tensor, Tensor, Tensor, Tensor)", "cutlass")
_define_forward(f"_cpu_forward(bool return_lse, {_CPU}) -> (Tensor, Tensor)", "cpu")
_define_forward(
    f"_ascend_forward({_ASCEND}) -> (Tensor out, Tensor lse, Tensor peak, Tensor total, Tensor seeds)", "ascend"
)
for _name in ("_attention", "_attention_infer"):
    _define_forward(f"{_name}(str kernels, bool return_lse, {_WITHOUT_TERMS}) -> (Tensor, Tensor)")
_define_forward(
    f"_attention_train(str kernels, bool return_lse, Tensor? unique, {_WITHOUT_TERMS}) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
_library.define(f"_relative_forward({_RELATIVE}) -> (Tensor, Tensor)")
_library.impl("_relative_forward", _relative_forward, "CompositeImplicitAutograd")
# torch.export stores forward passes only, so no stored program holds these.
for _schema in (
    f"_cuda_differentiate({_CUDA}, Tensor out, Tensor lse, Tensor normalisers, Tensor seed, Tensor grad_out, "
    "Tensor? grad_lse, bool wants_bias, bool wants_sinks) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    f"_cpu_backward(Tensor d_out, Tensor? d_lse, bool bias_gradient, {_CPU}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "_ascend_backward(Tensor out_grad, Tensor peak, Tensor share, Tensor shift, Tensor seeds, bool wants_bias_grad, "
    f"{_ASCEND}) -> (Tensor query_grad, Tensor key_grad, Tensor value_grad, Tensor bias_grad)",
    f"_relative_backward(Tensor d_out, Tensor seed, bool wants_bias, {_RELATIVE}) -> Tensor[]",
    "_attention_backward(str kernels, Tensor? out, Tensor saved, Tensor? seed, Tensor grad_out, Tensor? grad_lse, "
    f"bool wants_bias, bool wants_sinks, {_WITHOUT_TERMS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
):
    _library.impl(_library.define(_schema), _refuse_backward, "CompositeImplicitAutograd")

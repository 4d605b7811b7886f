"""NeMo's own attention modules and encoders, run from its installed wheel with none of its dependencies.

    pip install --no-deps nemo-toolkit==3.0.0

`load_nemo()` gives, for the Transformer family, `modules`, `encoders`, `decoders` and `form_attention_mask`; for the
Conformer family, `mha` and `ConformerEncoder`. Only NeMo's framework is replaced (type checks, export, adapters,
logging), and none of its arithmetic.
"""

import functools
import importlib
import importlib.metadata
import importlib.util
import logging
import os
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
from torch import nn

ASR = "nemo.collections.asr"


class _NoAdapters:
    def is_adapter_available(self):
        return False


class _NoAccess:
    def is_access_enabled(self, guid=None):
        return False


@dataclass
class _StreamingSettings:
    cache_drop_size: int = 0
    last_channel_cache_size: int = 0
    drop_extra_pre_encoded: int = 0


def _empty_class(name):
    return type(name, (), {})


class _AnyType:
    """NeMo's neural types, which tracing builds."""

    def __init__(self, *args, **kwargs):
        pass


def _stand_ins():
    adapters = types.SimpleNamespace(
        AdapterModuleMixin=_empty_class("AdapterModuleMixin"), get_registered_adapter=lambda cls: True
    )
    return {
        f"{ASR}.models.configs": {"CacheAwareStreamingConfig": _StreamingSettings},
        f"{ASR}.parts.mixins.streaming": {},
        f"{ASR}.parts.submodules.adapters.attention_adapter_mixin": {"AttentionAdapterModuleMixin": _NoAdapters},
        f"{ASR}.parts.utils.adapter_utils": {},
        "nemo.core.classes.common": {"typecheck": lambda: lambda method: method},
        "nemo.core.classes.exportable": {},
        "nemo.core.classes.mixins": {"AccessMixin": _NoAccess, "adapter_mixins": adapters},
        "nemo.core.classes.module": {"NeuralModule": nn.Module},
        "nemo.core.neural_types": {"NeuralType": _AnyType},
        "omegaconf": {},
    }


class _StandIn(types.ModuleType):
    """Any class that it was not given is an empty one."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _empty_class(name)


def register_bare_packages(root):
    """Each `__init__.py` would import most of the library, so its package is entered without running it."""
    for marker in root.rglob("__init__.py"):
        name = ".".join(marker.parent.relative_to(root.parent).parts)
        sys.modules.setdefault(
            name, importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, marker))
        )


@functools.cache
@mock.patch("torch.jit.script", lambda function: function, create=True)  # NeMo needs it, and torch 2.16 has none
def import_nemo():
    wheel = importlib.metadata.distribution("nemo-toolkit")
    register_bare_packages(Path(wheel.locate_file("nemo")))
    for name, contents in _stand_ins().items():
        sys.modules[name] = _StandIn(name)
        vars(sys.modules[name]).update(contents)
    real = importlib.import_module
    try:
        casts, masks = real("nemo.utils.cast_utils"), real("nemo.collections.common.parts.transformer_utils")
        vars(sys.modules["nemo.utils"]).update(
            logging=logging.getLogger("nemo"), avoid_float16_autocast_context=casts.avoid_float16_autocast_context
        )
        sys.modules["nemo.collections.common.parts"].form_attention_mask = masks.form_attention_mask
        return types.SimpleNamespace(
            form_attention_mask=masks.form_attention_mask,
            modules=real(f"{ASR}.modules.transformer.transformer_modules"),
            encoders=real(f"{ASR}.modules.transformer.transformer_encoders"),
            decoders=real(f"{ASR}.modules.transformer.transformer_decoders"),
            mha=real(f"{ASR}.parts.submodules.multi_head_attention"),
            ConformerEncoder=real(f"{ASR}.modules.conformer_encoder").ConformerEncoder,
        )
    finally:
        del sys.modules["omegaconf"]  # other libraries look for it


def load_nemo():
    """Skips the test if NeMo is absent, unless ATTNLAYERS_REQUIRE_NEMO=1."""
    try:
        return import_nemo()
    except importlib.metadata.PackageNotFoundError:
        if os.environ.get("ATTNLAYERS_REQUIRE_NEMO") == "1":
            raise
        pytest.skip("NeMo's modules are the reference: pip install --no-deps nemo-toolkit==3.0.0")

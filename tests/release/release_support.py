"""What storing and opening share. It does not import attnlayers, so that a pickle has to do that by itself."""

import gzip
import importlib
import importlib.metadata
import io
import json
import pickle
import sys
import types
import zipfile

import torch
from torch import nn


def pack(data):
    """Bytes as a tensor, so that the file around them opens with `weights_only=True`."""
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def unpack(tensor):
    return bytes(tensor.tolist())


def write_entries(entries, path):
    torch.save(entries, file := io.BytesIO())
    path.write_bytes(gzip.compress(file.getvalue(), mtime=0))


def read_entries(path):
    return torch.load(io.BytesIO(gzip.decompress(path.read_bytes())), weights_only=True)


def dumps(value):
    """As users do: a module with `torch.save`, anything else with `pickle`."""
    if not isinstance(value, nn.Module):
        return pickle.dumps(value, protocol=4)
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def loads(data):
    return torch.load(io.BytesIO(data), weights_only=False) if data.startswith(b"PK") else pickle.loads(data)


def results(function, x, *others, backward=True):
    """The outputs, and then the gradient of `x`, on the CPU."""
    x = x.detach().clone().requires_grad_(backward)
    with torch.set_grad_enabled(backward):
        outputs = function(x, *others)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
        if backward:
            # Uneven weights, since the plain sum of a normalised output has no gradient.
            weights = [torch.arange(out.numel(), device=out.device).cos().view(out.shape) for out in outputs]
            loss = sum((out * weight).sum() for out, weight in zip(outputs, weights, strict=True))
            outputs += torch.autograd.grad(loss, x)
    return [out.detach().cpu().clone(memory_format=torch.contiguous_format) for out in outputs]


def operator_calls(archive):
    """The name and the argument names of each call to our operators. Reading them needs no device."""
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        (name,) = [name for name in files.namelist() if name.endswith("models/model.json")]
        nodes = json.loads(files.read(name))["graph_module"]["graph"]["nodes"]
    return [
        (node["target"].split(".")[3], [argument["name"] for argument in node["inputs"]])
        for node in nodes
        if node["target"].startswith("torch.ops.attnlayers.")
    ]


class Linear(nn.Module):
    """The outline of peft's LoRA layer, which `quantize_int8` knows by these names."""

    adapter_layer_names = ("lora_A", "lora_B")

    def __init__(self, width):
        super().__init__()
        self.base_layer, self.lora_variant = nn.Linear(width, width), {}
        self.lora_A, self.lora_B = nn.Linear(width, 2, bias=False), nn.Linear(2, width, bias=False)

    def forward(self, x):
        return self.base_layer(x) + self.lora_B(self.lora_A(x))

    def merge(self):
        pass


NEMO_CONFORMER = "nemo.collections.asr.parts.submodules.multi_head_attention"
NEMO_TRANSFORMER = "nemo.collections.asr.modules.transformer.transformer_modules"


def import_nemo():
    """NeMo's two attention files, without running its packages' `__init__.py`, which need all its dependencies."""
    wheel = importlib.metadata.distribution("nemo-toolkit")
    casts, masks = "nemo.utils.cast_utils", "nemo.collections.common.parts.transformer_utils"
    for name in (NEMO_CONFORMER, NEMO_TRANSFORMER, casts, masks):
        while (name := name.rpartition(".")[0]) and name not in sys.modules:
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [str(wheel.locate_file(name.replace(".", "/")))]
    for name, function in ((casts, "avoid_float16_autocast_context"), (masks, "form_attention_mask")):
        setattr(sys.modules[name.rpartition(".")[0]], function, getattr(importlib.import_module(name), function))
    importlib.import_module(NEMO_CONFORMER)
    importlib.import_module(NEMO_TRANSFORMER)

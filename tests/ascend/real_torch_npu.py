"""Run as a script beside an empty CANN. Prints, as JSON, what the real torch_npu makes of our calls on meta tensors."""

import json
import sys
from unittest import mock

import torch
import torch_npu
from torch.utils._python_dispatch import TorchDispatchMode

import attnlayers
from attnlayers.backends import _block_sparse, _kernels
from attnlayers.kernels.ascend import launch, toolchain
from benchmarks import sparse_problem

ASCEND_910B2 = 221  # its number in torch_npu


class Recorder(TorchDispatchMode):
    """Notes every operator. A meta tensor has no value, so reading one on the host raises."""

    def __init__(self):
        super().__init__()
        self.operators, self.dtypes = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        outputs = result if isinstance(result, (tuple, list)) else [result]
        if on_device := [tensor for tensor in outputs if torch.is_tensor(tensor) and tensor.is_meta]:
            self.operators.add(operator.name())
            self.dtypes.update(str(tensor.dtype) for tensor in on_device)
        return result


def meta(*shape, dtype=torch.bfloat16, gradients=True):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=gradients and dtype.is_floating_point)


def shapes_from(backend, dtype=torch.bfloat16, head_dim=128, gradients=True, key_heads=2, **options):
    sizes = [(2, 4, 300, head_dim), *[(2, key_heads, 2100, head_dim)] * 2]
    inputs = [meta(*size, dtype=dtype, gradients=gradients) for size in sizes]
    outputs = attnlayers.attention(*inputs, backend=backend, **options)
    outputs = list(outputs) if options.get("return_lse") else [outputs]
    if gradients:
        sum(output.sum() for output in outputs).backward()
        outputs += [tensor.grad for tensor in inputs]
    return [[*tensor.shape, str(tensor.dtype)] for tensor in outputs]


def sparse(rows, columns):
    return attnlayers.BlockSparse(meta(1, 4, -(-300 // rows), -(-2100 // columns), dtype=torch.bool), (rows, columns))


def adapter_report():
    sizes = (128, 256, 512, 1024)
    with Recorder() as recorder:
        masks = [sparse(rows, columns) for rows in sizes for columns in sizes]
        training = [shapes_from("block_sparse", key_heads=4, mask=mask) for mask in masks]
        inference = shapes_from("block_sparse", torch.float16, 64, gradients=False, return_lse=True)
    return {"training": training, "inference": inference, "operators": sorted(recorder.operators)}


def device_report():
    """The operators that the backends and a layer would run on the NPU."""
    lengths = meta(2, dtype=torch.int64)
    with Recorder() as recorder, mock.patch.object(launch, "_kernel", return_value=mock.MagicMock()):
        intervals = attnlayers.Padding(lengths, lengths) & attnlayers.Chunked(7, 1) & attnlayers.Window(9, 9, lengths)
        for backend in ("naive", "sdpa", "block_sparse"):
            shapes_from(backend, mask=sparse(128, 256))
            mask = intervals & sparse(100, 100) & meta(300, 2100, dtype=torch.bool)
            shapes_from(backend, mask=mask, bias=meta(1, 4, 300, 2100), dropout_p=0.1)
            if backend != "sdpa":
                shapes_from(backend, bias=meta(1, 1, 300, 1), sinks=meta(4), return_lse=True)
            encoder = attnlayers.TransformerEncoder(1, 64, 2, 64, backend=backend, device="meta")
            encoder(meta(2, 9, 64, dtype=torch.float32), mask=attnlayers.Padding(lengths)).sum().backward()
        torch.special.airy_ai(meta(1, dtype=torch.float32))  # known to fall back, so the test can be seen to notice
    keys = ("PrivateUse1", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
    native = {name for name in recorder.operators for key in keys if has_kernel(name, key)}
    return {"dtypes": sorted(recorder.dtypes), "native": sorted(native), "others": sorted(recorder.operators - native)}


def has_kernel(name, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def baseline_report():
    class OnNpu(torch.Tensor):
        device = torch.device("npu")
        __torch_function__ = torch._C._disabled_torch_function_impl

    inputs = meta(1, sparse_problem.HEADS, 300, sparse_problem.HEAD_DIM).as_subclass(OnNpu)
    with (
        Recorder() as recorder,
        mock.patch("torch_npu._C._npu_get_soc_version", return_value=ASCEND_910B2),
        mock.patch("torch_npu.npu._lazy_init"),
    ):
        out = sparse_problem.dense(inputs, inputs, inputs)
    return {"fits": out.shape == inputs.shape, "operators": sorted(recorder.operators)}


def main():
    names = ("npu_block_sparse_attention", "npu_block_sparse_attention_backward")
    report = {
        "version": torch_npu.__version__,
        "schemas": [str(getattr(torch.ops.npu, name).default._schema) for name in names],
        "device_problems": toolchain.device_problems(0),
        "vendor_problems": toolchain.vendor_problems(),
        "cann": toolchain._cann_version(),
    }
    with (
        mock.patch.dict(_block_sparse._BY_DEVICE, meta=_block_sparse._BY_DEVICE["npu"]),
        # No operator, so that the recorder sees what the passes do.
        mock.patch.multiple(_kernels, is_watched=lambda: False, layouts_of=lambda tensors: object()),
        mock.patch.multiple(toolchain, device_problems=lambda index: (), triton_problems=tuple),
    ):
        report |= {"adapter": adapter_report(), "device": device_report(), "baseline": baseline_report()}
    with open(sys.argv[1], "w") as file:
        json.dump(report, file)


if __name__ == "__main__":
    main()

"""What is missing from an Ascend installation, and what to install. Each probe returns its problems."""

import ctypes
import functools
import importlib
import importlib.metadata
import os
import shutil
from pathlib import Path

import torch

_TORCH_RELEASE = ".".join(torch.__version__.split(".")[:2])
_INSTALL_CANN = "install the CANN that is released with your torch-npu, 8.5 at least, and source its set_env.sh"
INSTALL_TORCH_NPU = (
    f'install CANN, source its set_env.sh, and beside a CPU build of torch pip install "torch-npu=={_TORCH_RELEASE}.*"'
)
_INSTALL_TRITON = 'pip uninstall triton triton-ascend, then pip install "attnlayers[npu]"'
_CHIPS = ("Ascend910B", "Ascend910_93")  # Atlas A2 and A3
_VENDOR_SYMBOLS = ("aclnnBlockSparseAttention", "aclnnBlockSparseAttentionGrad")


@functools.cache
def device_problems(index: int | None) -> tuple[str, ...]:
    """Why nothing can run on this NPU."""
    try:
        torch_npu = importlib.import_module("torch_npu")
    except Exception as error:  # for an incomplete CANN, torch_npu raises nothing narrower
        return (f"torch_npu: it cannot be imported ({_first_line(error)}); {INSTALL_TORCH_NPU}",)
    if not torch_npu.__version__.startswith(f"{_TORCH_RELEASE}."):
        return (f"torch_npu: {torch_npu.__version__} is not for torch {torch.__version__}; {INSTALL_TORCH_NPU}",)
    if not os.environ.get("ASCEND_HOME_PATH"):
        return (f"CANN: ASCEND_HOME_PATH is not set; {_INSTALL_CANN}",)
    if not torch_npu.npu.is_available():
        return ("device: torch_npu sees no NPU; check the driver with npu-smi info",)
    chip = torch_npu.npu.get_device_name(index)
    if not chip.startswith(_CHIPS) or chip == "Ascend910B":  # with no digit after it, that is the first 910
        return (f"device: the kernels need an Atlas A2 or A3 chip, such as the Ascend910B2, got {chip}",)
    return ()


@functools.cache
def triton_problems() -> tuple[str, ...]:
    """Why our own kernels cannot be compiled."""
    if problems := _launcher_problems():  # before the import, which may build the launcher
        return tuple(problems)
    try:
        triton = importlib.import_module("triton")
        if "ascend" not in importlib.import_module("triton.backends").backends:
            problems.append(f"Triton-Ascend: triton {triton.__version__} has no Ascend backend; {_INSTALL_TRITON}")
    except (ImportError, RuntimeError) as error:  # both Tritons install into one folder, and break each other
        problems.append(f"Triton-Ascend: it cannot be imported ({_first_line(error)}); {_INSTALL_TRITON}")
    if missing := [tool for tool in ("bishengir-compile", "bisheng") if shutil.which(tool) is None]:
        problems.append(f"CANN: PATH lacks {' and '.join(missing)}; {_INSTALL_CANN}")
    if not (os.environ.get("CC") or shutil.which("clang++") or shutil.which("g++")):
        problems.append("Triton-Ascend: it builds its launcher with a C++ compiler; install g++")
    return tuple(problems)


def _launcher_problems() -> list[str]:
    """Triton-Ascend compiles its launcher against CANN's and torch's headers, and 3.2.0 predates both of these."""
    if [each.version for each in importlib.metadata.distributions(name="triton-ascend")] != ["3.2.0"]:
        return []
    problems, cann = [], _cann_version()
    if cann.startswith("9."):
        problems.append(
            f"Triton-Ascend: 3.2.0 does not build with CANN {cann}; install 3.2.1 or later, or use CANN 8.5"
        )
    if torch.__version__ >= "2.14":
        problems.append(
            f"Triton-Ascend: 3.2.0 builds as C++17, and torch {_TORCH_RELEASE}'s headers need C++20; use torch 2.13"
        )
    return problems


def _cann_version() -> str:
    return importlib.import_module("torch_npu.npu.utils").get_cann_version()


@functools.cache
def vendor_problems() -> tuple[str, ...]:
    """Why torch_npu's operator cannot be called."""
    if not hasattr(torch.ops.npu, "npu_block_sparse_attention_backward"):
        return ("this torch_npu lacks it; install torch and torch-npu 2.10 or later",)
    folder = Path(os.environ.get("ASCEND_HOME_PATH", ""), "lib64")
    paths = [folder / "libopapi.so", folder / "libopapi_transformer.so"]
    try:
        libraries = [ctypes.CDLL(str(path), os.RTLD_LAZY) for path in paths if path.exists()]
    except OSError as error:
        return (f"CANN's operator library does not load ({_first_line(error)}); source CANN's set_env.sh",)
    if missing := [name for name in _VENDOR_SYMBOLS if not any(hasattr(library, name) for library in libraries)]:
        return (f"this CANN lacks {' and '.join(missing)}; install CANN 9, with the operator package for the chip",)
    return ()


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]

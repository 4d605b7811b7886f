import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings
from replaying import CpuPool

from attnlayers.backends._plans import CACHE
from attnlayers.execution import _buckets, _graphs
from attnlayers.kernels.cuda.jit.toolchain import ToolchainError, find_toolchain

# No deadline: an example may compile a kernel. Fixtures here hold no state that examples could share.
settings.register_profile(
    "attnlayers",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow, HealthCheck.differing_executors],
)
settings.load_profile("attnlayers")

# cuBLAS reads this once, and older torch refuses deterministic mode without it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

# With a GPU, NVRTC keeps a cache of its own, from which a kernel comes without the report on spills.
os.environ["CUDA_CACHE_DISABLE"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fresh_plans():
    """A test may stand in for a device or a toolchain, which plans remember."""
    CACHE.clear()


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def inductor():
    """For tests that compile with inductor, which would otherwise start a pool of processes in every worker."""
    if not (shutil.which("g++") or shutil.which("clang++")):
        pytest.skip("inductor needs a C++ compiler")
    from torch._inductor import config

    with config.patch(compile_threads=1):
        yield


@pytest.fixture(autouse=True)
def gpu_memory_is_given_back():
    yield
    torch.cuda.empty_cache()  # parallel workers share the card


@pytest.fixture
def cuda_toolchain():
    try:
        return find_toolchain()
    except ToolchainError as error:
        if os.environ.get("ATTNLAYERS_REQUIRE_NVRTC"):
            raise
        pytest.skip(str(error))


@pytest.fixture
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def replaying(device, monkeypatch):
    """A device on which `optimize` replays graphs."""
    if device == "cpu":
        monkeypatch.setattr(_graphs, "Pool", CpuPool)
        monkeypatch.setattr(_buckets, "most_host_limited", lambda *_: 2000)
    return device

"""What the host hands the CUDA driver. A stand-in for it lets this run on CPU tensors, with no GPU."""

import contextlib
import ctypes
import gc
import re
import struct
import sys
import weakref
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from cache_checks import as_on_a_device
from contract import build_mask, random_inputs, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_checks import language_model
from strategies import Features, calls

from attnlayers import (
    ALiBi,
    Chunked,
    DistanceBias,
    Global,
    KVCache,
    MultiHeadAttention,
    Padding,
    RelativeKeys,
    RelPositionMultiHeadAttention,
    Window,
    attention,
)
from attnlayers.backends import _cutlass
from attnlayers.kernels.cuda import jit, precompile
from attnlayers.kernels.cuda.attention import backward, forward, geometry, passes
from attnlayers.kernels.cuda.cache import launch as cache_launch
from attnlayers.kernels.cuda.jit import launch
from attnlayers.kernels.cuda.jit.structs import Pointer, TensorMap, layout_of

bindings = pytest.importorskip("cuda.bindings.driver")
STREAM = 0x7F00_0000_1000


class Driver:
    """Reads each launch's struct from the memory that the real one would read."""

    def __init__(self):
        self.programs, self.launched, self.launches = [], [], []
        self.context = lambda device: SimpleNamespace(is_current=lambda: True)

    def load(self, program, device):
        self.programs.append(program)
        return len(self.programs)

    def check(self, status):
        assert status == 0

    def entry_point(self, name):
        return getattr(self, name)

    def cuTensorMapEncodeTiled(self, descriptor, kind, rank, address, sizes, strides, *others):
        assert descriptor.value % 64 == 0 and all(stride % 16 == 0 for stride in struct.unpack("3Q", strides))
        return self.cuTensorMapReplaceAddress(descriptor, address)

    def cuTensorMapReplaceAddress(self, descriptor, address):
        assert address.value % 16 == 0
        ctypes.c_uint64.from_address(descriptor.value).value = address.value
        return 0

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        program = self.programs[function.value - 1]
        layout = layout_of(program.params)
        packed = ctypes.string_at(ctypes.c_uint64.from_address(arguments.value).value, layout.size)
        places = [field for field in layout.fields if field.kind in (Pointer, TensorMap)]
        config = bindings.CUlaunchConfig(_ptr=config.value)
        assert config.gridDimX > 0 and (config.blockDimX, config.blockDimY) == (program.threads, 1)
        assert (config.sharedMemBytes, int(config.hStream)) == (program.shared_bytes, STREAM)
        assert config.numAttrs == program.uses_pdl
        self.launched.append(program)
        self.launches.append((program.entry, {f.path: struct.unpack_from("Q", packed, f.offset)[0] for f in places}))
        return 0


@pytest.fixture
def driver(monkeypatch):
    driver, card = Driver(), SimpleNamespace(multi_processor_count=132, L2_cache_size=50 << 20)
    monkeypatch.setitem(sys.modules, f"{jit.__name__}.driver", driver)
    monkeypatch.setattr(jit, "driver", driver, raising=False)
    monkeypatch.setattr(launch, "current_raw_stream", lambda device: STREAM)
    monkeypatch.setattr(launch, "_device", launch._Device)
    monkeypatch.setattr(_cutlass.Cutlass, "unavailable", lambda self, device: [])
    for module in (_cutlass, passes, cache_launch):
        monkeypatch.setattr(module, "architecture_of", lambda device: 90)
    for module in (forward, backward):
        monkeypatch.setattr(module, "current_gpu", lambda: -1)
        monkeypatch.setattr(
            module, "empty", lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype)
        )
    for module in (forward, backward, geometry):
        monkeypatch.setattr(module, "properties_of", lambda device: card)
    return driver


def train(arguments):
    out = attention(**arguments)
    out = out[0] if isinstance(out, tuple) else out
    leaves = [tensor for tensor in arguments.values() if torch.is_tensor(tensor) and tensor.requires_grad]
    return out, leaves, torch.autograd.grad(out, leaves, torch.ones_like(out))


@pytest.mark.parametrize("profiled", [False, True])
def test_a_repeated_step_packs_nothing_and_reads_its_own_tensors(driver, monkeypatch, profiled):
    def step():
        tensors = with_gradients(random_inputs("cpu", torch.bfloat16, q_len=128, k_len=128, head_dim=64))
        lengths = torch.tensor([5, 128])
        driver.launches.clear()
        out, _, gradients = train(tensors | {"mask": Padding(lengths), "backend": "cutlass"})
        launches = dict(driver.launches)
        assert list(launches) == [
            f"attnlayers_{name}"
            for name in ("hopper_forward", "prepare_backward", "hopper_backward", "finish_backward")
        ]
        first, main = launches["attnlayers_hopper_forward"], launches["attnlayers_hopper_backward"]
        assert all(first[name] == main[name] == tensor.data_ptr() for name, tensor in tensors.items())
        assert first["call.visibility.intervals.columns.end"] == lengths.data_ptr()
        assert main["call.visibility.intervals.rows.end"] == lengths.data_ptr()
        assert first["call.outputs.out.data"] == launches["attnlayers_prepare_backward"]["out.data"] == out.data_ptr()
        assert main["call.grad_value.data"] == gradients[2].data_ptr()
        return tensors, lengths, out, gradients

    kept = step()  # so that the next step's addresses differ
    monkeypatch.setattr(passes, "Forward", None)
    monkeypatch.setattr(passes, "Backward", None)
    with torch.autograd.profiler.profile() if profiled else contextlib.nullcontext() as profile:
        assert step()[2].data_ptr() != kept[2].data_ptr()
    assert not profiled or not any("attnlayers::_" in event.name for event in profile.function_events)


@pytest.mark.parametrize("backend", ["cutlass", "cutlass_mma"])
@settings(max_examples=40)
@given(data=st.data())
def test_any_call_is_packed_and_gets_gradients_of_its_shapes(driver, backend, data):
    planes = st.sampled_from([None, "qk", "k", "q"])
    dtypes = st.sampled_from([torch.float16, torch.float32])
    features = st.builds(
        Features, dtypes, st.just(32), st.just(48), planes, st.none(), planes, st.booleans(), st.booleans()
    )
    arguments, parts = data.draw(calls(data.draw(features), 70)).build("cpu")
    arguments = with_gradients(arguments) | {"mask": build_mask(parts, "cpu"), "backend": backend}
    for _ in range(2):
        out, leaves, gradients = train(arguments)
        assert out.shape == (*arguments["query"].shape[:3], arguments["value"].shape[3])
        assert [(tensor.shape, tensor.dtype) for tensor in gradients] == [(leaf.shape, leaf.dtype) for leaf in leaves]


PRECOMPILED = {
    "alibi": lambda rows, table: ALiBi(table[:, 0, 0]),
    "distance": lambda rows, table: DistanceBias(table[..., 0]),
    "gated-distance": lambda rows, table: DistanceBias(table[..., 0], gate=rows[..., 0]),
    "relative-keys": RelativeKeys,
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("options", "mask"),
    [
        *(({"term": term}, None) for term in PRECOMPILED),
        ({"union": True, "term": "alibi"}, Window(5, 5) | Global(1)),
        ({"dense_mask": "full"}, torch.ones(400, 400, dtype=torch.bool)),
    ],
    ids=[*PRECOMPILED, "union", "listed tiles"],
)
def test_precompile_covers_all_that_a_call_launches(cuda_toolchain, driver, monkeypatch, options, mask, dtype):
    monkeypatch.setattr(precompile, "fill_cache", lambda programs, jobs: programs)
    prepared = precompile.precompile([dtype], [32], architecture=90, backward=True, **options)
    heads = with_gradients(random_inputs("cpu", dtype, q_len=400, k_len=400, head_dim=32))
    for learns in (False, True):
        tensors = [torch.ones(shape, dtype=dtype, requires_grad=learns) for shape in ((2, 2, 400, 32), (2, 9, 32))]
        bias = PRECOMPILED[options["term"]](*tensors) if "term" in options else None
        attention(**heads, mask=mask, bias=bias, backend="cutlass").sum().backward()
    assert driver.programs and set(driver.programs) <= set(prepared)
    assert any("list_tiles" in entry for entry, _ in driver.launches) == torch.is_tensor(mask)


@pytest.mark.parametrize("dtype", [None, torch.int8], ids=str)
@torch.no_grad()
def test_precompile_covers_all_that_a_cache_launches(cuda_toolchain, driver, monkeypatch, dtype):
    monkeypatch.setattr(precompile, "fill_cache", lambda programs, jobs: programs)
    prepared = precompile.precompile([torch.float16], [16], architecture=90, pages=True, int8_cache=bool(dtype))
    model = language_model(backend="cutlass").half()
    for options in ({}, {"rolling": True}, {"num_pages": 8}):
        cache = KVCache(2000, dtype=dtype, **options)
        with as_on_a_device():
            for count in (100, 1, 12, 30):
                model(torch.randn(2, count, 32).half(), mask=Window(1500, 0), cache=cache)
    assert driver.programs and set(driver.programs) <= set(prepared)


def operators_of(step):
    """Those of its second call that are no views."""
    with torch.no_grad(), as_on_a_device():
        step()
        with torch.autograd.profiler.profile() as profile:
            step()
    views = re.compile("view|slice|select|transpose|flatten|squeeze|empty|expand|narrow|::to$")
    return [
        event.name for event in profile.function_events if event.cpu_parent is None and not views.search(event.name)
    ]


def test_a_conformers_streaming_step_adds_three_launches_to_a_plain_layers(driver):
    def launches(kind):
        layer, x = kind(64, 2, backend="cutlass").half(), torch.randn(2, 14, 64).half()
        return len(operators_of(partial(layer, x, mask=Chunked(14, 4), cache=KVCache(70, rolling=True))))

    assert launches(RelPositionMultiHeadAttention) == launches(MultiHeadAttention) + 3


@pytest.mark.parametrize("dtype", [None, torch.int8], ids=str)
@pytest.mark.parametrize("options", [{}, {"rolling": True}, {"num_pages": 8}], ids=str)
def test_a_further_layer_turns_and_stores_in_one_launch_and_reads_the_cache_where_it_lies(driver, options, dtype):
    def operators(layers):
        model = language_model(num_layers=layers, backend="cutlass").half()
        cache = KVCache(2000, dtype=dtype, **options)
        return Counter(operators_of(partial(model, torch.randn(2, 1, 32).half(), mask=window, cache=cache))), cache

    window = Window(1500, 0)
    (one, _), (two, cache) = operators(1), operators(2)
    assert {name.partition("::")[2] for name in two - one} <= {
        *("linear", "layer_norm", "add", "relu", "dropout", "attention")
    }
    (append, written), (decode, read), (merge, _) = driver.launches[-3:]
    assert (append, merge) == ("attnlayers_append", "attnlayers_merge_splits")
    assert decode == ("attnlayers_decode" if dtype else "attnlayers_hopper_forward")
    keys, *_ = next(reversed(next(iter(cache._tracks.values())).storage.pools.values()))
    assert written["key.to.data"] == read["pools.key.data" if dtype else "key"] == keys.data_ptr()
    assert written["key.scale.data"] == read.get("pools.key_scale.data", 0)
    assert written["query.to.data"] == read["query.data" if dtype else "query"]


def test_latent_values_are_told_from_others_of_their_layout(driver):
    query, (keys, others) = torch.randn(2, 16, 1, 576).half(), torch.randn(2, 2, 1, 40, 576).half()
    for values, is_latent in ((keys, True), (others, False), (keys, True)):
        attention(query, keys, values[..., :512], backend="cutlass")
        assert ("latent" in driver.launched[-2].label) == is_latent


def test_backward_holds_dk_and_dv_for_each_key_head_and_at_their_own_widths(driver):
    sizes = {"batch": 8, "heads": 32, "key_heads": 8, "q_len": 16, "k_len": 2048, "head_dim": 192, "value_dim": 128}
    _, _, gradients = train(with_gradients(random_inputs("cpu", torch.float16, **sizes)) | {"backend": "cutlass"})
    main = dict(driver.launches)["attnlayers_hopper_backward"]
    assert [main[f"call.grad_{name}.data"] for name in ("owned", "value")] == [t.data_ptr() for t in gradients[1:]]
    assert "head dims 192/128, grouped heads" in driver.launched[-2].label


def test_a_repeat_is_checked_like_a_first_call(driver):
    tensors = random_inputs("cpu", torch.float16) | {"backend": "cutlass"}
    for _ in range(2):
        attention(**tensors, scale=1.0, dropout_p=0, return_lse=False)
    wrong = [
        {"scale": True},
        {"scale": [1.0]},
        {"dropout_p": False},
        {"return_lse": 0},
        {"key": tensors["key"].float()},
    ]
    for change in [*wrong, {"value": tensors["value"].to_sparse()}, {"query": None, "mask": Padding([1, 1])}]:
        with pytest.raises(TypeError):
            attention(**tensors | {"scale": 1.0, "dropout_p": 0, "return_lse": False} | change)


def test_no_tensor_is_kept_alive(driver):
    arguments = with_gradients(random_inputs("cpu", torch.float16, head_dim=20) | {"bias": torch.zeros(9, 11)})
    arguments |= {"mask": Padding(torch.tensor([5, 9])), "backend": "cutlass"}
    out, leaves, gradients = train(arguments)
    references = [weakref.ref(tensor) for tensor in (out, *leaves, *gradients, arguments["mask"].key_lengths)]
    del arguments, out, leaves, gradients
    gc.collect()
    assert not any(reference() is not None for reference in references)

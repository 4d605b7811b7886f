"""Any sequence of operations on a KVCache, against recomputing each sample from scratch."""

import contextlib
import copy
import os
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from cache_checks import as_on_a_device
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from layer_checks import language_model
from reference import error

from attnlayers import Chunked, KVCache, MultiHeadAttention, Padding, Window

PAGES, PAGE = 6, 16
CACHES = {
    "plain": {"capacity": 9},
    "rolling": {"capacity": 3, "rolling": True},
    "paged": {"capacity": 52, "num_pages": PAGES, "page_size": PAGE},
}
EFFORT = int(os.environ.get("ATTNLAYERS_CACHE_MACHINE_EFFORT", "1"))
MODES = [torch.no_grad, torch.inference_mode, torch.enable_grad]
modes = st.sampled_from(MODES)
integer_dtypes = st.sampled_from([None, torch.int64, torch.int32, torch.int8, torch.uint8])


@dataclass(frozen=True)
class Sample:
    tokens: tuple = ()  # each with the memory that it attended to
    memory: torch.Tensor | None = None  # None takes its row of the next call's


class RoundsToInt8(MultiHeadAttention):
    def attend(self, query, key, value, **options):
        scales = [heads.abs().amax(3, keepdim=True) / 127 for heads in (key, value)]
        return super().attend(
            query, *((t / s).round() * s for t, s in zip((key, value), scales, strict=True)), **options
        )


class Machine(RuleBasedStateMachine):
    def __init__(self, device, kind, dtype, compiles):
        super().__init__()
        torch.manual_seed(0)
        rolling, self.paged, self.capacity = kind == "rolling", kind == "paged", CACHES[kind]["capacity"]
        self.device, self.rolling, self.compiles = device, rolling, compiles
        self.model = language_model(device, 1 if compiles else 2, cross_attention=True)
        self.exact = copy.deepcopy(self.model).to("cpu", torch.float64)
        self.exact.backend = "naive"
        self.tolerance = 2e-5 if dtype is None else 2e-3  # a value may round to the other side
        for block in self.exact.layers if dtype else ():
            block.self_attn.__class__ = RoundsToInt8
        self.mask = (Window(3, 0) if compiles else Chunked(2, 1)) if rolling else None
        self.cache, self.is_used = KVCache(**CACHES[kind], dtype=dtype), False
        self.samples, self.memory = [Sample()] * 2, self.random(2, 3)
        self.is_exact = True  # whether the host's count is

    def random(self, batch, length):
        return torch.randn(batch, length, 32, device=self.device)

    def vector(self, data, values):
        """As a list, or as a tensor of any integer dtype, on the host or the device."""
        if (dtype := data.draw(integer_dtypes)) is None:
            return values
        vector = torch.tensor(values, dtype=dtype, device=self.device if data.draw(st.booleans()) else "cpu")
        self.is_exact &= vector.is_cpu
        return vector

    def per_sample(self, data, most):
        return data.draw(st.lists(st.integers(0, most), min_size=len(self.samples), max_size=len(self.samples)))

    def choose(self, data, least, most):
        return data.draw(st.lists(st.integers(0, len(self.samples) - 1), min_size=least, max_size=most))

    @torch.no_grad()
    def recomputed(self, tokens):
        """Without a cache. A block's cross-attention gives each token the memory of its own call."""
        x = torch.stack([token for token, _ in tokens])[None]
        for block in self.exact.layers:
            by_memory = {id(memory): memory for _, memory in tokens}
            by_memory = {name: block(x, memory[None], mask=self.mask) for name, memory in by_memory.items()}
            x = torch.stack([by_memory[id(memory)][0, n] for n, (_, memory) in enumerate(tokens)])[None]
        return self.exact.final_norm(x)[0]

    def tables(self):
        """The pages that each sample holds."""
        rows = next(iter(self.cache._tracks.values())).storage.table.tolist() if self.is_used else []
        return [[page for page in row if page != PAGES] for row in rows]

    def shared_pages(self):
        holders = Counter(page for row in self.tables() for page in row) if self.paged else {}
        pools = [pool for track in self.cache._tracks.values() for pool in track.storage.tensors()[:-1]]
        return [(pool[page], pool[page].clone()) for page, count in holders.items() if count > 1 for pool in pools]

    def check_call(self, model, x, spans, mask, mode, chosen=None):
        cache, whole = self.cache if chosen is None else self.cache.select(chosen), range(len(self.samples))
        memories = self.memory if chosen is None else self.random(len(chosen), 3)
        called, shared = list(zip(chosen or whole, spans, strict=True)), self.shared_pages()
        before, after = ([len(self.samples[n].tokens) + grown * len(span) for n, span in called] for grown in (0, 1))
        positions = cache.positions(x, mask)
        if mode is torch.enable_grad and self.memory.is_inference():
            mode = torch.no_grad  # torch cannot train a projection on such a tensor
        new_pages = sum(-old // PAGE - -new // PAGE for old, new in zip(before, after, strict=True))
        overflows = not self.rolling and max(after) > self.capacity
        if overflows or (self.paged and new_pages > self.cache.free_pages):
            with mode(), pytest.raises(ValueError, match="overflow" if overflows else f"needs {new_pages} more pages"):
                model(x, memories, mask=mask, cache=cache)
            return
        try:
            with mode():
                out = model(x, memories, mask=mask, cache=cache)
        except ValueError as refusal:
            assert not self.is_exact and not self.paged and "overflow" in str(refusal)
            return
        self.is_used = True
        assert all(torch.equal(now, then) for now, then in shared)
        for n, (index, span) in enumerate(called):
            sample = self.samples[index]
            memory = memories[n].to("cpu", torch.float64) if chosen or sample.memory is None else sample.memory
            tokens = (*sample.tokens, *((x[n, t].to("cpu", torch.float64), memory) for t in span))
            self.samples[index] = Sample(tokens, sample.memory if chosen else memory)
            assert positions[n, span].tolist() == list(range(len(sample.tokens), len(tokens)))
            if span:
                assert error(out[n, span].detach().cpu(), self.recomputed(tokens)[-len(span) :]) < self.tolerance

    @precondition(lambda self: self.is_used)
    @rule(data=st.data(), width=st.sampled_from([1, 2, 15, 33]), mode=modes, pretend=st.booleans(), pads=st.booleans())
    def call_a_selection(self, data, width, mode, pretend, pads):
        chosen = data.draw(st.lists(st.integers(0, len(self.samples) - 1), min_size=1, unique=True))
        counts = [data.draw(st.integers(0, width)) if pads else width for _ in chosen]
        mask = self.mask
        if pads:
            mask = Padding(counts, side="left") if mask is None else mask & Padding(counts, side="left")
        spans = [list(range(width - count, width)) for count in counts]
        with as_on_a_device(pretend):
            self.check_call(self.model, self.random(len(chosen), width), spans, mask, mode, chosen)

    @rule(width=st.sampled_from([0, 1, 2, 3, 16, 46]), mode=modes, pretend=st.booleans())
    def call(self, width, mode, pretend):
        x = self.random(len(self.samples), width)
        with as_on_a_device(pretend):
            self.check_call(self.model, x, [list(range(width))] * len(x), self.mask, mode)

    @rule(
        data=st.data(),
        width=st.integers(1, 4),
        sides=st.lists(st.sampled_from(["left", "right"]), min_size=1, max_size=2),
        mode=modes,
    )
    def call_with_padding(self, data, width, sides, mode):
        x, mask = self.random(len(self.samples), width), self.mask
        spans = [list(range(width))] * len(x)
        for side in sides:
            counts = self.per_sample(data, width)
            padding = Padding(self.vector(data, counts), side=side)
            mask = padding if mask is None else mask & padding
            real = [range(count) if side == "right" else range(width - count, width) for count in counts]
            spans = [[t for t in span if t in part] for span, part in zip(spans, real, strict=True)]
        self.is_exact &= len(set(sides)) == 1 or self.device == "cpu"
        for n, span in enumerate(spans):
            x[n, [t for t in range(width) if t not in span]] = torch.nan
        self.check_call(self.model, x, spans, mask, mode)

    @precondition(lambda self: self.compiles)
    @rule(mode=st.sampled_from(MODES[:2]))
    def compiled_call(self, mode):
        model = torch.compile(self.model, backend="eager", fullgraph=True, dynamic=False)
        self.check_call(model, self.random(len(self.samples), 1), [[0]] * len(self.samples), self.mask, mode)

    @rule(mode=modes)
    def fail_in_the_last_block(self, mode):
        def fail(*_):
            raise MemoryError

        x = self.random(len(self.samples), 1) * torch.nan
        with self.model.layers[-1].ffn.register_forward_hook(fail), mode(), pytest.raises((MemoryError, ValueError)):
            self.model(x, x + 1, mask=self.mask, cache=self.cache)

    def has_room(self, mode, change):
        """Samples that part within a page each need one of their own."""
        try:
            with mode():
                change()
        except ValueError as refusal:
            assert self.paged and "out of pages" in str(refusal)
            return False
        return True

    @precondition(lambda self: self.is_used)
    @rule(data=st.data(), mode=modes, resizes=st.booleans())
    def reorder(self, data, mode, resizes):
        batch = len(self.samples)
        indices = self.choose(data, 1, 3) if resizes and not self.compiles else self.choose(data, batch, batch)
        if not self.has_room(mode, partial(self.cache.reorder, self.vector(data, indices))):
            return
        self.samples = [self.samples[index] for index in indices]
        if len(indices) != batch:
            self.take(self.memory[indices])

    @precondition(lambda self: self.is_used)
    @rule(data=st.data(), mode=modes)
    def reset_some(self, data, mode):
        emptied = self.choose(data, 0, 2)
        with mode():
            self.cache.reset(self.vector(data, emptied))
        for n in emptied:
            self.samples[n] = Sample()

    @precondition(lambda self: self.is_used)
    @rule(data=st.data())
    def give_one_sample_a_new_prompt_and_write_its_memory(self, data):
        self.call(0, torch.no_grad, False)
        (n,) = self.choose(data, 1, 1)
        self.cache.reset([n])
        self.samples[n] = Sample()
        with torch.inference_mode() if self.memory.is_inference() else contextlib.nullcontext():
            self.memory[n] = torch.randn_like(self.memory[n])
        self.call(0, torch.no_grad, False)

    @rule(mode=modes)
    def reset(self, mode):
        with mode():
            self.cache.reset()
        self.samples, self.is_exact = [Sample()] * len(self.samples), True

    @precondition(lambda self: self.is_used and not self.rolling)
    @rule(data=st.data(), mode=modes, alike=st.booleans())
    def truncate(self, data, mode, alike):
        limits = self.per_sample(data, self.capacity)
        limits = limits[:1] * len(limits) if alike else limits
        if not self.has_room(mode, partial(self.cache.truncate, limits[0] if alike else self.vector(data, limits))):
            return
        self.samples = [replace(s, tokens=s.tokens[:limit]) for s, limit in zip(self.samples, limits, strict=True)]
        self.is_exact = True

    @rule(length=st.integers(2, 3), mode=modes)
    def new_memory(self, length, mode):
        with mode():
            self.take(self.random(len(self.samples), 3 if self.compiles else length))

    def take(self, memory):
        self.memory, self.samples = memory, [replace(sample, memory=None) for sample in self.samples]

    @rule(mode=modes, others=st.sampled_from(["none", "model", "memory before", "memory after"]))
    def fork(self, mode, others):
        original = self.cache
        if others == "model" and not self.compiles:
            self.model, self.cache = copy.deepcopy((self.model, original))
        elif others == "memory before":
            self.memory, self.cache = copy.deepcopy((self.memory, original))
        elif others == "memory after":
            self.cache, self.memory = copy.deepcopy((original, self.memory))
        else:
            with mode():
                self.cache = copy.deepcopy(original)
        if self.is_used:  # which must not reach the copy
            self.has_room(mode, partial(original.reorder, [0] * len(self.samples)))
            original.reset()

    @invariant()
    def lengths_count_the_real_tokens(self):
        lengths = self.cache.lengths
        assert lengths.tolist() == [len(sample.tokens) for sample in self.samples] if self.is_used else lengths is None

    @precondition(lambda self: self.paged and self.is_used)
    @invariant()
    def no_page_is_leaked_and_only_full_ones_are_shared(self):
        tables, storage = self.tables(), next(iter(self.cache._tracks.values())).storage
        holders = Counter(page for row in tables for page in row)
        assert [len(row) for row in tables] == [-(-len(sample.tokens) // PAGE) for sample in self.samples]
        assert self.cache.free_pages == PAGES - len(holders) and torch.equal(storage.on_device.cpu(), storage.table)
        assert all(holders[row[-1]] == 1 for row, s in zip(tables, self.samples, strict=True) if len(s.tokens) % PAGE)

    def teardown(self):
        if self.is_used:  # whatever the last operations did shows in one more token
            self.call(1, torch.no_grad, False)


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize(("dtype", "compiles"), [(None, False), (torch.int8, False), (None, True)], ids=str)
def test_any_operations_equal_recomputing(device, kind, dtype, compiles):
    torch.compiler.reset()
    limits = settings(
        max_examples=(3 if compiles else 10 if dtype else 25) * EFFORT,
        stateful_step_count=30,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # shrinking a failure takes minutes
    )
    with torch._dynamo.config.patch(recompile_limit=256):
        run_state_machine_as_test(lambda: Machine(device, kind, dtype, compiles), settings=limits)

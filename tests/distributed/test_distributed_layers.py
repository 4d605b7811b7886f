"""Under context parallelism, tensor parallelism, DDP and FSDP2, the layers give what one process gives."""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import assert_close, gathered, on_every_rank, summed
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from attnlayers import (
    ALiBi,
    BlockSparse,
    Causal,
    Chunked,
    DistanceBias,
    Global,
    KVCache,
    MultiHeadAttention,
    Packed,
    Padding,
    RelativeKeys,
    RelPositionMultiHeadAttention,
    RotaryEmbedding,
    TransformerDecoder,
    TransformerEncoder,
    TransformerEncoderLayer,
    UnsupportedError,
    Window,
    attention,
    convert,
    quantize_int8,
    set_backend,
)
from attnlayers.distributed import (
    TensorParallel,
    ring_attention,
    set_context_parallel,
    shard_sequence,
    unshard_sequence,
)

BATCH, LENGTH, WIDTH, HEADS = 4, 16, 24, 4
LLAMA = {"activation": "silu", "gated": True, "norm": "rms", "norm_first": True, "bias": False, "qk_norm": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def llama(num_layers=2, **options):
    options = LLAMA | {"num_kv_heads": 2, "head_dim": 16, "rotary": RotaryEmbedding(16)} | options
    return TransformerDecoder(num_layers, WIDTH, HEADS, 32, cross_attention=False, **options)


def conformer():
    block = TransformerEncoderLayer(WIDTH, HEADS, 32)
    block.self_attn = RelPositionMultiHeadAttention(WIDTH, HEADS, num_kv_heads=2)
    return block


def tokens(length=LENGTH, batch=BATCH):
    return torch.randn(batch, length, WIDTH)


def per_head_mask():
    layout = BlockSparse(torch.rand(1, HEADS, LENGTH // 2, LENGTH // 2) < 0.8, (2, 2))
    return layout & (torch.rand(1, HEADS, LENGTH, LENGTH) < 0.8) & Causal()


class Positioned(nn.Module):
    """A layer under every position term. Their tensors are arguments, so that their gradients are compared."""

    def __init__(self):
        super().__init__()
        self.layer = MultiHeadAttention(WIDTH, HEADS, num_kv_heads=2)

    def forward(self, x, *, mask, slopes_bias, table_bias, gate_bias, query_bias, keys_bias):
        terms = ALiBi(HEADS) + ALiBi(slopes_bias) + DistanceBias(table_bias, gate=gate_bias)
        return self.layer(x, mask=mask, attn_bias=terms + RelativeKeys(query_bias, keys_bias) + gate_bias[:, :, None])


def positioned(mask, batch):
    shapes = {"slopes": (batch, HEADS), "table": (HEADS, 7), "gate": (batch, HEADS, LENGTH), "keys": (1, 9, 6)}
    tensors = {f"{name}_bias": torch.randn(s) for name, s in (shapes | {"query": (batch, HEADS, LENGTH, 6)}).items()}
    return Positioned(), [tokens(batch=batch)], {"mask": mask} | tensors


# Each gives a model, its sequences and its other arguments. Masks hold for any batch, unless the name says otherwise.
CASES = {
    "llama": lambda: (llama(), [tokens()], {}),
    "encoder": lambda: (
        TransformerEncoder(2, WIDTH, HEADS, 32),
        [tokens()],
        {"mask": Window(5, 2), "attn_bias": torch.randn(1, HEADS, LENGTH, LENGTH)},
    ),
    "decoder": lambda: (
        TransformerDecoder(1, WIDTH, HEADS, 32, num_kv_heads=1, head_dim=8, qk_norm=True, rotary=RotaryEmbedding(4)),
        [tokens(), tokens(24)],
        {"memory_mask": Window(9, 0), "memory_bias": torch.randn(LENGTH, 24)},
    ),
    "rotary_cross": lambda: (
        MultiHeadAttention(WIDTH, HEADS, rotary=RotaryEmbedding(6, interleaved=True)),
        [tokens(8), tokens(24), tokens(24)],
        {"mask": Causal()},
    ),
    "per_head_mask": lambda: (MultiHeadAttention(WIDTH, HEADS), [tokens()], {"mask": per_head_mask()}),
    "padded_batch": lambda: (llama(1), [tokens()], {"mask": Padding([16, 3, 9, 0], side="left")}),
    "packed_batch": lambda: (llama(1), [tokens(batch=1)], {"mask": Packed([0, 3, 11, 15])}),
    "terms_batch": lambda: positioned(Window(2, 1) & per_head_mask() | Global(2, 1), BATCH),
    "restart_batch": lambda: positioned(Packed([0, 3, 11, 15], [0, 6, 9, 16], restart=True) & Chunked(3), 1),
    "restart_rotary_batch": lambda: (
        MultiHeadAttention(WIDTH, HEADS, rotary=RotaryEmbedding(6)),
        [tokens(8, 1), tokens(24, 1)],
        {"mask": Packed([0, 3, 8], [0, 15, 22], restart=True) & Causal()},
    ),
    "options": lambda: (
        llama(
            num_kv_heads=1,
            scale=0.4,
            softcap=2.0,
            sinks=True,
            value_head_dim=8,
            rotary=RotaryEmbedding(16, scaling=YARN),
        ),
        [tokens()],
        {"mask": [Window(3, 0), None]},
    ),
    "conformer": lambda: (conformer(), [tokens()], {"mask": Window(6, 3)}),
}


class Case:
    """A model with its call, and the float64 results of that in one process."""

    def __init__(self, name, device="cpu"):
        model, sequences, self.options = CASES[name]()
        for parameter in model.parameters():  # so that no norm or bias is 1 or 0
            parameter.data += 0.1 * torch.randn_like(parameter)
        self.model, self.sequences = model.to(device).double(), [x.to(device).double() for x in sequences]
        self.d_out = torch.randn_like(self.sequences[0])
        self.exact = self.results(copy.deepcopy(self.model))
        self.bound = 1e-11
        if device == "cuda":
            self.model, self.sequences, self.bound = self.model.float(), [x.float() for x in self.sequences], 5e-5
            set_backend(self.model, "cutlass")

    def results(self, model, cut=lambda x: x):
        """The output and every gradient, from the part of each sequence that `cut` takes."""
        sequences = {f"x{n}": cut(x).clone().requires_grad_() for n, x in enumerate(self.sequences)}
        biases = {name: t.double().requires_grad_() for name, t in self.options.items() if name.endswith("bias")}
        model.zero_grad()
        out = model(*sequences.values(), **self.options | biases)
        (out * cut(self.d_out)).sum().backward()
        leaves = sequences | biases | {name.removeprefix("module."): p for name, p in model.named_parameters()}
        return {"out": out.detach()} | {name: whole(leaf.grad) for name, leaf in leaves.items()}

    def check(self, model, cut=lambda x: x, summed_over=None, averaged_over=1):
        """`summed_over` ranks hold terms of the other gradients; those of parameters may have been averaged already."""
        got, exact = self.results(model, cut), dict(self.exact)
        for name in got:
            if name in ("out", "x0", "x1", "x2"):
                exact[name] = cut(exact[name])
            elif averaged_over > 1 and name not in self.options:
                got[name] = got[name] * averaged_over
            elif summed_over is not None:
                got[name] = summed(got[name], summed_over)
        assert_close(got, exact, self.bound)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_samples(mesh):
    return lambda x: x.chunk(mesh.size())[mesh.get_local_rank()]


def shard_blocks(model, mesh, **options):
    for module in [*getattr(model, "layers", []), model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def split(model, mesh):
    return parallelize_module(model, mesh, TensorParallel())


@pytest.mark.parametrize("name", [name for name in CASES if name != "conformer"])
@on_every_rank()
def test_context_parallel(mesh, name):
    case = Case(name)
    set_context_parallel(case.model, mesh)
    case.check(case.model, lambda x: shard_sequence(x, mesh), mesh)


@on_every_rank(sizes=[2])
def test_positions_are_shared_out_like_the_tokens(mesh):
    model, x, positions = llama().double(), tokens().double(), torch.randint(99, (BATCH, LENGTH))
    exact = {"out": model(x, positions=positions)}
    assert_close({"out": split(copy.deepcopy(model), mesh)(x, positions=positions)}, exact)
    set_context_parallel(model, mesh)
    share = model(shard_sequence(x, mesh), positions=shard_sequence(positions, mesh))
    assert_close({"out": unshard_sequence(share, mesh)}, exact)


@pytest.mark.parametrize("name", CASES)
@on_every_rank()
def test_tensor_parallel(mesh, name):
    case = Case(name)
    keys = list(case.model.state_dict())
    case.check(split(case.model, mesh))
    assert list(case.model.state_dict()) == keys
    for name, parameter in case.model.named_parameters():
        is_whole = "norm" in name or name.endswith(("out_proj.bias", "down_proj.bias"))
        assert parameter.to_local().numel() == parameter.numel() // (1 if is_whole else mesh.size()), name
        assert parameter.grad.placements == parameter.placements, name


@pytest.mark.parametrize("name", ["llama", "encoder", "decoder", "conformer"])
@on_every_rank()
def test_ddp_and_fsdp(mesh, name):
    case = Case(name)
    for model in (DistributedDataParallel(copy.deepcopy(case.model)), shard_blocks(case.model, mesh)):
        for _ in range(2):  # DDP notices an unused parameter in the second step
            case.check(model, own_samples(mesh), mesh, mesh.size())


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp_first"])
@on_every_rank(gpu=True)
def test_data_parallel_wrappers_average_a_context_parallel_model(mesh, wrapper):
    case = Case("llama", mesh.device_type)
    if wrapper == "fsdp_first":
        fully_shard(case.model.layers[0].self_attn, mesh=mesh)
        shard_blocks(case.model, mesh)
    set_context_parallel(case.model, mesh)
    if wrapper == "fsdp":
        shard_blocks(case.model, mesh)
    model = DistributedDataParallel(case.model) if wrapper == "ddp" else case.model
    case.check(model, lambda x: shard_sequence(x, mesh), averaged_over=mesh.size())


@pytest.mark.parametrize("other", ["fsdp", "context"])
@on_every_rank(sizes=[4])
def test_tensor_parallel_in_a_2d_mesh(_, other):
    mesh, case = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "tp")), Case("llama")
    model, outer = split(case.model, mesh["tp"]), mesh["outer"]
    if other == "fsdp":
        case.check(shard_blocks(model, outer), own_samples(outer), outer, 2)
    else:
        set_context_parallel(model, outer)
        case.check(model, lambda x: shard_sequence(x, outer), outer)


@on_every_rank(sizes=[2])
def test_fsdp_from_the_meta_device_in_mixed_precision(mesh):
    model, x = llama(), tokens()
    # In narrower dtypes FSDP asks gloo for the mean, and that of torch 2.8 gives the sum.
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float64)
    sharded = shard_blocks(llama(device="meta"), mesh, mp_policy=policy)
    sharded.to_empty(device="cpu").load_state_dict(
        {
            name: distribute_tensor(model.get_parameter(name).data, mesh, p.placements)
            for name, p in sharded.named_parameters()
        }
    )
    out, expected = sharded(x), model.bfloat16()(x.bfloat16())
    out.sum().backward(), expected.sum().backward()
    assert torch.equal(out, expected)
    for ours, theirs in zip(sharded.parameters(), model.parameters(), strict=True):
        assert torch.equal(whole(ours.grad).bfloat16(), theirs.grad)  # torch 2.16 leaves a norm's unrounded


@on_every_rank(sizes=[2])
def test_context_parallel_is_copied_checkpointed_compiled_and_undone(mesh):
    case = Case("llama")
    set_context_parallel(case.model, mesh)
    twin = copy.deepcopy(case.model)
    set_context_parallel(case.model, None)
    case.check(case.model)
    for block in twin.layers:
        block.forward = lambda *a, run=block.forward, **k: checkpoint(run, *a, use_reentrant=False, **k)
    case.check(twin, lambda x: shard_sequence(x, mesh), mesh)

    case = Case("rotary_cross")
    set_context_parallel(case.model, mesh)
    case.model.compile(backend="eager")
    case.check(case.model, lambda x: shard_sequence(x, mesh), mesh)


@on_every_rank(sizes=[2])
def test_context_parallel_dropout_follows_the_mode(mesh):
    layer, x = MultiHeadAttention(WIDTH, HEADS, dropout=0.5).double().eval(), tokens().double()
    expected = layer(x)
    set_context_parallel(layer, mesh)
    assert_close({"out": unshard_sequence(layer(shard_sequence(x, mesh)), mesh)}, {"out": expected})
    assert not torch.allclose(layer.train()(shard_sequence(x, mesh)), shard_sequence(expected, mesh), atol=0.01)


@on_every_rank(sizes=[2], gpu=True)
def test_tensor_parallel_trains_as_one_process(mesh):
    case = Case("llama", mesh.device_type)
    case.model.layers[0].ffn_norm.requires_grad_(False)
    models = copy.deepcopy(case.model), split(case.model, mesh)
    for model in models:
        optimiser = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, foreach=True)
        for _ in range(2):
            (model(*case.sequences) * case.d_out).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimiser.step(), optimiser.zero_grad()
    assert_close({name: whole(t) for name, t in models[1].state_dict().items()}, models[0].state_dict(), case.bound)


@pytest.mark.parametrize("name", ["llama", "decoder"])
@on_every_rank()
def test_tensor_parallel_decodes_with_a_cache(mesh, name):
    case = Case(name)
    (x, *memory), mask = case.sequences, Padding([16, 12, 9, 16], side="left")
    expected = case.model(x, *memory, mask=mask)[:, 7:]
    model, cache = split(case.model, mesh), KVCache(LENGTH)
    with torch.no_grad():
        steps = [model(x[:, :14], *memory, mask=Padding([14, 10, 7, 14], side="left"), cache=cache)]
        steps += [model(token, *memory, cache=cache) for token in x[:, 14:].split(1, 1)]
    assert_close({"out": torch.cat(steps, 1)[:, 7:]}, {"out": expected})


@pytest.mark.parametrize("dtype", [None, torch.int8], ids=str)
@pytest.mark.parametrize("options", [{"num_pages": 4, "page_size": 16}, {"rolling": True}], ids=["paged", "rolling"])
@on_every_rank(sizes=[2])
def test_tensor_parallel_decodes_from_every_kind_of_cache(mesh, options, dtype):
    case = Case("llama")

    @torch.no_grad()
    def decode(model):
        (x,), cache, mask = case.sequences, KVCache(LENGTH, dtype=dtype, **options), Window(9, 0)
        model(x[:, :12], mask=mask, cache=cache)
        selected = model(x[[3, 1], 12:15], mask=mask, cache=cache.select([3, 1]))
        cache.reorder([1, 1, 0, 3])
        return {"selected": selected, "reordered": model(x[:, 15:], mask=mask, cache=cache)}

    expected = decode(case.model)
    assert_close(decode(split(case.model, mesh)), expected, 1e-3 if dtype else 1e-5)


@on_every_rank(sizes=[2])
def test_tensor_parallel_returns_the_weights_of_all_heads(mesh):
    layer, x = MultiHeadAttention(WIDTH, HEADS).double(), tokens().double()
    exact = dict(enumerate(layer(x, need_weights=True)))
    assert_close(dict(enumerate(split(layer, mesh)(query=x, need_weights=True))), exact)
    with pytest.raises(ValueError, match="attn_bias must have 1 head or all 4"):
        layer(x, attn_bias=torch.zeros(1, 2, LENGTH, LENGTH))


@on_every_rank(sizes=[2])
def test_tensor_parallel_joins_other_plans_and_takes_the_first_ranks_weights(mesh):
    models = []
    for seed in (0, dist.get_rank()):
        torch.manual_seed(seed)
        models.append(nn.Sequential(Case("llama").model, nn.Linear(WIDTH, 8).double()))
    torch.manual_seed(0)
    x = tokens().double()
    parallelize_module(models[1], mesh, {"0": TensorParallel(), "1": ColwiseParallel()})
    assert_close({"out": torch.cat(gathered(models[1](x), mesh), 2)}, {"out": models[0](x)})


@on_every_rank(sizes=[2])
def test_a_tensor_parallel_block_takes_two_all_reduces_in_each_pass(mesh):
    model = split(llama(1, qk_norm=False), mesh)
    outputs = []
    for one_pass in (lambda: outputs.append(model(tokens().requires_grad_()).sum()), lambda: outputs[0].backward()):
        with torch.autograd.profiler.profile() as profile:
            one_pass()
        collectives = [event.name for event in profile.function_events if event.name.startswith("gloo:")]
        assert collectives == ["gloo:all_reduce"] * 2, collectives


@on_every_rank(sizes=[2])
def test_tensor_parallel_compiles_whole(mesh):
    case = Case("packed_batch")
    split(case.model, mesh).compile(backend="eager", fullgraph=True)
    case.check(case.model)


@pytest.mark.parametrize("seeds", ["alike", "apart"])
@on_every_rank(sizes=[2])
def test_tensor_parallel_dropout_keeps_copies_equal_and_parts_independent(mesh, seeds):
    block, x, seen = (
        split(TransformerEncoderLayer(WIDTH, HEADS, 64, dropout=0.25, activation="silu"), mesh),
        tokens(),
        {},
    )
    block.ffn.dropout.register_forward_hook(lambda _, inputs, out: seen.update(hidden=out == 0))
    block.dropout.register_forward_hook(lambda _, inputs, out: seen.update(residual=out / inputs[0]))
    block.self_attn.out_proj.register_forward_pre_hook(lambda _, x: seen.update(heads=x[0] == 0), prepend=True)
    torch.manual_seed(0 if seeds == "alike" else dist.get_rank())
    out = block(x, mask=Window(0, 0))  # with one key, a dropped weight leaves a head of zeros
    assert torch.equal(*gathered(out, mesh))
    for name in ("hidden", "heads"):
        assert not torch.equal(*gathered(seen[name], mesh)), name
        assert seen[name].float().mean().item() == pytest.approx(0.25, abs=0.12), name
    assert seen["residual"].mean().item() == pytest.approx(1, abs=0.06)
    assert seen["residual"].max().item() == pytest.approx(4 / 3)
    assert torch.equal(block.eval()(x), block(x))


@on_every_rank(sizes=[2])
def test_the_manuals_script_equals_one_process(mesh):
    page, script = Path(__file__).parents[2] / "docs/distributed.md", {"__name__": "manual"}
    exec("".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)), script)
    model, x, mask = script["model_and_batch"]("cpu")
    exact = dict.fromkeys(["context_parallel", "tensor_parallel"], model(x, mask=mask))
    torch.manual_seed(0)
    exact["long_attention"] = attention(*torch.randn(3, 1, 4, 64, 16), mask=Causal(), softcap=30.0)
    assert_close({name: script[name](mesh) for name in exact}, exact, 1e-5)


@on_every_rank(sizes=[2])
def test_a_memory_may_stay_whole(mesh):
    case = Case("decoder")
    (x, memory), hidden = case.sequences, Padding([24, 5, 17, 1])
    exact = case.model(x, memory, memory_mask=hidden)
    set_context_parallel(case.model.layers[0].self_attn, mesh)
    out = case.model(shard_sequence(x, mesh), memory, memory_mask=hidden)
    assert_close({"out": unshard_sequence(out, mesh)}, {"out": exact})


class Scaled(MultiHeadAttention):
    def attend(self, query, key, value, **options):
        return super().attend(2 * query, key, value, **options)


def beside_a_good_layer(module):
    return nn.ModuleDict({"good": MultiHeadAttention(WIDTH, HEADS), "bad": module})


def converted():
    return convert(nn.MultiheadAttention(WIDTH, HEADS))


@on_every_rank(sizes=[2])
def test_context_parallel_refuses_by_name_and_changes_nothing(mesh):
    x = tokens()
    for module, reason in [
        (conformer(), r"bad.self_attn \(RelPositionMultiHeadAttention\): relative-position"),
        (Scaled(WIDTH, HEADS), r"bad \(Scaled\): it overrides attend"),
        (converted(), "bad .*not converted ones"),
    ]:
        model = beside_a_good_layer(module)
        before = model.good(x)
        with pytest.raises(UnsupportedError, match=reason):
            set_context_parallel(model, mesh)
        assert torch.equal(model.good(x, mask=Window(None, None)), before)
    with pytest.raises(ValueError, match="holds no attnlayers layer"):
        set_context_parallel(nn.Linear(2, 2), mesh)
    set_context_parallel(model.good, mesh)
    for inputs, name, value in [
        ([x], "need_weights", True),
        ([x], "cache", KVCache(64)),
        ([x], "cache", KVCache(64, num_pages=9, dtype=torch.int8)),
        ([x, x + 1], "cache", KVCache(64)),
    ]:
        with pytest.raises(UnsupportedError, match=name):
            model.good(*inputs, **{name: value})
    with pytest.raises(UnsupportedError, match="page_table"):
        ring_attention(*torch.randn(3, 1, 2, 16, 8), mesh, page_table=torch.tensor([[0]]), key_lengths=[9])


@on_every_rank(sizes=[4])
def test_tensor_parallel_refuses_by_name_and_changes_nothing(mesh):
    tied = TransformerEncoder(2, WIDTH, HEADS, 32)
    first, second = tied.layers
    first.self_attn.k_proj.weight, first.ffn_norm.bias = first.self_attn.q_proj.weight, second.ffn_norm.bias
    first.ffn.up_proj = second.ffn.up_proj
    for module, reason in [
        (MultiHeadAttention(WIDTH, 6), "num_heads must be a multiple of the 4 ranks, got 6"),
        (MultiHeadAttention(WIDTH, 12, num_kv_heads=6), "num_kv_heads must be a multiple or a divisor"),
        (MultiHeadAttention(WIDTH, HEADS, num_kv_heads=1), "num_kv_heads × head_dim must be a multiple"),
        (TransformerEncoderLayer(WIDTH, HEADS, 30), r"bad.ffn \(FeedForward\): ffn_dim must be a multiple"),
        (TransformerEncoderLayer(WIDTH, HEADS, 32, activation=nn.PReLU()), "how to split activation.weight"),
        (quantize_int8(MultiHeadAttention(WIDTH, HEADS)), "q_proj must be a plain nn.Linear, got Int8Linear"),
        (Scaled(WIDTH, HEADS), r"bad \(Scaled\): it overrides attend"),
        (converted(), "bad .*not converted ones"),
        *((tied, f"{name} is tied") for name in ("q_proj.weight", "ffn_norm.bias", "up_proj.weight")),
        (split(MultiHeadAttention(WIDTH, HEADS), mesh), "DTensors already"),
    ]:
        model = beside_a_good_layer(module)
        with pytest.raises(UnsupportedError, match=reason):
            split(model, mesh)
        assert not any(isinstance(parameter, DTensor) for parameter in model.good.parameters())
    with pytest.raises(ValueError, match=r"1-D mesh|1D DeviceMesh"):  # torch 2.8 refuses it first
        split(model.good, init_device_mesh("cpu", (2, 2)))

"""The experts of transformers' mixtures in int8, beside transformers' own modules."""

import copy
import pickle

import pytest
import torch
from contract import needs_cuda
from torch import nn

transformers = pytest.importorskip("transformers")

import int8_sweep  # noqa: E402

from attnlayers import quantize_int8  # noqa: E402
from attnlayers.interop.transformers import Int8Config  # noqa: E402
from attnlayers.quantization._experts import Int8Experts, is_experts  # noqa: E402

FAMILIES = ["mixtral", "qwen3_moe", "gpt_oss"]  # the last has biases, transposed weights and a gate of its own
TOKENS = torch.randint(2, 99, (2, 9), generator=torch.Generator().manual_seed(0))
LM = transformers.AutoModelForCausalLM


def build(family):
    model = LM.from_config(int8_sweep.tiny_config(transformers.CONFIG_MAPPING[family])).eval()
    model.set_experts_implementation("eager")
    for experts in filter(is_experts, model.modules()):
        for parameter in experts.parameters():
            nn.init.normal_(parameter, std=0.2)
    return model


def twins(family):
    stock = nn.ModuleDict({"experts": next(filter(is_experts, build(family).modules()))})
    return stock, quantize_int8(copy.deepcopy(stock))


def routed(tokens, device="cpu"):
    weights, index = torch.randn(tokens, 4, device=device).softmax(1).topk(2)
    return (3 * torch.randn(tokens, 32, device=device)).requires_grad_(), index, weights.requires_grad_()


def distance(got, exact):
    return (got.cpu().double() - exact).norm() / exact.norm()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tokens", [1, 7, 150])
def test_outputs_and_gradients_follow_the_float_experts(device, family, tokens):
    (stock, ours), inputs, upstream = twins(family), routed(tokens), torch.randn(tokens, 32)

    def results(experts, device):
        x, index, weights = (each.to(device) for each in inputs)
        out = experts.to(device)(x, index, weights)
        biases = [each for name, each in sorted(experts.named_parameters()) if "bias" in name]
        return out, *torch.autograd.grad(out, [x, weights, *biases], upstream.to(device))

    for got, exact in zip(results(ours.experts, device), results(stock.experts, "cpu"), strict=True):
        assert distance(got, exact) < (0.15 if family == "gpt_oss" else 0.04)  # whose gate has steps in its gradient
    assert sum(each.nbytes for each in ours.state_dict().values()) < 0.33 * sum(
        each.nbytes for each in stock.parameters()
    )


def test_an_unknown_expert_adds_nothing(device):
    experts, (x, index, weights) = twins("mixtral")[1].experts.to(device), routed(6, device)
    unknown = index.clone()
    unknown[:2, 0], unknown[2:4, 1] = 4, -1
    got, exact = experts(x, unknown, weights), experts(x, index, weights * (index == unknown))
    torch.testing.assert_close((got, *torch.autograd.grad(got.sum(), x)), (exact, *torch.autograd.grad(exact.sum(), x)))


@needs_cuda
@pytest.mark.parametrize("tokens", [1, 200])
@torch.no_grad()
def test_a_graph_follows_the_routing(tokens):
    experts, inputs = twins("qwen3_moe")[1].experts.cuda(), routed(tokens, "cuda")
    experts(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = experts(*inputs)
    for shift in (1, 2):
        inputs[1].add_(shift).remainder_(2 + shift)
        graph.replay()
        assert torch.equal(out, experts(*inputs))


def test_it_compiles_casts_and_pickles():
    experts, inputs = twins("gpt_oss")[1].experts, routed(5)
    exact, compiled = experts(*inputs), torch.compile(experts, backend="aot_eager", fullgraph=True)(*inputs)
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), inputs[0])) for out in (compiled, exact)))
    halved = pickle.loads(pickle.dumps(experts)).bfloat16()
    assert halved.down_scale.dtype == torch.float32 and halved.down_proj_bias.dtype == torch.bfloat16
    assert distance(halved(inputs[0].bfloat16(), *inputs[1:]), exact) < 0.03


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_every_way_to_load_gives_the_same_model(family, tmp_path):
    (stock := build(family)).save_pretrained(tmp_path / "float")
    exact = quantize_int8(copy.deepcopy(stock))
    models = [LM.from_pretrained(tmp_path / "float", quantization_config=Int8Config())]
    for name, model in (("while", models[0]), ("after", exact)):
        model.save_pretrained(tmp_path / name)
        models.append(LM.from_pretrained(tmp_path / name))
    # Earlier releases left the experts in float.
    earlier = quantize_int8(copy.deepcopy(stock), skip="experts")
    for source in (exact, stock, earlier):
        models.append(quantize_int8(build(family)))
        models[-1].load_state_dict(source.state_dict())
    for model in models:
        assert sum(isinstance(module, Int8Experts) for module in model.modules()) == 2
        assert torch.equal(model(TOKENS).logits, exact(TOKENS).logits)
    earlier.save_pretrained(tmp_path / "earlier")
    torch.testing.assert_close(LM.from_pretrained(tmp_path / "earlier")(TOKENS).logits, earlier(TOKENS).logits)


@pytest.mark.parametrize("fault", ["no scale", "NaN", "shape"])
def test_a_failed_load_changes_nothing(fault):
    model, state = quantize_int8(build("mixtral")), quantize_int8(build("mixtral")).state_dict()
    before, prefix = copy.deepcopy(model.state_dict()), "model.layers.1.mlp.experts."
    if fault == "no scale":
        del state[prefix + "down_scale"]
    else:
        state[prefix + "up_scale"] = state[prefix + "up_scale"] * torch.nan if fault == "NaN" else torch.ones(3)
    with pytest.raises(RuntimeError, match=f"left as it was.*{prefix[:-1]} cannot load"):
        model.load_state_dict(state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_failed_quantisation_names_the_experts_and_changes_nothing():
    model = build("mixtral")
    model.model.layers[1].mlp.experts.down_proj.data[2, 3, 4] = torch.inf
    with pytest.raises(ValueError, match=r"layers.1.mlp.experts cannot be quantised: down_proj must be finite"):
        quantize_int8(model)
    assert all(each.is_floating_point() for each in model.parameters())


def test_experts_that_others_compute_with_stay_in_float():
    class Reader(nn.Module):
        def forward(self, x):
            return x @ self.experts.down_proj[0]

    reader, own = Reader(), twins("mixtral")[0]
    reader.experts, own.experts.forward = twins("mixtral")[0].experts, lambda *_: None
    with pytest.warns(UserWarning, match=r"(?s)Reader reads its weight.*a forward of its own"):
        model = quantize_int8(nn.ModuleList([reader, own, nn.Linear(2, 2)]))
    assert sum(map(is_experts, model.modules())) == 2


def test_adapters_on_experts_keep_them_in_float_or_raise():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    with pytest.raises(RuntimeError, match="add the adapter first"):
        peft.get_peft_model(quantize_int8(build("qwen3_moe")), lora)
    with pytest.warns(UserWarning, match="stay in float"):
        model = quantize_int8(peft.get_peft_model(build("qwen3_moe"), lora))
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(each.grad.any() for name, each in model.named_parameters() if "experts.lora_B" in name)

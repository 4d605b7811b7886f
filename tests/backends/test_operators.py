"""The operators through which a compiler, a tracer or a torch mode reaches our kernels."""

import pytest
import torch
from contract import random_inputs, with_gradients

from attnlayers import BlockSparse, Causal, DistanceBias, Padding, RelativeKeys, attention
from attnlayers._validation import checked_call, lowered_bias
from attnlayers.backends._position_terms import natively
from attnlayers.backends._registry import choose


@pytest.mark.parametrize("operator", ["infer", "train", "backward"])
@pytest.mark.parametrize("term", [None, "gated", "relative"])
def test_the_operators_pass_opcheck(device, operator, term):
    tensors = random_inputs(device, torch.bfloat16, heads=4, key_heads=2, k_len=70, head_dim=60, value_dim=52)
    tensors |= {"bias": torch.randn(1, 4, 9, 70, device=device).bfloat16(), "sinks": torch.randn(4, device=device)}
    query, key, value, bias, sinks = (with_gradients(tensors) if operator == "train" else tensors).values()
    mask = Padding(torch.tensor([70, 4], device=device)) & Causal(2)
    call = checked_call(query, key, value, mask, bias, 0.1, 0.0, None, sinks, True)
    _, plan = choose("block_sparse", call)
    if term is not None:
        keys = torch.randn(4, 30, 60, device=device).bfloat16().requires_grad_(operator == "train")
        made = RelativeKeys(query * 2, keys) if term == "relative" else DistanceBias(keys[..., 0], gate=query[..., 0])
        _, plan, call = natively("block_sparse", call, lowered_bias(made + bias, call, mask))
    flattened = [
        t.detach().requires_grad_(t.requires_grad) if torch.is_tensor(t) else t for t in plan.operands(call).flattened()
    ]
    extras = (True,) if operator == "infer" else (True, None)
    if operator == "backward":
        out, lse, saved, seed = torch.ops.attnlayers._attention_train_v2(plan.kernels.name, True, None, *flattened)
        extras = (out, saved, seed, torch.randn_like(out), torch.randn_like(lse), True, True, bool(term))
    overload = getattr(torch.ops.attnlayers, f"_attention_{operator}_v2").default
    assert set(torch.library.opcheck(overload, (plan.kernels.name, *extras, *flattened)).values()) == {"SUCCESS"}


def test_a_program_that_was_exported_for_inference_still_gives_gradients(device):
    class Attend(torch.nn.Module):
        def forward(self, query, key, value):
            return attention(query, key, value, mask=Causal(), backend="block_sparse")

    tensors = random_inputs(device, torch.float32)
    program = torch.export.export(Attend(), tuple(tensors.values())).module()
    leaves = list(with_gradients(tensors).values())
    got, expected = (torch.autograd.grad(run(*leaves).square().sum(), leaves) for run in (program, Attend()))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("operator", ["_attention", "_attention_infer", "_attention_train"])
def test_the_operators_without_position_terms_still_run_and_train(device, operator):
    """As a stored program calls them: by position, and with lists of 128 × 128 for blocks of 64 × 64."""
    tensors = with_gradients(random_inputs(device, torch.float32, q_len=200, k_len=200))
    layout = ~torch.eye(4, dtype=torch.bool, device=device)[None, None]
    lists = [torch.tensor([[values]], dtype=torch.int32, device=device) for values in ([2, 2], [[0, 1]] * 2, [0, 1])]
    rows = [torch.full((1, 200), bound, device=device) for bound in (0, 200)]
    extras = ("cpu" if device == "cpu" else "cutlass", True, *[None] * (operator == "_attention_train"))
    flattened = (*tensors.values(), *[None] * 7, *rows, layout, *lists, *lists, 64, 64, -200, 200, 0.0, 0.3, 2.0)
    options = {"mask": BlockSparse(layout, (64, 64)), "scale": 0.3, "softcap": 2.0, "return_lse": True}
    found = [
        getattr(torch.ops.attnlayers, operator)(*extras, *flattened),
        attention(**tensors, **options, backend="naive"),
    ]
    got, expected = ((out, lse, *torch.autograd.grad(out.sum(), tensors["key"])) for out, lse, *_ in found)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_the_cpu_output_may_be_written_to_before_backward():
    tensors = with_gradients(random_inputs("cpu", torch.float32))
    outputs = [attention(**tensors, backend="block_sparse").mul_(2), 2 * attention(**tensors, backend="naive")]
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), tensors["key"]) for out in outputs))

"""The two Conformers that the benchmark times are one function."""

import torch

from benchmarks.conformer import Conformer, StockAttention


def test_ours_and_stock_agree_in_outputs_and_gradients():
    ours = Conformer(2, 32, 2, kernel_size=5, dropout=0.0, backend="block_sparse")
    for layer in ours.layers:
        torch.nn.init.normal_(layer.self_attn.pos_bias_u)
        torch.nn.init.normal_(layer.self_attn.pos_bias_v)
    stock = ours.with_stock_attention()
    assert all(isinstance(layer.self_attn, StockAttention) for layer in stock.layers)
    assert set(map(id, stock.parameters())) == set(map(id, ours.parameters()))

    x, lengths, upstream = torch.randn(3, 21, 32), torch.tensor([21, 8, 1]), torch.randn(3, 21, 32)
    outputs = [model(x, lengths) for model in (ours, stock)]
    gradients = [torch.autograd.grad(out, list(ours.parameters()), upstream) for out in outputs]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_under_autocast_ours_is_as_close_to_float32_as_stock_is(device):
    ours = Conformer(1, 128, 2, dropout=0.0, backend="cutlass" if device == "cuda" else "auto").to(device)
    stock, lengths = ours.with_stock_attention(), torch.tensor([203, 130, 9], device=device)
    x, upstream = torch.randn(2, 3, 203, 128, device=device)

    def attention_gradients(model, autocast):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            out = model(x, lengths)
        return torch.autograd.grad(out, weights, upstream.to(out.dtype))

    weights = [p for name, p in ours.layers[0].self_attn.named_parameters() if not name.endswith(".bias")]
    runs = attention_gradients(ours, True), attention_gradients(stock, True), attention_gradients(stock, False)
    for got, usual, exact in zip(*runs, strict=True):
        assert (got - exact).norm() <= 2 * (usual - exact).norm()

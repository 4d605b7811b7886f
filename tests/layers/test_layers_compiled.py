"""The stacks and the cache under torch.compile and torch.export."""

import pytest
import torch
from layer_checks import assert_same_with_gradients, exactly, language_model
from reference import error
from torch.export import Dim, export

from attnlayers import (
    Causal,
    Chunked,
    KVCache,
    MultiHeadAttention,
    Padding,
    RotaryEmbedding,
    TransformerEncoder,
    Window,
)

OPTIONS = {"gated": True, "norm": "rms", "qk_norm": True}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(model, graphs, backend="aot_eager", **options):
    """It raises if it needs more than this many graphs."""
    function = torch.compile(model, fullgraph=True, backend=backend, **options)

    def call(*inputs, **keywords):
        with torch._dynamo.config.patch(recompile_limit=graphs):
            return function(*inputs, **keywords)

    return call


def of_any_length(x):
    """Cheaper than dynamic=True, under which torch traces everything twice to specialise on the floats."""
    torch._dynamo.mark_dynamic(x, 1)
    return x


def test_one_graph_trains_a_decoder_at_any_length(device):
    model = language_model(device, 1, cross_attention=True, **OPTIONS).train()
    function = compiled(model, 1)
    for length, memory_length in [(5, 9), (12, 7), (33, 40)]:
        x, memory = (torch.randn(3, n, 32, device=device, requires_grad=True) for n in (length, memory_length))
        options = {"memory_mask": Padding(torch.tensor([memory_length, 3, 1], device=device))}
        leaves = [x, memory, *model.parameters()]
        out = function(of_any_length(x), of_any_length(memory), **options)
        assert_same_with_gradients(out, model(x, memory, **options), leaves, leaves)


@torch.no_grad()
def test_one_graph_prefills_and_one_decodes(device):
    model = language_model(device, 1, cross_attention=True)
    function = compiled(model, 2)
    x, memory, samples = torch.randn(3, 12, 32, device=device), torch.randn(3, 6, 32, device=device), [0, 1, 2]
    exact = exactly(model, x, memory)
    for width in (4, 7, 5):
        cache, lengths = KVCache(12), torch.tensor([width, 1, 3], device=device)
        function(of_any_length(x[:, :width].clone()), memory, mask=Padding(lengths), cache=cache)
        for step in range(12 - width):
            out = function(x[samples, lengths + step][:, None].clone(), memory, cache=cache)
            assert error(out[:, 0], exact[samples, lengths + step]) < 1e-5
        with pytest.raises(ValueError, match="overflow"):
            function(out.clone(), memory, cache=cache)
        assert cache.lengths.tolist() == [12, 13 - width, 15 - width]


@torch.no_grad()
def test_one_graph_streams_chunks_of_any_size(device):
    encoder = TransformerEncoder(1, 32, 2, 16, rotary=RotaryEmbedding(16), device=device)
    function = compiled(encoder, 1, dynamic=True)
    x, mask, cache = torch.randn(3, 28, 32, device=device), Chunked(2, 2), KVCache(5, rolling=True)
    first, *others = (part.clone() for part in x.split([2, 4, 6, 8, 4, 4], 1))
    outputs = [encoder(first, mask=mask, cache=cache), *(function(part, mask=mask, cache=cache) for part in others)]
    assert error(torch.cat(outputs, 1), exactly(encoder, x, mask=mask)) < 1e-5


@pytest.mark.usefixtures("inductor")
@torch.no_grad()
def test_inductor_decodes_in_place_and_checks_before_it_writes(device):
    model, x, cache = language_model(device, 1), torch.randn(2, 6, 32, device=device), KVCache(6)
    layer, mask = model.layers[0].self_attn, Window(3, 0)
    function = compiled(layer, 1, "inductor")
    outputs = [layer(x[:, :2], mask=mask, cache=cache)]
    outputs += [function(token.clone(), mask=mask, cache=cache) for token in x[:, 2:].split(1, 1)]
    with pytest.raises(ValueError, match="overflow"):
        function(x[:, 2:3].clone(), mask=mask, cache=cache)
    assert error(torch.cat(outputs, 1), exactly(layer, x, mask=mask)) < 1e-5
    assert cache.lengths.tolist() == [6, 6]


class Translator(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.encoder = TransformerEncoder(1, 32, 2, 16, rotary=RotaryEmbedding(8, interleaved=True), device=device)
        self.decoder = language_model(device, 1, cross_attention=True, **OPTIONS)

    def forward(self, source, target, lengths):
        memory = self.encoder(source, mask=Window(3, 3) & Padding(lengths))
        return self.decoder(target, memory, memory_mask=Padding(lengths))


@pytest.mark.parametrize("backend", ["auto", "block_sparse"])
@torch.no_grad()
def test_export_with_dynamic_lengths(device, backend):
    def inputs(source, target):
        tensors = (torch.randn(2, length, 32, device=device) for length in (source, target))
        return *tensors, torch.tensor([source, 3], device=device)

    model = Translator(device).eval()
    model.encoder.backend = model.decoder.backend = backend
    shapes = {1: Dim("source", min=2, max=4096)}, {1: Dim("target", min=2, max=4096)}, None
    program = export(model, inputs(9, 5), dynamic_shapes=shapes).module()
    for arguments in (inputs(4, 11), inputs(300, 7)):
        assert error(program(*arguments), model(*arguments)) < 1e-5


def test_one_exported_causal_layer_takes_fewer_more_and_as_many_queries_as_keys():
    class Attend(MultiHeadAttention):
        def forward(self, x, memory):
            return super().forward(x, memory, mask=Causal()) + super().forward(x, mask=Causal())

    layer, batch = Attend(8, 2, rotary=RotaryEmbedding(4)).eval(), Dim("batch")
    shapes = {0: batch, 1: Dim("queries")}, {0: batch, 1: Dim("keys")}
    program = export(layer, (torch.randn(3, 9, 8), torch.randn(3, 5, 8)), dynamic_shapes=shapes)
    calls = [node.args for node in program.graph.nodes if "scaled_dot_product" in node.name]
    assert calls[1][3:] == (None, 0.0, True)  # self-attention still needs no mask tensor
    for lengths in [(1, 6), (7, 7), (200, 3)]:
        inputs = [torch.randn(2, length, 8) for length in lengths]
        assert error(program.module()(*inputs), layer(*inputs)) < 1e-6


def test_export_refuses_a_cache():
    class Stateful(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder, self.cache = language_model(num_layers=1), KVCache(4)

        def forward(self, x):
            return self.decoder(x, cache=self.cache)

    with pytest.raises(ValueError, match="without cache="):
        export(Stateful(), (torch.randn(2, 1, 32),))

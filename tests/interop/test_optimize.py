"""`optimize`, `restore` and `describe`, as a user calls them."""

import copy
import inspect
import io

import pytest
import torch
from nemo_modules import load_nemo
from replaying import outcomes, replays
from stack_cases import CASES, WIDTH, assert_close, batch_of, bert, fast_conformer, is_real, real_part, twins, whisper
from torch import nn

import attnlayers as al
from attnlayers import UnsupportedError, convert, describe, optimize, restore


def looks(model):
    """All that `restore` must put back."""

    def plain(module):
        hooks = [len(table) for name, table in vars(module).items() if "hook" in name and isinstance(table, dict)]
        implementation = getattr(vars(module).get("config"), "_attn_implementation", None)
        return type(module), sorted(vars(module)), hooks, implementation, vars(module).get("use_nested_tensor")

    return [plain(module) for module in model.modules()], [(n, id(p)) for n, p in model.named_parameters()]


@pytest.mark.parametrize("name", CASES)
def test_the_model_stays_itself_and_restore_undoes_all(name):
    case = CASES[name]
    model, batch = case.build().double().eval(), batch_of(case, [9, 2, 5])
    exact, before, keys = case.run(model, *batch), looks(model), list(model.state_dict())
    signature = inspect.signature(model.forward)
    assert optimize(optimize(model, cuda_graphs=False)) is model and isinstance(model, before[0][0][0])
    assert (looks(model)[1], list(model.state_dict()), inspect.signature(model.forward)) == (before[1], keys, signature)

    stored = io.BytesIO()
    torch.save(model, stored), stored.seek(0)
    got = real_part(case, model, *batch)
    for twin in (copy.deepcopy(model), torch.load(stored, weights_only=False)):
        assert torch.equal(real_part(case, twin, *batch), got) and outcomes(twin) == outcomes(model)

    assert restore(model) is model and looks(model) == before
    assert torch.equal(case.run(model, *batch)[0], exact[0])


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_restore_undoes_convert_alone(implementation):
    from transformers import WavLMConfig, WavLMModel

    wavlm = WavLMModel(WavLMConfig(hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2))
    nested = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    nn.utils.parametrizations.weight_norm(nested.layers[0].self_attn, "in_proj_weight")
    model = nn.ModuleList([whisper(attn_implementation=implementation), wavlm, nested])
    attention, before = nested.layers[0].self_attn, looks(model)
    after = looks(restore(convert(convert(model), "naive")))
    assert type(attention).__bases__ == (nn.MultiheadAttention,) and after[1] == before[1]
    assert [each[1:] for each in after[0]] == [each[1:] for each in before[0]]


def test_stacks_are_found_inside_a_larger_model_and_keep_their_backend():
    from transformers import BertForSequenceClassification

    classifier = BertForSequenceClassification(bert().config).eval()
    speech, other = convert(fast_conformer(), "naive"), nn.MultiheadAttention(8, 2)
    stock, model = (
        copy.deepcopy(classifier),
        optimize(nn.ModuleDict({"text": classifier, "speech": speech, "x": other})),
    )
    tokens, real = torch.randint(20, (2, 6)), is_real(torch.tensor([6, 2]), 6)
    torch.testing.assert_close(classifier(tokens, real).logits, stock(tokens, real).logits)
    assert classifier.config is classifier.bert.encoder.config
    assert describe(model).splitlines() == [
        "ModuleDict",
        "attention:",
        "  text.bert.encoder.layer.0.attention.self and 1 more (BertSelfAttention): runs on backend='auto'",
        "  speech.layers.0.self_attn and 1 more (RelPositionMultiHeadAttention): runs on backend='naive'",
        "  x (MultiheadAttention): not converted",
        "stacks:",
        "  text.bert.encoder (BertEncoder): optimised, with skip_padding=True and cuda_graphs=True",
        "    1 call ran without a graph: graphs need CUDA",
        "  speech (ConformerEncoder): optimised, with skip_padding=True and cuda_graphs=True",
        "    no call yet, other than under torch.compile of the whole stack, which runs it as before",
    ]


class Smoothing(nn.Module):
    def forward(self, x):
        return x + x.mean(1, keepdim=True)


class Doubling(al.TransformerEncoder):
    def forward(self, x):
        return 2 * super().forward(x)


def _torch_nn(activation):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, activation=activation), 1, None, False)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: nn.Linear(2, 2), "holds none of the stacks"),
        (lambda: _torch_nn(Smoothing()), "holds a Smoothing, which may mix tokens"),
        (lambda: _torch_nn(lambda x: x.softmax(0)), "activation is not one of torch's"),
        (lambda: Doubling(1, 8, 2, 8), "its forward is not its library's own"),
        (lambda: fast_conformer(conv_norm_type="instance_norm"), "holds a InstanceNorm1d"),
        (lambda: fast_conformer(self_attention_model="rel_pos_local_attn", att_context_size=[3, 1]), "uneven window"),
        (lambda: bert().encoder, "optimize the model that holds it"),
    ],
)
def test_a_model_with_nothing_to_optimise_is_refused_and_unchanged(build, reason):
    model = build()
    before = looks(model)
    with pytest.raises(UnsupportedError, match=reason):
        optimize(model)
    assert looks(model) == before


def test_a_stack_that_is_refused_beside_another_is_left_and_described():
    model = nn.Sequential(_torch_nn(Smoothing()), _torch_nn("gelu"))
    before = looks(model[0])
    assert "0 (TransformerEncoder): cannot be optimised: it holds a Smoothing" in describe(optimize(model))
    assert looks(model[0]) == before


def test_bad_arguments():
    for function in (optimize, restore, describe):
        with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
            function("model")
    with pytest.raises(TypeError, match="skip_padding must be a bool"):
        optimize(_torch_nn("relu"), skip_padding=None)
    model, x = optimize(al.TransformerEncoder(1, 8, 2, 8)), torch.randn(2, 5, 8)
    with pytest.raises(ValueError, match="key_lengths must lie between"):
        model(x, mask=al.Padding([6, 1]))
    with pytest.raises(ValueError, match=r"x must be \(batch, length, 8\)"):
        model(x[0])
    with pytest.raises(TypeError, match="positional"):
        model(x, al.Causal())


PADDING = al.Padding([40, 3])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mask": PADDING, "attn_bias": al.ALiBi(2)}, "it has a bias"),
        ({"mask": PADDING & torch.ones(40, 40, dtype=torch.bool).tril()}, "is a bool tensor"),
        ({"mask": (torch.arange(40) % 3 > 0)[None, None, None]}, "is a bool tensor"),
        ({"mask": PADDING & al.BlockSparse(torch.ones(1, 1, 1, 1, dtype=torch.bool))}, "for each block"),
        ({"mask": al.Causal()}, "no padding to skip"),
        ({"mask": al.Causal(), "cache": al.KVCache(40)}, "its cache is new"),
    ],
)
def test_a_call_that_cannot_be_packed_runs_as_before(options, reason):
    (stock, model), x = twins(CASES["encoder"].build), torch.randn(2, 40, WIDTH, dtype=torch.float64)
    assert torch.equal(model(x, **copy.deepcopy(options)), stock(x, **copy.deepcopy(options)))
    assert reason in describe(model)


@pytest.mark.parametrize("name", ["conformer", "nemo", "parakeet"])
def test_a_sync_batch_norm_is_packed_only_in_eval_mode(name):
    case = CASES[name]
    stock, model = twins(lambda: nn.SyncBatchNorm.convert_sync_batchnorm(case.build()))
    batch = batch_of(case, [9, 4])
    for training in (False, True):
        assert_close(*(real_part(case, each.train(training), *batch) for each in (model, stock)))
        assert ("a SyncBatchNorm in it is training" in describe(model)) == training
        assert ("ran as before" in describe(model)) == training


def test_a_backend_that_skips_nothing_is_not_given_a_long_row():
    model = optimize(al.TransformerEncoder(1, 8, 1, 8, backend="sdpa"))
    model(torch.randn(60, 20, 8), mask=al.Padding([19] * 60))
    assert "would compute the scores between samples" in describe(model)


@pytest.mark.parametrize("name", ["bert", "parakeet", "whisper"])
def test_hidden_states_are_the_stock_models(name):
    case = CASES[name]
    (stock, model), batch, found = twins(case.build), batch_of(case, [9, 9]), []
    for each in (model, stock):
        encoder = each.encoder if name == "whisper" else each
        with (
            encoder.register_forward_pre_hook(
                lambda _, a, k: (a, k | {"output_hidden_states": True}), with_kwargs=True
            ),
            encoder.register_forward_hook(lambda _, __, result: found.append(result.hidden_states)),
        ):
            case.run(each, *batch)
    assert len(found[0]) == 3 and "it returns hidden states" in describe(model)
    assert_close(*found)
    case.run(model, *batch_of(case, [9, 2]))
    assert "has a hook" not in describe(model)


def test_interctc_sees_the_padded_batch():
    (stock, model), batch, seen = twins(fast_conformer), batch_of(CASES["nemo"], [9, 2, 5]), {}

    class Access(load_nemo().ConformerEncoder):
        access_cfg = {"interctc": {"capture_layers": [0]}}  # noqa: RUF012

        def is_access_enabled(self, guid=None):
            return True

        def register_accessible_tensor(self, name, tensor):
            seen.setdefault(name, []).append(tensor)

    stock.__class__ = restore(model).__class__ = Access
    for each in (optimize(model), stock):
        lengths = CASES["nemo"].run(each, *batch)[1]
    got, exact = seen["interctc/layer_output_0"]
    assert_close(got, exact * is_real(lengths, 9)[:, None])


@pytest.mark.parametrize("name", ["torch.nn", "nemo", "bert"])
def test_the_whole_model_may_be_compiled(name):
    (stock, model), batch = twins(CASES[name].build), batch_of(CASES[name], [9, 2, 5])
    torch.compiler.reset()
    compiled = torch.compile(model.eval(), backend="eager", fullgraph=True)
    assert_close(real_part(CASES[name], compiled, *batch), real_part(CASES[name], stock.eval(), *batch))
    assert "torch.compile of the whole stack" in describe(model)


def test_whisper_generates_the_same_tokens():
    from transformers import WhisperForConditionalGeneration

    stock, model = twins(lambda: WhisperForConditionalGeneration(whisper(begin_suppress_tokens=None).config).eval())
    features = torch.randn(2, 8, 40, dtype=torch.float64)
    assert torch.equal(*(each.generate(features, max_new_tokens=5) for each in (model, stock)))
    assert outcomes(model)


def test_a_question_answering_head_keeps_its_padding():
    from transformers import BertForQuestionAnswering

    stock, model = twins(lambda: BertForQuestionAnswering(bert().config))
    tokens, real, spans = torch.randint(20, (2, 6)), is_real(torch.tensor([6, 2]), 6), torch.tensor([3, 1])
    assert_close(*(each(tokens, real, start_positions=spans, end_positions=spans).loss for each in (model, stock)))
    assert "its padding is kept" in describe(model)


def test_keywords_that_a_block_ignores_do_not_stop_packing():
    model, tokens, real = optimize(bert()), torch.randint(20, (2, 6)), is_real(torch.tensor([6, 2]), 6)
    assert not model(tokens, real, special_tokens_mask=real)[0][~real].any()
    model(tokens, real, softcap=5.0)
    assert "1 call ran as before: it was given softcap" in describe(model)


def test_another_attention_implementation_is_described_and_optimize_leads_back():
    model, batch = optimize(bert().double()), batch_of(CASES["bert"], [9, 2])
    model.set_attn_implementation("sdpa")
    assert CASES["bert"].run(model, *batch)[0].all() and "has led it to 'sdpa'" in describe(model)
    assert not CASES["bert"].run(optimize(model), *batch)[0][1, 2:].any()


def test_the_class_of_an_optimised_model_builds_a_plain_one():
    model, x = type(optimize(al.TransformerEncoder(1, 8, 2, 8)))(1, 8, 2, 8).double(), torch.randn(2, 5, 8).double()
    assert model(x, mask=al.Padding([5, 1])).all() and "not optimised" in describe(model)


def test_int8_before_restore_and_after_optimize():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    x, real = torch.randn(2, 6, 32), is_real(torch.tensor([6, 2]), 6)
    with torch.no_grad():
        exact = model(x, src_key_padding_mask=~real)[real]
        for change in (lambda: al.quantize_int8(optimize(model), skip="self_attn"), lambda: restore(model)):
            change()
            torch.testing.assert_close(model(x, src_key_padding_mask=~real)[real], exact, rtol=0, atol=0.05)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:These layers stay", "ignore:Most weights")
def test_a_quantised_model_is_packed_and_replayed(replaying, name):
    case = CASES[name]
    stock = al.quantize_int8(case.build().to(replaying).eval())
    model, (x, lengths) = optimize(copy.deepcopy(stock)), batch_of(case, [9, 2, 5], replaying)
    with torch.no_grad():
        for _ in range(4):
            got, exact = (real_part(case, each, x.float(), lengths) for each in (model, stock))
            assert (got - exact).norm() < 0.01 * exact.norm()  # a last bit may move a level
    assert replays(model) > 0, describe(model)


def test_the_meta_device():
    model = optimize(al.TransformerEncoder(1, 8, 2, 8, device="meta"))
    assert model(torch.empty(2, 5, 8, device="meta"), mask=al.Padding([5, 1])).shape == (2, 5, 8)


def test_backends_are_compared_on_the_same_work(monkeypatch):
    monkeypatch.setattr("attnlayers.diagnostics._measure._TIMING_SECONDS", 0)
    comparison = al.compare_backends(
        optimize(al.TransformerEncoder(1, 8, 1, 8)), torch.randn(2, 9, 8), mask=al.Padding([9, 2])
    )
    assert all(comparison[backend].error < 1e-5 for backend in ("naive", "sdpa", "auto"))

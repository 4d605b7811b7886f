"""The scripts in examples/ do what they say."""

import re
import runpy
import string
import sys
import wave
from pydoc_data.topics import topics

import pytest
import torch
from example_scripts import EXAMPLES, exit_code, pretrained
from layer_checks import with_distinct_norms

from attnlayers import KVCache, MultiHeadAttention, available_backends

BACKENDS = available_backends("cuda" if torch.cuda.is_available() else "cpu")
# LibriVox speech, from Debian's pocketsphinx-testdata.
CLIP = "/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0880.wav"

quantises_every_layer = pytest.mark.filterwarnings("error:These layers stay in float")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def figures(out):
    """The first number of each table row, by backend."""
    return {name: float(figure) for name, figure in re.findall(r"^(\w+)  +(-?\d\S*)", out, re.MULTILINE)}


def test_compare_encoder(capsys):
    runpy.run_path(str(EXAMPLES / "compare_encoder.py"), run_name="__main__")
    errors = figures(capsys.readouterr().out)
    assert list(errors) == [*BACKENDS, "auto"]
    assert max(errors.values()) < (1e-2 if torch.cuda.is_available() else 1e-5)


@pytest.fixture
def run_minilm(transformers, tmp_path, capsys):
    """Runs the example on a folder with a small random BERT, so that the tests need no download."""
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    pieces += [f"##{letter}" for letter in "aeioulnrst"]
    transformers.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(vocab_size=len(pieces), initializer_range=0.1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)

    def run(*flags):
        return exit_code("minilm.py", tmp_path, *flags), figures(capsys.readouterr().out)

    return run


def test_minilm_agrees_with_transformers(run_minilm):
    status, cosines = run_minilm()
    assert cosines.pop("cutlass_8bit", 1) > 0.999
    assert status == 0 and list(cosines) == BACKENDS and min(cosines.values()) >= 0.9999


def test_minilm_fails_if_padding_is_ignored(run_minilm, monkeypatch):
    attend = MultiHeadAttention.attend
    monkeypatch.setattr(MultiHeadAttention, "attend", lambda self, *heads, **options: attend(self, *heads))
    status, cosines = run_minilm("--backend", "sdpa")
    assert status == 1 and list(cosines) == ["sdpa"] and cosines["sdpa"] < 0.9999


def test_long_input_finds_top_k_blocks_better_than_random_ones(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["long_input.py", "--length", "4096"])
    runpy.run_path(str(EXAMPLES / "long_input.py"), run_name="__main__")
    table = re.findall(r"^ +0\.\d+ +\d+ +(\S+) +(\S+)", capsys.readouterr().out, re.MULTILINE)
    chosen, random = ([float(figure) for figure in column] for column in zip(*table, strict=True))
    assert len(chosen) == 4 and chosen == sorted(chosen) and all(a < b for a, b in zip(chosen, random, strict=True))


def test_train_ctc_learns_alike_under_two_backends_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert exit_code("train_ctc.py", "--steps", "6") == 0
    rows = re.findall(r"^loss at step \d+ +(\S+) +(\S+)$", capsys.readouterr().out, re.MULTILINE)
    first, last = ([float(loss) for loss in row] for row in rows)
    assert last[0] < first[0] and last[1] == pytest.approx(last[0], rel=1e-3)


@torch.no_grad()
def test_smollm_from_layers_generates_a_random_llamas_tokens(transformers):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.3, **sizes)
    llama = with_distinct_norms(transformers.LlamaForCausalLM(config)).eval()
    llama.generation_config.eos_token_id = None
    prompts, lengths = torch.randint(50, (3, 6)), torch.tensor([6, 2, 4])
    is_token = (torch.arange(6) >= 6 - lengths[:, None]).long()
    expected = llama.generate(prompts, attention_mask=is_token, max_new_tokens=8, do_sample=False)[:, 6:]
    model = runpy.run_path(str(EXAMPLES / "smollm_from_layers.py"))["from_llama"](llama)
    assert torch.equal(model.generate(prompts, lengths, 8), expected) and len(expected.unique()) > 8
    requests = [(prompt[real.bool()], count) for prompt, real, count in zip(prompts, is_token, (3, 8, 6), strict=True)]
    served = model.serve(requests, 2, cache := KVCache(14, num_pages=2, page_size=16))
    assert all(torch.equal(got, right[: len(got)]) for got, right in zip(served, expected, strict=True))
    assert list(map(len, served)) == [3, 8, 6] and cache.free_pages == 2


@pretrained
def test_smollm_from_layers_generates_the_pretrained_models_tokens(capsys):
    assert exit_code("smollm_from_layers.py", "--backend", "auto", "--tokens", "6") == 0
    out = capsys.readouterr().out
    assert "18 of 18 tokens" in out and "15 of 15 tokens" in out and "The sky is blue because of" in out


@pretrained
@torch.no_grad()
def test_smollms_perplexity_rises_by_under_one_percent_with_an_int8_cache(transformers):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    llama = transformers.LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = runpy.run_path(str(EXAMPLES / "smollm_from_layers.py"))["from_llama"](llama)
    text = " ".join(topics["objects"].split())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :384]

    def perplexity(dtype):
        hidden = model.decoder(model.embedding(tokens), cache=KVCache(384, dtype=dtype))
        return torch.nn.functional.cross_entropy(model.lm_head(hidden)[0, :-1], tokens[0, 1:]).exp().item()

    plain, small = perplexity(None), perplexity(torch.int8)
    assert plain < 30 and small != plain and small < 1.01 * plain


def test_subclass_alibi(capsys):
    assert exit_code("subclass_alibi.py") == 0
    assert re.findall(r"^(\w+)  +\d", capsys.readouterr().out, re.MULTILINE) == BACKENDS


@pytest.fixture
def run_quantize_smollm(transformers, monkeypatch, capsys):
    """Runs it on the CPU, and gives the memory and the perplexity, each before and after."""

    def run(*arguments):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        assert exit_code("quantize_smollm.py", *arguments) == 0
        out = capsys.readouterr().out
        assert out.count("  answer ") == 2
        return ([float(v) for v in re.findall(rf"  {row} +([\d.]+)", out)] for row in ("memory", "perplexity"))

    return run


@quantises_every_layer
def test_quantize_smollm_on_a_small_random_model(transformers, tmp_path, run_quantize_smollm):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    pieces += [f"##{letter}" for letter in string.ascii_lowercase]
    tokenizer = transformers.BertTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)}, model_input_names=["input_ids", "attention_mask"]
    )
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path)
    sizes = {"hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 256}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(pieces), **sizes)).save_pretrained(tmp_path)

    memory, perplexity = run_quantize_smollm(str(tmp_path), "--tokens", "100")
    assert memory[1] < memory[0] / 3 and perplexity[1] == pytest.approx(perplexity[0], rel=0.02)


@pretrained
@quantises_every_layer
def test_quantize_smollm_keeps_the_pretrained_models_perplexity(run_quantize_smollm):
    memory, perplexity = run_quantize_smollm("--tokens", "2048")
    assert memory[1] < memory[0] / 2 and perplexity[1] <= 1.02 * perplexity[0] < 20


@pretrained
@pytest.mark.usefixtures("transformers")
def test_transcribe_whisper_gives_eagers_tokens(capsys):
    assert exit_code("transcribe_whisper.py", CLIP) == 0
    assert "He was not an ill-disposed young man." in capsys.readouterr().out


@pretrained
def test_speed_up_speech_gives_equal_transcripts_and_both_times(capsys):
    assert exit_code("speed_up_speech.py", CLIP, "--model", "openai/whisper-tiny", "--runs", 1) == 0
    out = capsys.readouterr().out
    assert "ill-disposed young man" in out and "(WhisperEncoder): optimised" in out
    assert re.search(r"\d+ ms before optimize, \d+ ms after", out)


@pytest.mark.usefixtures("transformers")
def test_transcribe_whisper_says_what_is_wrong_with_a_clip(capsys, tmp_path):
    with wave.open(str(tmp_path / "phone.wav"), "wb") as clip:
        clip.setparams((1, 2, 8000, 0, "NONE", ""))
        clip.writeframes(bytes(200))
    (tmp_path / "text.wav").write_text("no sound here")
    for name, message in {"phone": "at 8000 Hz", "text": "as a WAV file", "absent": "No such file"}.items():
        assert exit_code("transcribe_whisper.py", tmp_path / f"{name}.wav") == 2
        assert message in capsys.readouterr().err

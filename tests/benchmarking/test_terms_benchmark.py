"""The benchmarks of position terms and general masks, at sizes that suit a CPU."""

import pytest
import torch
from nemo_modules import load_nemo

from benchmarks import long_speech, terms, timing


@pytest.fixture(autouse=True)
def one_sample(monkeypatch):
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 1e-4)
    for module in (terms, long_speech):
        monkeypatch.setattr(module, "duel", lambda first, second: (first(), second()))


def test_every_row_is_checked_and_reported_with_its_memory():
    rows = terms.measure("cpu")
    assert [row["target"] for row in rows] == [0.5, 0.45, 0.92, 0.7, 0.7, 0.6, 0.65]
    assert all(min(row["peak_bytes"].values()) > 0 for row in rows) and terms.text(rows).count(" met |") == 7


def test_a_call_that_drops_its_term_is_refused():
    contest = next(terms.contests("cpu"))
    careless = contest.ours._replace(run=lambda *inputs: contest.beside.run(*inputs[:3]))
    with pytest.raises(AssertionError, match="off by"):
        terms.runners(contest._replace(ours=careless), "cpu")


def test_our_layer_equals_nemos_before_it_is_timed(monkeypatch):
    nemo = load_nemo()
    monkeypatch.setattr("tests.nemo_modules.import_nemo", lambda: nemo)
    assert long_speech.text(long_speech.measure("cpu")).count(" met |") == 2
    monkeypatch.setattr(long_speech, "load_checkpoint", lambda *_: torch.manual_seed(1))
    with pytest.raises(AssertionError, match="differ by"):
        long_speech.measure("cpu")

"""The benchmarks of language models, at sizes that suit a CPU."""

import pytest

from benchmarks import language_models, timing


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 1e-4)
    monkeypatch.setattr(language_models, "DEVICE", "cpu")
    monkeypatch.setattr(language_models, "_STEPS", 2)
    monkeypatch.setattr(language_models, "duel", lambda first, second, rounds: (first(), second()))


def test_every_row_is_checked_and_reported():
    pytest.importorskip("transformers")
    contests = *language_models.decoding(1 / 32), *language_models.training(1 / 256)
    rows = [*map(language_models.measure_contest, contests), *language_models.model_steps(2, 256, 9, compiled=False)]
    rows += language_models.packed_training(1, 112, 32, "eager")
    assert [row["target"] for row in rows] == [0.8, 0.9, 0.95, 1.6, 0.7, 1.1, 1.5, 6, 1.2, 1.2]
    assert language_models.text(rows).count(" met |") == 10


def test_a_wrong_result_is_not_reported():
    contest = next(language_models.decoding(1 / 128))
    with pytest.raises(AssertionError, match="off by"):
        language_models.measure_contest(contest._replace(ours=contest.beside))

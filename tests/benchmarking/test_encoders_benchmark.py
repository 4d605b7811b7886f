"""The whole-encoder benchmark, at tiny sizes on the CPU."""

from itertools import islice

import pytest
import torch
from nemo_modules import load_nemo

from benchmarks import encoders


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(encoders, "DEVICE", "cpu")
    monkeypatch.setattr(encoders, "BATCHES", 2)


def test_batches_differ_in_length_and_spread_down_to_a_seventh():
    batches = encoders.batches_of(4, 210, lambda *shape: torch.zeros(shape), 3)
    assert sorted(x.shape[1] for x, _ in batches) == [140, 175, 210]
    assert all((real.sum(1).min() * 7, real.sum(1).max()) == (x.shape[1],) * 2 for x, real in batches)


def test_every_rival_is_checked_and_timed(tmp_path):
    load_nemo()
    contests = [*islice(encoders.torch_nn(1, 64, 0.06, compiled=False), 3), *encoders.fast_conformer(1, 64, 0.02)]
    rows = [row for contest in contests for row in encoders.measure_contest(contest, rounds=1)]
    assert len(rows) == 16 and all(row["error"] < 0.02 and row["ours"] > 0 for row in rows)
    assert encoders.text(rows).count("FastConformer") == 10
    encoders.plot("a title", rows, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_rival_is_not_reported():
    def doubled(model):
        model.layers[0].norm2.weight.data *= 2
        return model

    contest = next(encoders.torch_nn(1, 64, 0.1))._replace(rivals=[encoders.Rival("wrong", doubled, 1)])
    with pytest.raises(AssertionError, match="wrong: the output is off"):
        list(encoders.measure_contest(contest, rounds=1))

"""The benchmarks of quantised models, at sizes that suit a CPU."""

import pytest

from benchmarks import eight_bits


def test_every_row_is_checked_and_reported(monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setattr(eight_bits, "DEVICE", "cpu")
    monkeypatch.setattr(eight_bits, "device_timer", lambda run: None)
    monkeypatch.setattr(eight_bits, "duel", lambda *_, rounds: (1.0, 2.0))
    rows = [*eight_bits.llama(1, 32), *eight_bits.experts(32), *eight_bits.speech_encoder(1, 32)]
    rows += eight_bits.loading(3, 32)
    assert [row["target"] for row in rows] == [0.95, 1.4, 0.9, None, None, None, 1.3, 0.65, 0.55]
    assert eight_bits.text(rows).count(" met |") == 4

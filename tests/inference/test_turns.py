"""Short requests run one by one, and long ones side by side."""

import itertools
from types import SimpleNamespace

import pytest

from samediff.inference import turns


@pytest.mark.parametrize(("seconds", "alone"), [(1e-4, 40), (1e-3, 16)])
def test_only_short_requests_keep_taking_turns(monkeypatch, seconds, alone):
    monkeypatch.setattr(
        turns, "time", SimpleNamespace(perf_counter=itertools.count(0, seconds).__next__)
    )
    gate = turns.Turns()
    assert sum(gate.run(gate._lock.locked) for _ in range(40)) == alone


def test_a_request_neither_waits_long_for_another_nor_keeps_its_turn_when_it_fails():
    gate = turns.Turns()
    assert gate.run(lambda: gate.run(lambda: "inner")) == "inner"
    with pytest.raises(ZeroDivisionError):
        gate.run(lambda: 1 / 0)
    assert not gate._lock.locked()

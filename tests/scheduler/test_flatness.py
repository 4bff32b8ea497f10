"""The soak's judgement."""

from benchmarks.scale import flatness


def test_a_leak_shows_and_a_warm_up_or_a_spike_does_not():
    assert flatness.levels([50, 80, 90, *[100] * 7, 500, 100]) == (100, 100)
    assert flatness.levels(range(100, 112)) == (104, 110)

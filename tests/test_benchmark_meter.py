import io
import sys
from types import SimpleNamespace

import pytest

from benchmarks.speed import meter


@pytest.mark.skipif(sys.platform != "linux", reason="The meter reads /proc")
@pytest.mark.parametrize("seconds_per_call", [1, 2, 20])
def test_the_first_iteration_after_a_pause_is_not_timed(monkeypatch, seconds_per_call):
    clock = SimpleNamespace(now=0.0, is_cold=True, pause_count=0)

    class SlowInput(io.StringIO):
        def readline(self):
            clock.now, clock.is_cold = clock.now + 100, True
            clock.pause_count += 1

    def run_iteration():
        clock.now, clock.is_cold = clock.now + seconds_per_call * (1 + clock.is_cold), False

    monkeypatch.setenv(meter.PAUSE_VARIABLE, "1")
    monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(sys, "stdin", SlowInput())
    monkeypatch.setattr(meter.torch.cuda, "memory_allocated", lambda: 0)
    assert meter.time_calls(run_iteration, 3)["ms"] == pytest.approx(1000 * seconds_per_call)
    assert clock.pause_count > 0

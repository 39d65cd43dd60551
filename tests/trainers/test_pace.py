import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distkeras.driver.reporting.diagnostics import stragglers
from distkeras.protocol.reports import Finished
from distkeras.workers.stats import Pace

BATCH, DATA, COMPUTE = 4, 0.001, 0.01  # rows, and the seconds of one
CALLS = st.lists(st.lists(st.tuples(st.integers(1, BATCH), st.integers(1, 2)), min_size=1, max_size=3), max_size=20)


def pace_after(calls, compiling, *, jit_compile):
    """Each call is the shapes of its batches. One that is new costs `compiling` seconds."""
    seconds, known = {"data": 0.0, "compute": 0.0}, set()
    pace = Pace(seconds, BATCH, jit_compile=jit_compile)
    for shapes in calls:
        rows = sum(shape[0] for shape in shapes)
        seconds["data"] += DATA * rows
        seconds["compute"] += COMPUTE * rows + compiling * len(set(shapes) - known)
        known.update(shapes)
        pace.note([np.empty(shape), np.empty(shape[0])] for shape in shapes)
    return pace


@given(CALLS, st.floats(0, 100))
def test_compiling_leaves_a_workers_speed_as_it_is(calls, compiling):
    calls = [*calls, *[[(BATCH, 1)]] * 2]
    pace = pace_after(calls, compiling, jit_compile=True)
    assert pace.work() == pace.timed
    assert pace.timed.seconds / pace.timed.rows == pytest.approx(DATA + COMPUTE)
    assert pace.totals()["step_seconds"] == pytest.approx(BATCH * (DATA + COMPUTE))


def test_a_worker_that_has_only_compiled_has_no_known_speed():
    pace = pace_after([[(4, 1)], [(3, 1)], [(4, 2)]], 5, jit_compile=True)
    assert pace.work().seconds == pytest.approx(11 * DATA)
    assert pace.timed.rows == 0
    assert math.isnan(pace.totals()["step_seconds"])


def test_without_jit_compile_only_the_first_call_is_excused():
    pace = pace_after([[(4, 1)], [(4, 2)]], 5, jit_compile=False)
    assert pace.work().seconds == pytest.approx(4 * (DATA + COMPUTE) + 5)
    assert pace.totals()["step_seconds"] == pytest.approx(4 * (DATA + COMPUTE) + 5)


def test_a_worker_of_no_known_speed_is_not_the_measure_of_the_others():
    paces = [pace_after([[(BATCH, 1)]] * calls, 5, jit_compile=False) for calls in (100, 1)]
    reports = {rank: Finished("host", pace.totals(), pace.work(), 0, None) for rank, pace in enumerate(paces)}
    assert list(stragglers(reports)) == []

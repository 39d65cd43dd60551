"""Each rule against a step computed by hand, and what must hold for all of them."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.rivals import DelayedNesterov, EnergyMatching, GapAware, HeLoCo
from distkeras import ClusterOptions, trainers
from distkeras.staleness import Commit, Rule, Update, measures
from distkeras.staleness.adag import Adag, Agn
from distkeras.staleness.averaging import OuterNesterov, RunningMean, moving_mean, weighted_mean
from distkeras.staleness.downpour import Downpour, DownpourAdagrad
from distkeras.staleness.dynsgd import DynSgd
from distkeras.staleness.elastic import Elastic
from distkeras.staleness.forecast import Forecast
from tests.support import blobs, classifier

# d = [6, -3];  c - s = [1, -2];  w - c = [5, -1]
COMMIT = Commit(
    centre=np.array([2.0, 3.0]),
    start=np.array([1.0, 5.0]),
    end=np.array([7.0, 2.0]),
    staleness=5,
    number=9,
    workers=4,
    window=3,
)


def step(rule, number=9, **state):
    arrays = {name: np.array(values, float) for name, values in state.items()}
    return rule.apply(replace(COMMIT, number=number, centre_state=arrays, worker_state=arrays))


def close(values, expected):
    np.testing.assert_allclose(values, expected, rtol=1e-6)


def test_downpour():
    close(step(Downpour()).centre, [8, 0])


def test_downpour_with_adagrad():
    update = step(DownpourAdagrad(rate=0.5), squares=[64, 7])
    close(update.centre_state["squares"], [100, 16])
    close(update.centre, [2 + 0.3, 3 - 0.375])


def test_agn():
    close(step(Agn()).centre, [4, 2])


def test_adag():
    update = step(Adag(gamma=0.5))  # divisors 1 / 0.5 + 1 and 4 / 0.5 + 1
    close(update.centre, [2 + 2 / 3, 3 - 1 / 9])
    close(update.scale, 2 / 9)


def test_dynsgd():
    update = step(DynSgd())
    close(update.centre, [3, 2.5])
    close(update.scale, 1 / 6)


def test_elastic():
    update = step(Elastic(alpha=0.2))
    close(update.centre, [3, 2.8])
    close(update.start, [6, 2.2])


def test_forecast():
    rule = Forecast(mu=0.25)
    update = step(rule, velocity=[10, -20])  # b = 0.5;  b**(1/4) = 0.8408964;  u = [5.75, -2.5]
    close(update.centre_state["velocity"], [9.846464, -17.442928])
    close(update.centre, [4.668308, 0.19463396])
    close(rule.pull(update.centre, update.centre_state, 4), [12.053156, -12.887562])


def test_gap_aware():
    rule = GapAware(rate=0.1, momentum=0.5, reach=2, decay=0.5)
    update = step(rule, number=1, squares=[1.5, 4.5], velocity=[2, 4])  # corrected means of squares: 25 and 9
    velocity = np.array([1 + 6 / (1 / 10 + 1), 2 - 3 / (2 / 6 + 1)])
    close(update.centre_state["velocity"], velocity)
    close(update.centre, [2, 3] + 0.1 * velocity)


def test_energy_matching():
    update = step(EnergyMatching(momentum=0.5, kappa=2), proxy=[-8, 5])  # m = [2, -0.5];  spare = [3, -1]
    close(update.centre, [5, 3])
    close(update.worker_state["proxy"], [2, -0.5])


def test_heloco():
    rule = HeLoCo(rate=1, momentum=0.5, keep=0.2, shrink=0.5, most=0.5, turn=1, kappa=3)  # trust is 1/2 throughout
    against, across, along = (step(rule, velocity=velocity) for velocity in ([-2, 1], [1, 2], [2, -1]))
    close(against.centre, [2 + 2.25 + 0.0625, 3 - 1.125 - 0.03125])  # a quarter of d is taken out
    close(
        across.centre_state["velocity"], np.array([0.5, 1]) + np.array([4.5, 1.5]) * 2**0.5 / 4
    )  # turned by 45 degrees
    close(along.centre_state["velocity"], [2.5, -1.25])
    close(rule.pull(along.centre, along.centre_state, 4) - along.centre, [1.25, -0.625])


def test_delayed_nesterov():
    rule, state = DelayedNesterov(rate=0.5, momentum=0.8), {"velocity": [5, 10], "buffer": [2, 7]}
    between, last = step(rule, 9, **state), step(rule, 11, **state)
    close(between.centre, [2.75, 2.625])
    close(between.centre_state["buffer"], [8, 4])
    close(last.centre, [2.75 + 0.4 * 6, 2.625 + 0.4 * 9])
    close(last.centre_state["buffer"], [0, 0])


def test_sparknet():
    close(weighted_mean([np.array([1.0]), np.array([9.0]), np.array([99.0])], [3, 1, 0]), [3])


def test_diloco():
    centre, velocity = OuterNesterov(rate=0.7, momentum=0.5).apply(np.array([1.0]), np.array([3.0]), np.array([8.0]))
    close(velocity, [6])
    close(centre, [1 + 0.7 * 5])


def test_moving_statistics_at_the_centre():
    close(step(RunningMean(), number=0).centre, [7, 2])
    close(step(RunningMean()).centre, [3.25, 2.75])
    close(step(RunningMean()).start, [7, 2])


def test_measures():
    assert measures.steps(12, 5) == 7
    assert measures.squared_distance(COMMIT.centre, COMMIT.start) == 5


RULES = [Downpour(), DownpourAdagrad(0.1), Agn(), Adag(1e-4), DynSgd(), Elastic(0.3), Forecast(0.5), RunningMean()]


def random_commit(rule, seed, workers, part=slice(None)):
    arrays = np.random.default_rng(seed).random((5, 12), np.float32)[:, part]
    arrays.flags.writeable = False  # a rule that wrote to its input would raise
    states = {
        kind: dict(zip(getattr(rule, kind), arrays[3:], strict=False)) for kind in ("centre_state", "worker_state")
    }
    return Commit(
        centre=arrays[0], start=arrays[1], end=arrays[2], staleness=3, number=7, workers=workers, window=5, **states
    )


@pytest.mark.parametrize(
    "rule", [*RULES, GapAware(), EnergyMatching(), DelayedNesterov()], ids=lambda r: type(r).__name__
)
@given(seed=st.integers(0, 999), workers=st.integers(1, 64), cut=st.integers(1, 11))
def test_a_rule_is_pure_keeps_the_type_and_does_not_care_where_shards_end(rule, seed, workers, cut):
    whole, left, right = (rule.apply(random_commit(rule, seed, workers, p)).centre for p in np.s_[:, :cut, cut:])
    assert whole.dtype == np.float32
    assert np.array_equal(whole, np.concatenate([left, right]))


@pytest.mark.parametrize("rule", RULES, ids=lambda r: type(r).__name__)
def test_a_centre_at_rest_stays_there(rule):
    at = np.array([0.1, -3.0], np.float32)
    commit = Commit(centre=at, start=at, end=at, workers=5, centre_state=dict.fromkeys(rule.centre_state, 0 * at))
    assert np.array_equal(rule.apply(commit).centre, at)


@given(st.integers(0, 999), st.lists(st.integers(1, 1000), min_size=2, max_size=7))
def test_a_mean_of_moving_statistics_is_exact_where_workers_agree_and_never_negative(seed, rows):
    arrays = np.random.default_rng(seed).random((len(rows), 8), np.float32) ** 20
    arrays[:, :4] = arrays[0, :4]
    mean = moving_mean(list(arrays), rows)
    assert np.array_equal(mean[:4], arrays[0, :4])
    assert (mean >= 0).all()


@pytest.mark.parametrize("mu", [0.5, 1.0])
@pytest.mark.parametrize("workers", [2, 3, 8, 64])
def test_with_overlap_forecast_lets_no_direction_of_a_quadratic_loss_grow(workers, mu):
    """A window goes that part of the way to the minimum, which is 0."""
    rule, part = Forecast(mu), np.array([0.01, 0.1, 0.5, 1.0])
    starts = np.random.default_rng(0).normal(size=(workers, len(part)))
    now = {"centre": np.zeros_like(part), "centre_state": {"velocity": np.zeros_like(part)}}
    seen = [now] * workers
    for worker in [*range(workers)] * 300:
        window = {"start": starts[worker].copy(), "end": starts[worker] * (1 - part), "workers": workers}
        starts[worker], update = rule.foresee(Commit(**seen[worker], **window)), rule.apply(Commit(**now, **window))
        seen[worker] = now = {"centre": update.centre, "centre_state": update.centre_state}
    assert abs(starts).max() < 0.2


def test_a_rule_may_see_whole_variables():
    class UnitSteps(Rule):
        whole_variables = True

        def apply(self, commit):
            return Update(commit.centre + commit.delta / np.linalg.norm(commit.delta))

    model, tiny = classifier(), ClusterOptions(shard_bytes=64)
    trained = trainers.Asynchronous(model, rule=UnitSteps(), num_workers=1, cluster=tiny).simulate(blobs())
    steps = map(np.subtract, trained.get_weights(), model.get_weights())
    assert list(map(np.linalg.norm, steps)) == pytest.approx([1] * 4)

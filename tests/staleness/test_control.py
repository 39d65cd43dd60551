"""The loop's parts, on made-up commits."""

import math

import numpy as np
import pytest

from distkeras.staleness import Commit, measures
from distkeras.staleness.control.gain import with_gain
from distkeras.staleness.control.pace import Pace
from distkeras.staleness.control.watch import Levels, Reading, Watch
from distkeras.staleness.downpour import Downpour, DownpourAdagrad
from distkeras.staleness.forecast import Forecast
from distkeras.staleness.state import WithAverage


def alarm(loss, workers=32, rounds=40, *, reach=8.0, noise=0.05, steady=True, seed=0, setting=lambda age: 0):
    """Watch a run whose loss is a function of the centre's age and of the window's place, both in rounds.

    Returns the round of the alarm, if there is one, and the round until which the centre counted as good.
    """
    random, watch = np.random.default_rng(seed), Watch(workers, 0, Levels(), is_steady=steady)
    for number in range(rounds * workers):
        began, place = max(number - workers + 1, 0), number // workers
        value = loss(began / workers, place) * random.lognormal(0, noise)
        if watch.see(Reading(began, value, 64, reach, place, setting(began / workers))):
            return number / workers, watch.good_until / workers
    return None, watch.good_until / workers


def learning(age, place=None):
    return 0.5 + 1.8 * math.exp(-age / 3)


def collapsing(age, place=None):
    return learning(age) * 1.8 ** max(age - 10, 0)


@pytest.mark.parametrize("steady", [True, False])
@pytest.mark.parametrize("workers", [16, 64])
def test_a_collapse_is_seen_within_three_rounds_and_dated_before_its_start(workers, steady):
    for seed in range(5):
        at, good = alarm(collapsing, workers, steady=steady, seed=seed)
        assert 11 < at < 14 and 8 <= good <= 10.5


@pytest.mark.parametrize("shift", [0, -1, -5])
def test_a_loss_that_is_negative_is_watched_too(shift):
    assert alarm(lambda age, place: learning(age) + shift, noise=0.01)[0] is None
    assert 11 < alarm(lambda age, place: collapsing(age) + shift, noise=0.01)[0] < 16


def test_noise_of_any_size_is_no_collapse_and_the_good_state_keeps_up():
    for seed in range(24):
        workers, noise = [2, 4, 16, 64][seed % 4], [0.02, 0.3, 1, 2][seed // 4 % 4]
        loss = learning if seed % 3 else lambda age, place: 1.0
        rounds = 4000 // workers
        at, good = alarm(loss, workers, rounds, noise=noise, seed=seed)
        assert at is None, seed
        assert (rounds - good) * workers <= 8 * max(workers, 16), seed


CHANGES = {
    "a jump": lambda age, place: learning(age) * (20 if place >= 12 else 1),
    "a drift": lambda age, place: learning(age) * 1.13**place,
    "one class after another": lambda age, place: 10 * 0.2 ** (place % 5),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("workers", [2, 8, 64])
def test_a_change_in_the_rows_is_no_collapse(change, workers):
    for seed in range(5):
        assert alarm(CHANGES[change], workers, steady=False, seed=seed)[0] is None


def test_a_collapse_after_a_change_in_the_rows_is_still_seen():
    def loss(age, place):
        return CHANGES["a jump"](age, place) * 1.8 ** max(age - 25, 0)

    at, good = alarm(loss, steady=False)
    assert 26 < at < 29 and 22 <= good <= 25.5


def test_a_late_worker_whose_rows_have_had_fewer_passes_is_no_collapse():
    watch = Watch(4, 0, Levels(), is_steady=True)
    places = [*(number // 3 for number in range(300)), *range(100)]
    assert not any(watch.see(Reading(at, learning(place / 10), 64, 3, place, 0)) for at, place in enumerate(places))


def test_a_loss_whose_weight_a_callback_raises_is_no_collapse():
    def weighted(age, place):
        return learning(age) * (1 + 2 * (age // 4.5))

    assert alarm(weighted)[0] is not None
    assert alarm(weighted, setting=lambda age: int(age // 4.5))[0] is None


def test_workers_that_are_together_no_bolder_than_one_are_left_alone_until_the_loss_is_far_above_the_first():
    assert alarm(lambda age, place: min(collapsing(age), 5), reach=0.9)[0] is None
    assert alarm(collapsing, reach=0.9)[0] is not None


def test_one_huge_loss_does_not_blind_the_watch():
    losses = iter([*[None] * 100, 1e30, *[None] * 2000])
    assert 11 < alarm(lambda age, place: next(losses) or collapsing(age))[0] < 14


def test_the_first_cut_is_mild_after_a_long_run_and_the_next_goes_to_a_safe_reach():
    early, late = Pace(), Pace()
    early.collapsed(reach=26, lasted=0.2)
    late.collapsed(reach=26, lasted=500)
    assert (early.gain, late.gain) == (pytest.approx(1 / 40), 0.5)
    late.collapsed(reach=13, lasted=3)
    assert late.gain == pytest.approx(1 / 40)


def test_the_gain_finds_the_edge_and_tries_beyond_it_ever_more_seldom():
    pace, failures = Pace(gain=0.02), []
    for round_ in range(20_000):
        failures += [round_] * (pace.gain > 0.2)
        pace.go_on(1, math.inf, is_worse=pace.gain > 0.2)
    assert 0.2 / 1.25**2 < pace.gain <= 0.2 and 5 <= len(failures) <= 12
    for _ in range(20_000):
        pace.go_on(1, math.inf, is_worse=False)
    assert pace.gain == 1


def test_the_gain_does_not_rise_at_the_end_of_a_run():
    pace = Pace(gain=0.1)
    pace.go_on(100, 5, is_worse=False)
    assert pace.gain == 0.1


def commit_of(rule):
    centre, start, end = np.float32([[1, 2], [0, 2], [2, -2]])
    state = {name: np.float32([0.5, 1]) for name in rule.centre_state}
    return Commit(centre=centre, start=start, end=end, workers=4, window=2, centre_state=state)


@pytest.mark.parametrize(
    "rule", [Downpour(), DownpourAdagrad(0.1), Forecast(0.5)], ids=lambda rule: type(rule).__name__
)
def test_a_gain_shortens_the_step_and_the_look_ahead_of_any_rule(rule):
    commit, gentler = commit_of(rule), with_gain(rule, 0.25)
    assert with_gain(rule, 1) is rule
    for call in (
        lambda each: each.apply(commit).centre,
        lambda each: each.pull(commit.centre, commit.centre_state, 4),
        lambda each: each.foresee(commit),
    ):
        np.testing.assert_allclose(call(gentler) - commit.centre, (call(rule) - commit.centre) / 4, atol=1e-6)
    assert gentler.apply(commit).scale == 0.25


def test_a_moving_average_follows_the_gentler_centre():
    rule = WithAverage(Downpour(), 1.0)  # so the average stays where it is
    commit = commit_of(rule)
    update = with_gain(rule, 0.25).apply(commit)
    [before], [after] = commit.centre_state.values(), update.centre_state.values()
    assert update.centre.tolist() == [1.5, 1] and (update.centre + after == commit.centre + before).all()


def test_the_reach_is_the_unforeseen_move_in_lengths_of_the_window():
    start = np.zeros(1000, np.float32)
    missed, own = measures.squared_lengths(start + 6, start, start + 2, stride=7)
    assert measures.reach(1e9, missed, own) == pytest.approx(3)
    assert measures.reach(own, missed, own) == 1
    assert math.isnan(measures.reach(1, 1, 0))


@pytest.mark.parametrize(
    ("mean", "noise", "commits"),
    [(lambda n: np.exp(-n / 50) - 0.03, 0.1, 1000), (lambda n: 0.8 * np.exp(-n / 2000) - 0.8, 0.05, 300)],
    ids=["a likelihood that settles just below zero", "a cosine, which begins at zero"],
)
def test_noise_around_zero_is_no_collapse(mean, noise, commits):
    def alarms(seed):
        chance, watch = np.random.default_rng(seed), Watch(8, 0, Levels(), is_steady=True)
        losses = (float(mean(n) + noise * chance.normal()) for n in range(commits))
        return any(watch.see(Reading(max(n - 7, 0), loss, 32, 2.0, n // 8, 0)) for n, loss in enumerate(losses))

    assert not sum(map(alarms, range(15)))

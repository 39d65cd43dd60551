"""Decides between trainers by their time to the target and by where they end, as far as the seeds allow.

Runs with the same seed share their validation rows and their order of rows, so two trainers are compared seed by seed,
with Student's paired test. That holds whatever their variances. The leader is picked after the fact, so all pairs of
trainers are tested, and Holm's method shares out the level among them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from statistics import NormalDist

import numpy as np

from distkeras.analysis.curves import Curve
from distkeras.history.history import COLLAPSE, History

# One in twenty is shared among two measures and two looks: the verdict may ask for more seeds, and is then read again.
_LEVEL = 0.05 / 4
_FEWEST_SEEDS, _SEEDS_TO_BEGIN_WITH, _MOST_SEEDS = 3, 5, 100
_POWER = NormalDist().inv_cdf(0.8)  # the seeds that are asked for show the observed lead four times in five
_COST_OF_A_MISS = 2  # a run that never reaches the target counts as this many times the longest run
_UNTIMED = "The times do not count, as the simulator gives a step the same time in models of any size."

Runs = Mapping[str, Sequence[Curve | None]]  # by trainer's name, a curve for each seed; None if that run diverged


@dataclass(frozen=True)
class Ranking:
    """The trainers by one measure.

    Attributes:
        costs: By trainer's name, a value for each seed. Lower is better.
        incomplete: The trainers that lack a value for some seed, and have a high cost in its place.
    """

    costs: Mapping[str, np.ndarray]
    incomplete: frozenset[str]

    @classmethod
    def of(cls, values: Mapping[str, Sequence[float]], in_place_of_nan: float) -> Ranking:
        """A missing value must cost every trainer the same, or equal ones would seem to differ."""
        costs = {name: np.where(np.isfinite(own), own, in_place_of_nan) for name, own in values.items()}
        return cls(costs, frozenset(name for name, own in values.items() if not np.isfinite(own).all()))

    @cached_property
    def order(self) -> list[str]:
        """The trainers that have every value, best first."""
        return sorted((name for name in self.costs if name not in self.incomplete), key=self.mean)

    @property
    def winner(self) -> str | None:
        """The trainer that beats every other."""
        return self.order[0] if self.order and not self.rivals(self.order[0]) else None

    def mean(self, name: str) -> float:
        return float(self.costs[name].mean())

    def beats(self, name: str, other: str) -> bool:
        return frozenset((name, other)) in self.told_apart and self.mean(name) < self.mean(other)

    def rivals(self, name: str) -> list[str]:
        """The trainers that it is not shown to beat."""
        return [other for other in self.costs if other != name and not self.beats(name, other)]

    @cached_property
    def told_apart(self) -> set[frozenset[str]]:
        """The pairs of trainers whose difference is more than chance."""
        seeds, told = len(next(iter(self.costs.values()))), set[frozenset[str]]()
        if seeds < _FEWEST_SEEDS:
            return told
        chances = sorted((self._chance(pair, seeds), pair) for pair in combinations(self.costs, 2))
        for chance, pair in chances:
            if chance > _LEVEL / (len(chances) - len(told)):
                break
            told.add(frozenset(pair))
        return told

    def seeds_needed(self) -> float:
        """How many seeds in all would make the leader the winner, if its lead is as it seems. Infinite if too many."""
        if not self.order:
            return math.inf
        leader, level = self.order[0], _LEVEL / (math.comb(len(self.costs), 2) - len(self.told_apart) or 1)
        if any(self.mean(rival) <= self.mean(leader) for rival in self.rivals(leader)):
            return math.inf
        for seeds in range(max(len(self.costs[leader]) + 1, _FEWEST_SEEDS), _MOST_SEEDS + 1):
            if all(self._chance((leader, rival), seeds, _POWER) <= level for rival in self.rivals(leader)):
                return seeds
        return math.inf

    def _chance(self, pair: tuple[str, str], seeds: int, margin: float = 0.0) -> float:
        """How often equal trainers would differ by as much over that many seeds. `margin` is taken off t."""
        first, second = (self.costs[name] for name in pair)
        differences = first - second
        spread = float(differences.std(ddof=1))
        if len(_gaps(differences)) < len(differences) - 1:
            # Differences tie where values are coarse, as an accuracy on few rows is. Their rounding hides some spread.
            spread = max(spread, min(_gaps(np.concatenate([first, second])), default=0) / math.sqrt(6))
        if not spread:
            return 1.0
        chance = student_tails(max(abs(differences.mean()) / spread * math.sqrt(seeds) - margin, 0), seeds - 1)
        # Between trainers that fail with half of all seeds, every failure goes to the same one this often.
        return chance if self.incomplete.isdisjoint(pair) else max(chance, 2 * 0.25**seeds)


def student_tails(t: float, degrees: int) -> float:
    """The probability that Student's t is further from zero than `t`. For whole degrees it is a finite sum."""
    angle = math.atan(t / math.sqrt(degrees))
    total, term = 0.0, math.cos(angle) ** (degrees % 2)
    for power in range(degrees % 2, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    within = math.sin(angle) * total
    return max(1 - ((angle + within) * 2 / math.pi if degrees % 2 else within), 0.0)


def _gaps(values: np.ndarray) -> list[float]:
    """The distances between neighbouring values that differ by more than rounding."""
    gaps = np.diff(np.sort(values))
    return gaps[gaps > 1e-4 * np.abs(values).max()].tolist()


def rankings(runs: Runs, target: float) -> tuple[Ranking, Ranking]:
    """By the seconds to the target, and by the final value. Some run must have a final value."""
    curves = [curve for own in runs.values() for curve in own if curve]
    sign = -1 if curves[0].higher_is_better else 1
    seconds = {name: [c.reaches(target)[0] if c else math.nan for c in own] for name, own in runs.items()}
    finals = {name: [sign * c.final if c else math.nan for c in own] for name, own in runs.items()}
    longest = max(curve.seconds[-1] for curve in curves)
    worst = max(sign * value for curve in curves for value in curve.values[[0, -1]] if math.isfinite(value))
    return Ranking.of(seconds, _COST_OF_A_MISS * longest), Ranking.of(finals, worst)


def verdict(runs: Runs, target: float, metric: str, *, times_count: bool = True) -> str:
    """Say what to use and why, or how many seeds would settle it. Then give the leaders' figures."""
    left = {name: own for name, own in runs.items() if any(curve and math.isfinite(curve.final) for curve in own)}
    if not left:
        return f"No run ends with a finite {metric}."
    speed, quality = rankings(left, target if times_count else math.nan)
    sign = -1 if next(filter(None, next(iter(left.values())))).higher_is_better else 1
    if len(left) > 1:
        choice = _choice(speed, quality) or _open_question(speed, quality)
    elif len(runs) > 1 and not quality.order:
        choice = _open_question(speed, quality)
    elif len(runs) > 1:
        choice = f"Use {next(iter(left))}: no other trainer has a run that ends with a finite {metric}."
    else:
        choice = f"{next(iter(left))} has no rival."
    times = _figures(speed, lambda seconds: f"{seconds:.3g} s")
    finals = _figures(quality, lambda cost: f"{sign * cost:.4g}")
    no_times = "No trainer reaches the target with every seed." if times_count else _UNTIMED
    sentences = [
        choice,
        f"Time to the target: {times}." if times else no_times,
        f"Final {metric}: {finals}." if finals else "",
    ]
    return " ".join(filter(None, sentences))


def control_sentences(name: str, histories: Sequence[History], statuses: Sequence[str]) -> list[str]:
    """Say which of a trainer's runs staleness control helped, which it did not save, and which collapsed without it."""

    def which(runs: Sequence[History]) -> str:
        if len(runs) == len(histories):
            return " with every seed" if len(runs) > 1 else ""
        return f" with seed{'s' if len(runs) > 1 else ''} {', '.join(str(run.seed) for run in runs)}"

    def went_back(runs: Sequence[History]) -> str:
        count = sum(run.num_interventions for run in runs)
        return f"went back {'once' if count == 1 else f'{count} times'}{' in all' if len(runs) > 1 else ''}"

    taken_back = [(run, status) for run, status in zip(histories, statuses, strict=True) if run.num_interventions]
    sentences = []
    if helped := [run for run, status in taken_back if status == "ok"]:
        sentences.append(
            f"Staleness control helped {name}{which(helped)}: it {went_back(helped)}, and its times include that."
        )
    if lost := [run for run, status in taken_back if status != "ok"]:
        sentences.append(f"Staleness control did not save {name}{which(lost)}, though it {went_back(lost)}.")
    if collapsed := [run for run in histories if run.seconds_of(COLLAPSE)]:
        sentences.append(f"Without staleness control, {name} collapsed{which(collapsed)}.")
    return sentences


def _choice(speed: Ranking, quality: Ranking) -> str | None:
    fastest, best = speed.winner, quality.winner
    if fastest and fastest == best:
        return f"Use {fastest}: it is first to the target and ends best, both by more than chance."
    if fastest:
        better = [name for name in quality.order if quality.beats(name, fastest)]
        if better:
            return (
                f"Use {fastest} to save time, or {better[0]} for a better model: {fastest} is first to the target and "
                f"{better[0]} ends better, both by more than chance."
            )
        return f"Use {fastest}: it is first to the target by more than chance, and no trainer is shown to end better."
    if best:
        faster = [name for name in speed.order if speed.beats(name, best)]
        if faster:
            return (
                f"Use {best} for the best model, or {faster[0]} to save time: {best} ends best and {faster[0]} is at "
                "the target sooner, both by more than chance."
            )
        return f"Use {best}: it ends best by more than chance, and no trainer is shown to reach the target sooner."
    return None


def _open_question(speed: Ranking, quality: Ranking) -> str:
    seeds = len(next(iter(speed.costs.values())))
    if not quality.order:
        return "Every trainer fails with some seed, so none can be advised."
    if seeds == 1:
        return f"Not settled: one seed cannot tell a lead from chance. Run {_SEEDS_TO_BEGIN_WITH} seeds."
    ranking = min((each for each in (speed, quality) if each.order), key=Ranking.seeds_needed)
    leader, needed = ranking.order[0], ranking.seeds_needed()
    feat = "is first to the target" if ranking is speed else "ends best"
    doubt = f"Not settled: {leader} {feat}, but {seeds} seeds cannot tell it from {_either(ranking.rivals(leader))}."
    if needed > _MOST_SEEDS:
        return f"{doubt} Even {_MOST_SEEDS} seeds are unlikely to, so {leader} will do."
    return f"{doubt} About {needed} seeds in all would settle it."


def _figures(ranking: Ranking, amount: Callable[[float], str]) -> str:
    return ", then ".join(f"{amount(ranking.mean(name))} for {name}" for name in ranking.order[:2])


def _either(names: Iterable[str]) -> str:
    listed = list(names)
    return " or ".join(listed) if len(listed) <= 4 else f"{len(listed)} others"

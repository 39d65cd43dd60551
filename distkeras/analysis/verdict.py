"""What a comparison shows, in words."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

_ENOUGH_SEEDS = 3  # by chance alone, three runs all beat three others once in twenty times

Samples = Mapping[str, Sequence[float]]  # by trainer's name, a value for each seed


def verdict(seconds: Samples, finals: Samples, statuses: Mapping[str, str], metric: str, higher: bool) -> str:
    """A trainer that lacks a time or a final value for some seed is left out of that ranking."""
    seconds, finals = _complete(seconds), _complete(finals)
    sentences = [
        _ranked(seconds, "is first to the target", "in {:.3g} s".format, higher=False)
        if seconds
        else "No trainer reaches the target with every seed.",
        _ranked(finals, "ends best", lambda value: f"at {metric} {value:.4g}", higher=higher) if finals else "",
        *(f"{name}: {status}." for name, status in statuses.items() if status != "ok"),
    ]
    return " ".join(filter(None, sentences))


def _complete(samples: Samples) -> Samples:
    return {name: own for name, own in samples.items() if all(map(math.isfinite, own))}


def _ranked(samples: Samples, feat: str, amount: Callable[[float], str], *, higher: bool) -> str:
    first, *others = sorted(samples, key=lambda name: fmean(samples[name]), reverse=higher)
    sentence = f"{first} {feat}, {amount(fmean(samples[first]))}"
    if not others:
        return f"{sentence}, and has no rival."
    sentence += f"; next is {others[0]}, {amount(fmean(samples[others[0]]))}."
    if (seeds := len(samples[first])) < _ENOUGH_SEEDS:
        return f"{sentence} {seeds} seed{'s' * (seeds > 1)} cannot tell them apart: use {_ENOUGH_SEEDS} or more."
    own = samples[first]
    close = [name for name in others if min(own) <= max(samples[name]) and min(samples[name]) <= max(own)]
    if close:
        return f"{sentence} The seeds cannot tell it from {' or '.join(close)}."
    return f"{sentence} The seeds tell it apart: its worst run beats every other trainer's best."

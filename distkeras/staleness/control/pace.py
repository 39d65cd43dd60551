"""Chooses the gain: it falls at once after a collapse, and rises slowly while the loss allows."""

from __future__ import annotations

from dataclasses import dataclass

SAFE_REACH = 0.65  # to which a collapse brings the reach down
MOST_STRIKES = 4
_LASTING_ROUNDS = 16  # the rounds that a run lasts, times the factor by which its gain is too high
_RISE = 1.25
_QUIET_ROUNDS, _LATER_ROUNDS = 24, 8  # before each of the first two rises in a row, and before later ones


@dataclass
class Pace:
    """Times are in rounds. A gain near one that has failed is tried only after `patience`, which each failure doubles.

    So the failures of a run grow only with the logarithm of its length.
    """

    gain: float = 1.0
    strikes: int = 0  # collapses since the gain last rose
    failed: float = 1.0  # the last gain at which the loss rose
    patience: float = _QUIET_ROUNDS
    quiet: float = 0.0  # since the gain changed, or the loss was worse than its best
    rises: int = 0  # since the gain last fell. 0 again once the full gain has proved calm

    @property
    def is_wary(self) -> bool:
        """Whether the run has collapsed, and has yet to show that it bears the full gain."""
        return self.gain < 1 or self.rises > 0

    def collapsed(self, reach: float, lasted: float) -> None:
        """A run that has `lasted` many rounds was only a little too bold, so it first gets a milder cut."""
        to_safety, mild = reach / SAFE_REACH, _LASTING_ROUNDS / max(lasted - 0.5, 1e-9)
        self._fall(max(4, to_safety) if self.strikes else max(2, min(to_safety, mild)))
        self.strikes += 1

    def go_on(self, rounds: float, rounds_left: float, *, is_worse: bool) -> None:
        """The gain does not rise so late that the run could end before the loss shows the result."""
        if is_worse and self.rises:
            self._fall(_RISE**2)  # at the gain before the rise, the swings that it has begun would hardly die down
        self.quiet = 0.0 if is_worse else self.quiet + rounds
        is_near_failed = self.gain < self.failed <= self.gain * _RISE**2
        wait = self.patience if is_near_failed else _QUIET_ROUNDS if self.rises < 2 else _LATER_ROUNDS
        if self.quiet >= wait and rounds_left >= _QUIET_ROUNDS:
            self.rises, self.gain = self.rises + 1 if self.gain < 1 else 0, min(self.gain * _RISE, 1.0)
            self.quiet, self.strikes = 0.0, 0

    def _fall(self, by: float) -> None:
        self.failed, self.gain = self.gain, self.gain / by
        self.patience, self.quiet, self.rises = 2 * self.patience, 0.0, 0

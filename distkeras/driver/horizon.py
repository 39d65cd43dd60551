"""How far asynchronous workers may get ahead of the driver. Each mark that they pass leaves it a model to hold."""

from __future__ import annotations

_MODELS_BYTES = 2**26
_MARKS = 2, 256  # at least, and at most
_COMMITS = 100_000  # whose records may wait, where marks are far apart


class Horizon:
    """`rows` is how many the centre may have had when a worker begins a window."""

    def __init__(self, position: int, mark_rows: int, model_bytes: int, workers: int, window_rows: int) -> None:
        marks = min(max(_MODELS_BYTES // model_bytes, _MARKS[0]), _MARKS[1])
        self.span = min(marks * mark_rows, _COMMITS * window_rows) + 2 * workers * window_rows
        self.rows = position + self.span

    def move(self, position: int, heard_of: int) -> bool:
        """Given the rows that the driver has followed and those that it knows of. Returns whether it has moved.

        It stays while the driver is far behind. The workers then come to rest, and answer questions at once rather
        than once a window, so the driver catches up in one go.
        """
        is_near, is_worth_telling = heard_of - position <= self.span // 2, position + self.span * 3 // 4 >= self.rows
        if is_near and is_worth_telling:
            self.rows = position + self.span
        return is_near and is_worth_telling

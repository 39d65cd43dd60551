"""Reads numbers that are stored as decimals, or as text, as `spark.read.csv` leaves them."""

from __future__ import annotations

import re
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_NUMBER = r"^-?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"
_INTEGER = r"^-?\d{1,19}(\.0*)?$"
_LARGEST_EXACT = 2**53


def parse(texts: pa.Array, *, whole: bool) -> tuple[np.ndarray, np.ndarray]:
    """The values, as int64 if `whole`, and which texts are not such a number. "true" is 1 and "false" is 0."""
    clean = pc.utf8_lower(pc.utf8_trim_whitespace(texts.fill_null("")))
    for pattern, replacement in ((r"^\+([\d.])", r"\1"), ("^\u2212", "-"), ("^true$", "1"), ("^false$", "0")):
        clean = pc.replace_substring_regex(clean, pattern, replacement)
    is_number = pc.match_substring_regex(clean, _NUMBER)
    values = pc.if_else(is_number, clean, "0").cast(pa.float64()).to_numpy()
    bad = ~is_number.to_numpy(zero_copy_only=False)
    if not whole:
        return values, bad
    small = (np.abs(values) < _LARGEST_EXACT) & (values == np.round(values))
    exact = np.where(small, values, 0).astype(np.int64)
    for row in np.flatnonzero(~small):  # 64-bit ids, which a float would round
        text = clean[row].as_py()
        if re.match(_INTEGER, text) and _is_int64(number := Decimal(text)):
            exact[row] = int(number)
        else:
            bad[row] = True
    return exact, bad


def from_decimals(decimals: pa.Array, *, whole: bool) -> tuple[np.ndarray, np.ndarray]:
    """The values, as int64 if `whole`, and which are no such number. A null is 0."""
    bad = np.zeros(len(decimals), bool)
    if not whole:  # through text, because Arrow's own cast does not always give the nearest float
        return decimals.cast(pa.string()).cast(pa.float64()).fill_null(0).to_numpy(), bad
    with suppress(pa.ArrowInvalid):
        return decimals.cast(pa.int64()).fill_null(0).to_numpy(), bad
    values = np.zeros(len(decimals), np.int64)
    for row, number in enumerate(decimals.to_pylist()):
        if number is not None and _is_int64(number):
            values[row] = int(number)
        else:
            bad[row] = number is not None
    return values, bad


def _is_int64(number: Decimal) -> bool:
    return -(2**63) <= number < 2**63 and number == int(number)


def why_not(text: str | None, *, whole: bool) -> str:
    """What is wrong with a text that `parse` refused."""
    if text is None or not text.strip():
        return "an empty cell"
    if re.fullmatch(r"\s*[+-]?[\d. ]*\d,[\d,.]+([eE][+-]?\d+)?\s*", text):
        return (
            f"{text!r}, whose comma may be a decimal comma or a thousands separator "
            "(`regexp_replace` can turn it into a point, or remove it)"
        )
    return f"the text {text[:40]!r}, which is not a {'whole number' if whole else 'number'}"

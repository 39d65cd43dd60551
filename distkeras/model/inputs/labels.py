"""What a loss expects of its labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from distkeras.model.inspection import is_from_keras


class Labels(Enum):
    INDICES = auto()
    ONE_HOT = auto()
    BINARY = auto()
    OTHER = auto()


_BY_NAME = {
    **dict.fromkeys(["sparsecategoricalcrossentropy", "scce"], Labels.INDICES),
    **dict.fromkeys(
        ["categoricalcrossentropy", "cce", "categoricalfocalcrossentropy", "categoricalhinge"], Labels.ONE_HOT
    ),
    **dict.fromkeys(["binarycrossentropy", "bce", "binaryfocalcrossentropy"], Labels.BINARY),
}


@dataclass(frozen=True)
class LossTraits:
    labels: Labels = Labels.OTHER
    from_logits: bool = False
    ignored_class: int | None = None


def traits_by_output(loss: Any, names: Sequence[str]) -> dict[str, LossTraits]:
    """`loss` is as `compile` takes it: one for all outputs, a list or a dict."""
    if isinstance(loss, Mapping):
        return {name: _traits(loss.get(name)) for name in names}
    listed = loss if isinstance(loss, list | tuple) and len(loss) == len(names) else [loss] * len(names)
    return dict(zip(names, map(_traits, listed), strict=True))


def _traits(loss: Any) -> LossTraits:
    if not (isinstance(loss, str) or is_from_keras(loss)):
        return LossTraits()
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    config = loss.get_config() if hasattr(loss, "get_config") else {}
    if config.get("axis", -1) != -1:
        return LossTraits()
    labels = _BY_NAME.get(name.lower().replace("_", ""), Labels.OTHER)
    return LossTraits(labels, config.get("from_logits", False), config.get("ignore_class"))

"""Brings a user's trainer class, which a stage holds by value, up to this release's options."""

from __future__ import annotations

import inspect
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from typing import Any


def add_new_options(kind: type) -> None:
    """A stored dataclass has the fields and the `__init__` that it inherited when it was saved. Make those anew."""
    for each in reversed(kind.__mro__):
        if any(_field_names(base) - _field_names(each) for base in each.__bases__):
            _make_anew(each)


def _field_names(kind: type) -> set[str]:
    return {option.name for option in fields(kind)} if is_dataclass(kind) else set()


def _make_anew(kind: Any) -> None:
    own = [option for option in fields(kind) if option.name in inspect.get_annotations(kind)]
    kind.__annotations__ = {option.name: option.type for option in own}
    for option in own:
        setattr(kind, option.name, _declared(option))
    is_generated = "__init__" in vars(kind) and kind.__init__.__code__.co_filename == "<string>"
    if is_generated:
        del kind.__init__
    dataclass(init=is_generated, eq=False, repr=False)(kind)


def _declared(option: Field[Any]) -> Any:
    """A stored field holds copies of `MISSING`, which `dataclass` would take for values."""
    given = {name: getattr(option, name) for name in ("default", "default_factory", "init", "kw_only")}
    return field(**{name: value for name, value in given.items() if not isinstance(value, type(MISSING))})

"""What a function or a class can reach without being given it: its closure, its globals and so on."""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import keras

from distkeras.model.inspection import is_from_keras

_PLAIN = {str, bytes, int, float, bool, type(None)}


def reachable(code: types.FunctionType | type) -> Iterator[Any]:
    """Yield all that the code can reach, through its own module and code that cannot be imported, but not libraries."""
    home, seen, pending = code.__module__, set(), [code]

    def is_followed(thing: Any) -> bool:
        is_local = "<locals>" in getattr(thing, "__qualname__", "")
        return not is_from_keras(thing) and (thing.__module__ in (home, "__main__") or is_local)

    while pending:
        thing: Any = pending.pop()
        if type(thing) in _PLAIN or id(thing) in seen:
            continue
        seen.add(id(thing))
        yield thing
        if isinstance(thing, keras.Layer | keras.Metric | keras.Optimizer):
            continue  # it is pickled in its own right
        if isinstance(thing, types.FunctionType):
            pending += _enclosed(thing)
            if is_followed(thing):
                pending += _globals_read(thing)
        elif isinstance(thing, type):
            if is_followed(thing):
                pending += [*vars(thing).values(), *thing.__bases__]
        else:
            pending += parts_of(thing)
            if is_followed(type(thing)) or isinstance(thing, types.SimpleNamespace):
                pending += [type(thing), *getattr(thing, "__dict__", {}).values()]


def read_through_modules(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield names such as `settings.BETA` with their values. A module travels by name, so an executor has its own."""
    for module in _globals_read(function):
        if isinstance(module, types.ModuleType):
            names = _names(function.__code__) & vars(module).keys()
            yield from ((f"{module.__name__}.{name}", vars(module)[name]) for name in names)


def _enclosed(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents
    yield from (function.__defaults__, function.__kwdefaults__)


def _globals_read(function: types.FunctionType) -> list[Any]:
    return [function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__]


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def parts_of(thing: Any) -> list[Any]:
    if isinstance(thing, list | tuple | set | dict):
        return list(thing.values() if isinstance(thing, Mapping) else thing)
    if isinstance(thing, types.MethodType):
        return [thing.__self__, thing.__func__]
    if isinstance(thing, partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, property):
        return [thing.fget, thing.fset]
    if isinstance(thing, types.ModuleType):
        return []
    with suppress(AttributeError):  # a static method, or a function that a backend compiles
        return [object.__getattribute__(thing, "__wrapped__")]
    return []

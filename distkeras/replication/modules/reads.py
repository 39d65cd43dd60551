"""Finds the values that code reads from the user's modules: globals, attributes of modules and classes, defaults."""

from __future__ import annotations

import enum
import importlib.util
import sys
import types
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import keras

from distkeras.replication import closures
from distkeras.replication.closures import ModuleView, is_installed, is_users, uses_of

_FUNCTIONS_OF_A_PACKAGE = 500  # an installed package of which a model reaches more is a library
_ONLY_BEFORE_A_STEP = ("__init__", "build", "get_config", "from_config")  # of a layer, which travels ready made


@dataclass(frozen=True)
class Address:
    """Where a value is, in any process."""

    module: str
    holder: str  # the qualified name of a class or a function in that module, or "" for the module itself
    name: str

    def __str__(self) -> str:
        return ".".join(filter(None, (self.module, self.holder, self.name)))

    def find_holder(self) -> Any:
        """None if this process has not loaded it."""
        holder = sys.modules.get(self.module)
        for name in filter(None, self.holder.split(".")):
            holder = getattr(holder, name, None)
        return holder


@dataclass
class Reads:
    """What some pickled code reads from modules that an executor will import for itself."""

    values: dict[Address, Any] = field(default_factory=dict)  # in the order in which they were reached
    rebound: set[Address] = field(default_factory=set)  # the globals that this code assigns to
    caching: set[Address] = field(default_factory=set)  # functions in a wrapper, such as `tf.function` or `cache`
    imports: set[str] = field(default_factory=set)  # modules that loading the pickle may not import
    modules: set[str] = field(default_factory=set)  # of all the user's code in it, also of what travels by value
    names: set[str] = field(default_factory=set)  # of the attributes that it uses, and its strings


def reads_of(code: Iterable[Any]) -> Reads:
    """`code` has the functions, classes and modules that a pickle holds, by value or by name."""
    return _Search(code).run()


def is_importable(thing: Any) -> bool:
    """Whether pickle finds a function or a class by its name, in a module that an executor can have."""
    module, name = getattr(thing, "__module__", None), getattr(thing, "__qualname__", None)
    return bool(module and name and module != "__main__") and Address(str(module), str(name), "").find_holder() is thing


class _Search:
    def __init__(self, code: Iterable[Any]) -> None:
        self._reads, self._seen = Reads(), dict[int, Any]()
        self._pending: deque[tuple[Any, str]] = deque()  # each with the module from which it was reached
        self._holders: list[Any] = []  # modules and classes, whose attributes count once the code names them
        self._taken: set[tuple[int, str]] = set()
        self._functions: Counter[str] = Counter()
        for thing in code:
            if isinstance(thing, types.ModuleType | ModuleView) or is_importable(thing):
                self._pending.append((thing, ""))
            elif is_users(thing.__module__):  # it travels by value, so all that it refers to is in `code` too
                self._reads.modules.add(thing.__module__)
                if isinstance(thing, types.FunctionType):
                    self._note_names(thing)

    def run(self) -> Reads:
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            for holder in self._holders:
                self._take_attributes(holder)
        libraries = {package for package, count in self._functions.items() if count > _FUNCTIONS_OF_A_PACKAGE}
        values = self._reads.values
        self._reads.values = {at: value for at, value in values.items() if _package(at.module) not in libraries}
        return self._reads

    def _visit(self, thing: Any, origin: str) -> None:
        if closures.is_plain(thing) or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        if isinstance(thing, ModuleView):
            self._taken |= {(id(thing.__viewed__), name) for name in vars(thing)}
            self._pending.append((thing.__viewed__, origin))
        elif isinstance(thing, types.ModuleType):
            if _is_followed(thing.__name__, origin) and thing.__name__ != "__main__":
                self._holders.append(thing)
                if not origin:  # the copy may get a view of it, which imports it only when it is used
                    self._reads.imports.add(thing.__name__)
        elif isinstance(thing, types.FunctionType):
            self._pending += ((each, origin) for each in closures.enclosed(thing))  # a decorator may be a library's
            if _is_followed(module := thing.__globals__.get("__name__"), origin):
                self._visit_function(thing, str(module))
        elif isinstance(thing, type):
            if _is_followed(thing.__module__, origin):
                self._reads.modules.add(thing.__module__)
                self._holders.append(thing)
                self._pending += ((base, thing.__module__) for base in thing.__bases__)
        elif not isinstance(thing, closures.STATEFUL):  # which is pickled in its own right
            self._pending += ((each, origin) for each in closures.inside(thing, is_users(type(thing).__module__)))

    def _visit_function(self, function: types.FunctionType, module: str) -> None:
        if is_installed(module):
            self._functions[_package(module)] += 1
            if self._functions[_package(module)] > _FUNCTIONS_OF_A_PACKAGE:
                return
        self._reads.modules.add(module)
        self._note_names(function)
        uses, space = uses_of(function.__code__), function.__globals__
        is_imported = module != "__main__" and getattr(sys.modules.get(module), "__dict__", None) is space
        for name in uses.loaded:
            if name in space:
                self._take(Address(module, "", name) if is_imported else None, space[name], module)
        self._reads.rebound |= {Address(module, "", name) for name in uses.stored}
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name) and is_importable(function):
                self._reads.values[Address(function.__module__, function.__qualname__, name)] = getattr(function, name)

    def _note_names(self, function: types.FunctionType) -> None:
        self._reads.names |= uses_of(function.__code__).names
        home = function.__globals__.get("__name__") or ""
        for name in _imported_by(function):
            if is_users(name) and (not is_installed(name) or _package(name) == _package(home)):
                self._reads.imports.add(name)
                self._pending.append((sys.modules[name], home))

    def _take_attributes(self, holder: Any) -> None:
        is_class = isinstance(holder, type)
        module, path = (holder.__module__, holder.__qualname__) if is_class else (holder.__name__, "")
        takes_values = not is_class or (is_importable(holder) and not issubclass(holder, enum.Enum))
        for name, value in list(vars(holder).items()):
            if (id(holder), name) not in self._taken and self._is_used(holder, name, value):
                self._taken.add((id(holder), name))
                is_descriptor = is_class and hasattr(type(value), "__get__")
                is_sent = takes_values and (isinstance(value, types.FunctionType) or not is_descriptor)
                self._take(Address(module, path, name) if is_sent else None, value, module)

    def _is_used(self, holder: Any, name: str, value: Any) -> bool:
        if not isinstance(holder, type):
            return name in self._reads.names
        if not hasattr(type(value), "__get__"):  # data, which a library's base class may read too
            return not name.startswith(("__", "_abc_"))
        if issubclass(holder, keras.Layer) and name in _ONLY_BEFORE_A_STEP:
            return False
        is_called_by_library = any(name in vars(base) for base in holder.__mro__ if not is_users(base.__module__))
        return name in self._reads.names or name.startswith("__") or is_called_by_library

    def _take(self, address: Address | None, value: Any, origin: str) -> None:
        self._pending.append((value, origin))
        if not address or address.name.startswith("__"):
            return
        if not _is_defined_at(address, value):
            self._reads.values[address] = value
        elif not isinstance(value, types.FunctionType | type):
            self._reads.caching.add(address)


def _is_defined_at(address: Address, value: Any) -> bool:
    """Whether it is the function or the class that the module's source puts there, perhaps in a wrapper."""
    place = address.module, f"{address.holder}.{address.name}".lstrip(".")
    is_code = isinstance(value, types.FunctionType | type) or (callable(value) and hasattr(value, "__wrapped__"))
    return is_code and (getattr(value, "__module__", None), getattr(value, "__qualname__", None)) == place


def _is_followed(module: str | None, origin: str) -> bool:
    """An installed package is followed only within itself: what else it uses is a library."""
    return is_users(module) and (not is_installed(origin) or _package(origin) == _package(str(module)))


def _package(module: str) -> str:
    return module.partition(".")[0]


def _imported_by(function: types.FunctionType) -> Iterator[str]:
    """The loaded modules that the function's own import statements name."""
    for name in uses_of(function.__code__).imports:
        with suppress(ImportError, ValueError):
            whole = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
            yield from (each for each in (whole, _package(whole)) if each in sys.modules)

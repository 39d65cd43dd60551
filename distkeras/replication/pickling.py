"""Pickles live Keras objects, with every attribute that they have.

Keras's objects are first written hollow, and their attributes follow in later pickles of the same stream. So a graph
of any depth takes no recursion. Arrays and long lists stay outside the stream, which alone holds code. The
stream begins with a list that says which of those buffers were read-only, as a large weight's is. They are not copied.

Code that can be imported travels by its name. The values that it reads from the user's modules go with it.
"""

from __future__ import annotations

import importlib
import io
import operator
import pickle
import sys
import threading
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import keras
import msgspec
from pyspark import cloudpickle

from distkeras import backends
from distkeras.arrays import release_spilled
from distkeras.embeddings.versions import Version
from distkeras.errors import ModelError
from distkeras.model.inspection import is_from_keras, overrides
from distkeras.replication import closures, internals
from distkeras.replication.modules.reads import Address, Reads, reads_of
from distkeras.replication.modules.values import ModuleValues, Packed

lock = threading.RLock()  # a check changes the caller's model for a moment, and Spark ML fits folds in threads
_LONG_LIST = 1000
_CACHED: Any = type(cache(int))  # of a function under `functools.cache`
_LIVE = "live"  # in place of an owner: the entry has values of modules that hold a variable or a layer
Changes = Sequence[tuple[Any, dict[str, Any]]]
Views = dict[str, dict[str, Any]]  # by module: the attributes that hold a variable or a layer


@dataclass(frozen=True)
class OwnCode:
    """Describes the user's own code in a pickle."""

    modules: Sequence[str]
    names: Sequence[str]  # of the attributes that it uses, and its strings
    unsent: Sequence[str]  # the values that it reads from modules, and that cannot go with it


@dataclass(frozen=True)
class Pickled:
    stream: bytes
    buffers: Sequence[Any]
    shared: Sequence[Any] = ()  # objects of this process that the copy is to use as they are
    contents: Sequence[Any] = ()  # the Keras objects and the variables that were pickled
    own_code: OwnCode | None = None  # only if it was pickled `with_modules`


class _Unsendable(Exception):
    """Pickling an object's attributes has failed. The arguments are the object and those attributes."""


class _NeedsViews(Exception):
    """A module was pickled by its name, and has since been found to hold a variable. The argument is the `Views`."""


def dump(
    thing: Any,
    shares: Callable[[Any], bool] | None = None,
    *,
    values: bool = True,
    with_modules: bool = False,
    changes: Changes = (),
) -> Pickled:
    """Code that reaches a variable or a layer goes by value, so that the copy's code reaches the copy's.

    Args:
        shares: For a copy in this process: the variables and layers that it may have in common with the original.
            It then also has in common all code that reaches no others.
        values: False if only the `contents` are wanted.
        with_modules: For an executor: add the values that the code reads from the user's modules.
        changes: Keras objects, each with attributes that its copy is to have in place of its own.
    """
    remade: dict[int, list[str]] = defaultdict(list)
    views: Views = {}
    with lock:
        while True:
            pickler = _Pickler(shares, values, remade, views, changes)
            try:
                return pickler.dump_all(thing, with_modules)
            except _NeedsViews as need:
                (views,) = need.args
            except _Unsendable as failure:
                owner, attributes = failure.args
                failing = [name for name, value in attributes.items() if not _can_dump(value, shares)]
                if not failing or id(owner) in remade or not _has_config(owner):
                    name = getattr(owner, "name", type(owner).__name__)
                    raise _refusal(f"Attribute {failing} of {name!r}", failure.__cause__) from failure.__cause__
                remade[id(owner)] = failing
            except Exception as error:
                raise _refusal("The model, `preprocess`, `augment` or the rule", error) from error


def load(pickled: Pickled) -> tuple[Any, list[Any]]:
    """Returns the copy, and the copies of the `contents`. In a Spark task, the modules take the sender's values."""
    unpickler = _Unpickler(pickled)
    thing, hollow, remade, live = unpickler.load(), [], [], dict[Address, Any]()
    while (entry := unpickler.load())[0] is not None:
        owner, attributes, config = entry
        if isinstance(owner, str):
            live |= attributes
            continue
        if _overrides_state(owner) and hasattr(type(owner), "__setstate__"):
            owner.__setstate__(attributes)
        else:
            vars(owner).update(attributes)
        hollow.append(owner)
        if config:
            remade.append((owner, *config))
    internals.revive(hollow, backends.load().objects.revive)
    _, contents, of_modules = entry
    if of_modules:
        of_modules.adopt(live, _pack, lambda packed: load(Pickled(*packed))[0])
    for owner, names, config, build_config in remade:
        _remake(owner, names, config, build_config)
    return thing, contents


def dumps(thing: Any) -> bytes:
    """Pickle for an executor, to one string of bytes. That copies the arrays, so use it where they are small."""
    pickled = dump(thing, with_modules=True)
    return msgspec.msgpack.encode([pickled.stream, *pickled.buffers])


def loads(data: bytes) -> Any:
    stream, *buffers = msgspec.msgpack.decode(data)
    return load(Pickled(stream, buffers))[0]


def _pack(value: Any) -> Packed:
    """Pickle one value of a module by itself."""
    try:
        pickled = _Pickler(None, True, {}, {}).dump_alone(value)
    except Exception as error:  # the user's objects may raise anything
        raise _refusal("A module's value", error) from error
    return pickled.stream, pickled.buffers


def _is_imported(module: types.ModuleType) -> bool:
    return sys.modules.get(module.__name__) is module


def _overrides_state(thing: Any) -> bool:
    return type(thing).__getstate__ is not object.__getstate__ and overrides(type(thing), "__getstate__")


class _Pickler(cloudpickle.Pickler):
    def __init__(
        self,
        shares: Callable[[Any], bool] | None,
        values: bool,
        remade: dict[int, list[str]],
        views: Views,
        changes: Changes = (),
    ) -> None:
        self._stream = io.BytesIO()
        self._buffers: list[memoryview] = []
        super().__init__(self._stream, 5, lambda buffer: self._buffers.append(buffer.raw()))
        self._shares, self._values, self._remade, self._objects = shares, values, remade, backends.load().objects
        self._changes = {id(owner): attributes for owner, attributes in changes}
        self._swapped = {  # a layer may also hold the backend's own variable
            id(internals.storage_of(owner)): new
            for owner, attributes in changes
            if self._objects.is_variable(new := internals.storage_in(attributes))
        }
        self._shared: list[Any] = []
        self._hollow: list[Any] = []
        self._others: list[Any] = []
        self._filled, self._views = 0, views
        self._code: list[Any] = []  # the functions, classes and modules that have been met
        self._reaching: dict[int, tuple[Any, bool]] = {}

    def dump_all(self, thing: Any, with_modules: bool) -> Pickled:
        self._dump_whole(thing)
        live: dict[Address, Any] = {}
        while more := self._live_among(reads := reads_of(self._code), live):
            live |= more
            self._dump_whole((_LIVE, more, None))
        if (views := self._views_for(reads, live)).keys() - self._views.keys():
            raise _NeedsViews(self._views | views)
        if not with_modules:
            return self._ended(None, None)
        of_modules = ModuleValues.of(reads, live, _pack)
        own_code = OwnCode(sorted(reads.modules), sorted(reads.names), list(map(str, of_modules.unsent)))
        return self._ended(of_modules, own_code if reads.modules else None)

    def dump_alone(self, thing: Any) -> Pickled:
        self._dump_whole(thing)
        return self._ended(None, None)

    def _dump_whole(self, thing: Any) -> None:
        self.dump(thing)
        while self._filled < len(self._hollow):  # which grows meanwhile
            owner, self._filled = self._hollow[self._filled], self._filled + 1
            attributes, names = self._attributes(owner), self._remade.get(id(owner), ())
            try:
                config: Any = names and (names, owner.get_config(), getattr(owner, "get_build_config", dict)())
                self.dump((owner, {name: value for name, value in attributes.items() if name not in names}, config))
            except Exception as error:
                raise _Unsendable(owner, attributes) from error

    def _ended(self, of_modules: ModuleValues | None, own_code: OwnCode | None) -> Pickled:
        stored = {id(internals.storage_of(each)) for each in self._hollow if isinstance(each, keras.Variable)}
        contents = [*self._hollow, *(each for each in self._others if id(each) not in stored)]
        self.dump((None, contents, of_modules))
        stream = pickle.dumps([buffer.readonly for buffer in self._buffers]) + self._stream.getvalue()
        return Pickled(stream, self._buffers, self._shared, contents, own_code)

    def _live_among(self, reads: Reads, known: dict[Address, Any]) -> dict[Address, Any]:
        """The further values that hold a variable or a layer. They must be in the same pickle as the model."""
        values = {address: value for address, value in reads.values.items() if address not in known}
        return {at: value for at, value in values.items() if self._reaches(value) and _can_dump(value, self._shares)}

    def _views_for(self, reads: Reads, live: dict[Address, Any]) -> Views:
        """What the copy's code is to find in the modules through which it reads, as in `settings.BETA`."""
        views: Views = defaultdict(dict)
        attributes = [(at, value) for at, value in reads.values.items() if not at.holder]
        for address, value in attributes:
            if address in live:
                views[address.module][address.name] = value
        for address, value in reversed(attributes):  # a package, after the module inside it
            if isinstance(value, types.ModuleType) and value.__name__ in views:
                views[address.module][address.name] = value
        met = {each.__name__ for each in self._code if isinstance(each, types.ModuleType)}
        return dict(views) if met & views.keys() else {}

    def persistent_id(self, thing: Any) -> Any:
        if type(thing) is list and len(thing) > _LONG_LIST and set(map(type, thing)) <= {str, bytes, int, float}:
            with suppress(OverflowError, UnicodeError):  # a vocabulary
                return pickle.PickleBuffer(msgspec.msgpack.encode(thing))
        elif self._shares and self._is_shared(thing):
            self._shared.append(thing)
            return len(self._shared) - 1
        return None

    def reducer_override(self, thing: Any) -> Any:
        self._note_code(thing)
        if id(thing) in self._swapped:
            return operator.getitem, ([self._swapped[id(thing)]], 0)
        if isinstance(thing, types.ModuleType) and thing.__name__ in self._views:
            return closures.ModuleView, (thing.__name__,), self._views[thing.__name__]
        if isinstance(thing, types.ModuleType) and type(thing) is not types.ModuleType and _is_imported(thing):
            return importlib.import_module, (thing.__name__,)  # such as `torch.ops`, which cloudpickle does not know
        if isinstance(thing, types.FunctionType):
            return internals.reduce_function(self, thing) if self._reaches(thing) else super().reducer_override(thing)
        if isinstance(thing, type):
            if self._reaches(thing):
                return internals.reduce_as_new_class(thing)
            return internals.sparing_the_original(thing, super().reducer_override(thing))
        if type(thing) is weakref.ref and thing() is not None:  # as from a layer to its model
            return weakref.ref, (thing(),)
        if isinstance(thing, internals.HOLLOW):
            self._hollow.append(thing)
            return object.__new__, (type(thing),)
        if self._objects.is_variable(thing):
            self._others.append(thing)
            if not self._values:
                return object, ()
        return internals.reduce_container(thing) or self._reduce(thing) or super().reducer_override(thing)

    def _note_code(self, thing: Any) -> None:
        if isinstance(thing, types.FunctionType | type | types.ModuleType | closures.ModuleView | _CACHED):
            self._code.append(thing)
        elif isinstance(thing, types.MethodType):  # which is pickled as its name
            self._note_code(thing.__func__)

    def _reduce(self, thing: Any) -> tuple[Any, ...] | None:
        """Keras's text layers hold TensorFlow's tables, whatever the backend."""
        reduced = self._objects.reduce(thing)
        if reduced is None and type(thing).__module__.startswith("tensorflow"):
            return backends.load("tensorflow").objects.reduce(thing)
        return reduced

    def _attributes(self, owner: Any) -> dict[str, Any]:
        attributes = dict(owner.__getstate__() if _overrides_state(owner) else vars(owner))
        attributes |= self._changes.get(id(owner), {})
        return internals.attributes_to_send(owner, self._objects.attributes_to_send(owner, attributes))

    def _is_shared(self, thing: Any) -> bool:
        if isinstance(thing, types.FunctionType | type):
            return not self._reaches(thing)
        if isinstance(thing, Version):  # another of its name may be in a folder that has gone, or lack credentials
            return True
        return self._objects.is_variable(thing) and self._shares is not None and self._shares(thing)

    def _reaches(self, thing: Any) -> bool:
        if id(thing) not in self._reaching:
            is_code = isinstance(thing, types.FunctionType | type)
            is_plain = is_code and is_from_keras(thing) and not getattr(thing, "__closure__", None)
            state = () if is_plain else filter(self._has_state, closures.reachable(thing))
            self._reaching[id(thing)] = thing, any(not (self._shares and self._shares(each)) for each in state)
        return self._reaching[id(thing)][1]

    def _has_state(self, thing: Any) -> bool:
        return isinstance(thing, closures.STATEFUL) or self._objects.is_variable(thing)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: Pickled) -> None:
        stream = io.BytesIO(pickled.stream)
        super().__init__(stream, buffers=_own_buffers(pickled.buffers, pickle.load(stream)))
        self._shared = pickled.shared

    def persistent_load(self, reference: Any) -> Any:
        return self._shared[reference] if isinstance(reference, int) else msgspec.msgpack.decode(reference)


def _own_buffers(buffers: Sequence[Any], were_read_only: Sequence[bool]) -> Iterator[Any]:
    """Yield a copy of each buffer that could be written. The unpickler holds all that it is given until its end."""
    for buffer, is_read_only in zip(buffers, were_read_only, strict=True):
        release_spilled()
        yield buffer if is_read_only else bytearray(buffer)


def _can_dump(value: Any, shares: Callable[[Any], bool] | None) -> bool:
    try:
        _Pickler(shares, False, {}, {}).dump(value)
    except Exception:
        return False
    return True


def _has_config(owner: Any) -> bool:
    try:
        owner.get_config()
    except Exception:
        return False
    return not isinstance(owner, keras.layers.Lambda)  # its configuration lacks the function's globals


def _remake(owner: Any, names: Iterable[str], config: dict[str, Any], build_config: Any) -> None:
    """What cannot be pickled, such as a lock or a file, comes from a new object of the same configuration."""
    try:
        fresh = type(owner).from_config(config)
        if build_config and any(name not in vars(fresh) for name in names):
            fresh.build_from_config(build_config)
    except Exception as error:
        raise _refusal(f"Attribute {names} of {owner.name!r}", error) from error
    vars(owner).update({name: vars(fresh)[name] for name in names if name in vars(fresh)})


def _refusal(what: str, cause: BaseException | None) -> ModelError:
    return ModelError(
        f"{what} cannot be sent to the workers: {cause}\nIt must not refer to the SparkSession, a DataFrame, a lock "
        "or an open file, unless a layer makes that anew from its `get_config`."
    )

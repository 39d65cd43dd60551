"""Every use of TensorFlow beyond its public interface, so that a new TensorFlow release has one file to break."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph
from tensorflow.python.eager.polymorphic_function.atomic_function import InterpolateRuntimeError
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import config, random_seed
from tensorflow.python.ops import (
    gen_random_ops,
    gen_stateful_random_ops,
    gen_stateless_random_ops,
    gen_stateless_random_ops_v2,
)
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable
from tensorflow.python.trackable import data_structures

from distkeras.model.inspection import announcing, patched

_OF_TRACKING = tuple(
    f"_self_{name}"
    for name in ("unconditional_", "update_uid", "name_based_restores", "saveable_object_factories", "setattr_tracking")
)
_TRACKED = "_distkeras_tracked"
_OWNER = "_distkeras_owner"
RANDOM_MODULES = gen_random_ops, gen_stateful_random_ops, gen_stateless_random_ops, gen_stateless_random_ops_v2

# A `tf.function` of the user's own would rewrite our code too, wherever it calls an optimizer or `all_gather`.
autograph.CONVERSION_RULES = (autograph.DoNotConvert("distkeras"), *autograph.CONVERSION_RULES)


def flat_caller(graph: tf.types.experimental.ConcreteFunction) -> Callable[[list[tf.Tensor]], list[tf.Tensor]]:
    """Matching arguments to a signature and looking for tapes cost as much as a small step. This does neither.

    In place of a captured handle that has an owner, it passes the handle that the owner has at the time of the call.
    """
    function, captured, count = graph._inference_function, graph.captured_inputs, len(graph.outputs)

    def call(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        handles = [each if (owner := getattr(each, _OWNER, None)) is None else owner.handle for each in captured]
        with InterpolateRuntimeError(function):  # which names the user's line
            return function._bound_context.call_function(function.name, tensors + handles, count) or []

    return call


def set_owner(handle: tf.Tensor, owner: Any) -> None:
    """See `flat_caller`."""
    setattr(handle, _OWNER, owner)


def set_handle(variable: tf.Variable, handle: tf.Tensor) -> None:
    """Point a variable at other storage. A graph that is running keeps the storage that it was called with."""
    variable._handle = handle


def add_control_input(operation: tf.Operation, earlier: tf.Operation) -> None:
    operation._add_control_input(earlier)


def is_inside_xla() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def to_numpy(tensor: tf.Tensor) -> np.ndarray:
    """A read-only view. It stays as it is, because TensorFlow never writes to a buffer that is shared."""
    view = tensor._numpy()  # `numpy()` copies
    return view if isinstance(view, np.ndarray) else np.asarray(view)


@contextmanager
def noticing_handles(notice: Callable[[Any], None]) -> Iterator[None]:
    """Call `notice` with a variable before an operation uses it, and with each handle that a graph has captured."""

    def in_function(_: Any, tensor_inputs: Any, captured_inputs: Any) -> None:
        for handle in captured_inputs:
            notice(handle)

    def in_dataset(dataset: Any) -> None:
        for wrapper in dataset._functions():
            in_function(None, None, wrapper.function.captured_inputs)
        for source in dataset._inputs():
            in_dataset(source)

    with (
        announcing(BaseResourceVariable, "handle", notice),
        announcing(ConcreteFunction, "_call_flat", in_function),
        announcing(tf.data.Dataset, "__iter__", in_dataset),
    ):
        yield


@contextmanager
def seeding_operations(seed: int) -> Iterator[list[Any]]:
    """Inside, the operations of `tf.random` are made with `seed` and their number. Yields a list with one for each."""

    def get_seed(own: Any) -> tuple[int, int]:
        made.append(own)
        return seed, len(made)

    made: list[Any] = []
    with patched(random_seed, "get_seed", get_seed):
        yield made


def is_deterministic() -> bool:
    """Whether `enable_op_determinism` is in force."""
    return config.is_op_determinism_enabled()


def disable_determinism() -> None:
    config.disable_op_determinism()


def default_of(table: Any) -> tf.Tensor:
    return table._default_value


def reduce(thing: Any) -> tuple[Any, ...] | None:
    """Pickle a container unwrapped, a compiled function without its traces, and a module without its resources."""
    if isinstance(thing, data_structures.ListWrapper):
        return list, (), None, iter(thing)
    if type(thing) is data_structures._DictWrapper:
        return type(thing.__wrapped__), (), None, None, iter(thing.items())
    if type(thing) is data_structures._TupleWrapper:
        return thing.__wrapped__.__reduce_ex__(5) if hasattr(thing, "_fields") else (tuple, (list(thing),))
    if isinstance(thing, tf.types.experimental.PolymorphicFunction):
        options = thing.input_signature, thing._autograph, thing._jit_compile, thing._reduce_retracing
        return tf.function, (thing.python_function, *options)
    if isinstance(thing, tf.Module | tf.saved_model.experimental.TrackableResource):
        attributes = untracked(dict(vars(thing)))
        if "_resource_handle_value" in attributes:  # which it makes again when it is first used
            attributes |= {"_resource_handle_value": None, "_self_destruction_context": suppress}
        return object.__new__, (type(thing),), attributes, None, None, _fill
    return None


def _fill(module: Any, attributes: dict[str, Any]) -> None:
    """Keras's objects may still be hollow, and cannot be tracked then."""
    names = [
        name for name in attributes.get(_TRACKED, ()) if type(attributes.get(name)).__module__.startswith("tensorflow")
    ]
    vars(module).update(attributes | {_TRACKED: names})
    track_again(module)


def untracked(attributes: dict[str, Any]) -> dict[str, Any]:
    """Drop what TensorFlow keeps for its own checkpoints and exports, except the names that `track_again` needs."""
    names = list(attributes.get("_self_unconditional_dependency_names", ()))
    kept = {name: value for name, value in attributes.items() if not name.startswith(_OF_TRACKING)}
    return kept | {_TRACKED: names} if names else kept


def track_again(thing: Any) -> None:
    for name in vars(thing).pop(_TRACKED, ()):
        if name in vars(thing):
            vars(thing)[name] = data_structures.sticky_attribute_assignment(thing, name, vars(thing)[name])


def give_identity(old: tf.Variable, new: tf.Variable) -> None:
    """Have Keras's optimizers, which know a variable by this name, take the new one for the old."""
    new._unique_id = old._unique_id

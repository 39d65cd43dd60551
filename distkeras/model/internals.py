"""Uses of Keras beyond its public interface, so that a new Keras release has few files to break."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import keras
import numpy as np

from distkeras.model.keras_names import check_keras

check_keras()

from keras.src import backend
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.models.functional import Functional
from keras.src.random import seed_generator
from keras.src.trainers.compile_utils import CompileLoss, CompileMetrics

from distkeras.model.inspection import announcing, patched, patched_class
from distkeras.model.preprocessing.hub import preprocessor_of
from distkeras.model.variables import dtype_of

_COMPILED = [
    "optimizer",
    "loss",
    "_compile_loss",
    "_compile_metrics",
    "_loss_tracker",
    "_compile_config",
    "_compiled_trainable_state",
]
_GLOBAL_GENERATOR = "global_seed_generator"
_CONVERT = "_convert_inputs_to_tensors"
_keras_converted = getattr(Functional, _CONVERT)
PRIVATE_SETTINGS = {"_trainable", "_learning_rate", "_compile_loss"}  # attributes that hold public settings


def all_layers(model: keras.Model) -> list[keras.Layer]:
    """The model and every layer inside it, at any depth, but not those of a preprocessor, which grow with its use."""
    preprocessor = preprocessor_of(model)
    outside = set(map(id, preprocessor._flatten_layers())) if isinstance(preprocessor, keras.Layer) else ()
    return [layer for layer in model._flatten_layers() if id(layer) not in outside]


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def set_layer_trainable(layer: keras.Layer, trainable: bool) -> None:
    """Set the flag of this layer alone, not those of its weights and inner layers."""
    layer._trainable = trainable


@contextmanager
def unlocked(thing: Any) -> Iterator[None]:
    """Inside, a built layer takes new metrics."""
    tracker = getattr(thing, "_tracker", SimpleNamespace(locked=False))
    locked, tracker.locked = tracker.locked, False
    try:
        yield
    finally:
        tracker.locked = locked


def untracked(value: Any) -> Any:
    """Copy a value with plain lists, dicts and sets in place of Keras's, which refer to their layer."""
    if isinstance(value, dict):
        return {key: untracked(each) for key, each in value.items()}
    kinds = [kind for kind in (list, tuple, set) if isinstance(value, kind) and not hasattr(value, "_fields")]
    return kinds[0](map(untracked, value)) if kinds else value


def set_path(variable: keras.Variable, path: str) -> None:
    variable._path = path


def uncompiled_view(model: keras.Model) -> keras.Model:
    """An object with the layers of `model` but without its optimizer, loss and metrics."""
    view = object.__new__(type(model))
    vars(view).update(vars(model), compiled=False)
    vars(view).update(dict.fromkeys(_COMPILED))
    for wrapper in ("build", "quantize"):  # they are bound to `model`
        vars(view).pop(wrapper, None)
    return view


def compiled_view(model: keras.Model, arguments: dict[str, Any], metrics_of: keras.Model) -> keras.Model:
    """An object with the layers of `model` whose step builds nothing in it. It uses another model's metrics."""
    view, loss = uncompiled_view(model), arguments.get("loss")
    names = getattr(model, "output_names", None)
    vars(view).update(
        compiled=True,
        optimizer=arguments.get("optimizer"),
        loss=loss,
        _compile_loss=None if loss is None else CompileLoss(loss, arguments.get("loss_weights"), output_names=names),
        _compile_metrics=metrics_of._compile_metrics,
        _loss_tracker=metrics_of._loss_tracker,
    )
    return view


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """What the model was compiled with; nothing if it was not."""
    if not model.compiled:
        return {}
    return {**model._compile_config.config, "optimizer": model.optimizer, "jit_compile": model.jit_compile}


def automatic_jit(model: keras.Model) -> bool:
    """What `jit_compile="auto"` comes to on this machine."""
    return not model.run_eagerly and model._resolve_auto_jit_compile()


def compile_plainly(model: keras.Model, arguments: dict[str, Any]) -> None:
    """Keras's own `compile`, with an optimizer that is already wrapped for loss scaling if it is to be."""
    keras.Model.compile(model, **arguments, auto_scale_loss=False)


def build_for(model: keras.Model, batch: Any) -> None:
    """Create the variables of the model, its loss and its metrics, but not those of its optimizer.

    The model, its loss and its metrics are traced also if they have them, to raise where a worker would.
    """
    has_metrics = getattr(model._compile_metrics, "built", False)
    if has_metrics or getattr(model._compile_loss, "built", True):

        def loss(x: Any, y: Any, weight: Any) -> Any:
            outputs = forward(model, x, False)  # a symbolic call collects nothing from `add_loss`
            if has_metrics:
                model.compute_metrics(x, y, outputs, sample_weight=weight)
            return outputs if model._compile_loss is None else total_loss(model, x, y, outputs, weight, False)

        backend.compute_output_spec(loss, *keras.utils.unpack_x_y_sample_weight(batch))
    optimizer = model.optimizer
    vars(model)["optimizer"] = None
    try:
        model._symbolic_build(data_batch=batch)
    finally:
        vars(model)["optimizer"] = optimizer


def trace_loss(model: keras.Model, batch: Any, training: bool) -> None:
    """Trace the model and its loss. That builds the layers that only training or a `compute_loss` calls."""

    def loss(x: Any, y: Any, weight: Any) -> Any:
        return total_loss(model, x, y, forward(model, x, training), weight, training)

    backend.compute_output_spec(loss, *keras.utils.unpack_x_y_sample_weight(batch))
    model._post_build()  # PyTorch clears the gradients only of the weights that it has been told of


def symbolic_prediction(predict_step: Callable[[Any], Any], x: Any) -> Any:
    """Unlike calling the model, this goes through the code of every layer, and adds nothing to its graph."""
    return backend.compute_output_spec(predict_step, keras.utils.pack_x_y_sample_weight(x))


def built_shapes(model: keras.Model) -> dict[Any, tuple[int | None, ...]]:
    """The shape of a row of each input when the model was built, where Keras has recorded it.

    The keys are those of a dict of inputs, the positions in a list, or None for a single input.
    """

    def is_shape(thing: Any) -> bool:
        return isinstance(thing, list | tuple) and bool(thing) and all(isinstance(n, int | None) for n in thing)

    shapes = next(iter((model._build_shapes_dict or {}).values()), None)
    if not isinstance(shapes, dict):
        shapes = (
            dict(enumerate(shapes)) if isinstance(shapes, list | tuple) and not is_shape(shapes) else {None: shapes}
        )
    return {key: tuple(shape[1:]) for key, shape in shapes.items() if is_shape(shape)}


def input_structure(model: keras.Model) -> Any:
    """The symbolic inputs, nested as the model takes them; None if it declares none."""
    return getattr(_graph(model), "_inputs_struct", None)


def output_structure(model: keras.Model) -> Any:
    return getattr(_graph(model), "_outputs_struct", None)


def _graph(model: keras.Model) -> Any:
    return model._functional if isinstance(model, keras.Sequential) else model


def forward(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def total_loss(model: keras.Model, x: Any, y: Any, prediction: Any, weight: Any, training: bool) -> Any:
    return model._compute_loss(x=x, y=y, y_pred=prediction, sample_weight=weight, training=training)


def loss_tracker(model: keras.Model) -> keras.metrics.Mean:
    return model._loss_tracker


def all_metrics(model: keras.Model) -> list[keras.Metric]:
    """The model's metrics, with the compiled ones taken out of their container."""
    return [inner for each in model.metrics for inner in (each.metrics if isinstance(each, CompileMetrics) else [each])]


def inner_metrics(metric: keras.Metric) -> list[keras.Metric]:
    return list(metric._metrics)


def metric_attributes(metric: keras.Metric) -> dict[str, Any]:
    """A metric's attributes, without those that every metric has."""
    of_keras = vars(keras.Metric(name="any"))
    return {name: value for name, value in vars(metric).items() if name not in of_keras}


def directions(model: keras.Model) -> dict[str, bool]:
    """Whether higher is better, for the metrics whose direction Keras knows."""
    known = {metric.name: getattr(metric, "_direction", None) for metric in all_metrics(model)}
    return {"loss": False} | {name: direction == "up" for name, direction in known.items() if direction}


def takes_training(layer: keras.Layer) -> bool:
    return layer._call_has_training_arg


def is_stateless() -> bool:
    """Whether a stateless scope is open, as in a symbolic call."""
    return in_stateless_scope()


def mask_of(tensor: Any) -> Any:
    return get_keras_mask(tensor)


def set_mask(tensor: Any, mask: Any) -> None:
    if mask is not None:
        set_keras_mask(tensor, mask)


def compiled_losses(model: keras.Model) -> list[keras.Loss]:
    return [term.loss for term in _loss_terms(model)]


def _loss_terms(model: keras.Model) -> list[Any]:
    """There are none before the compiled loss is first called, which a step of one's own may never do."""
    return (model._compile_loss and model._compile_loss._flat_losses) or []


@contextmanager
def weighing_outputs(model: keras.Model, rows: Any) -> Iterator[None]:
    """Inside, the logged loss of each output counts by `rows`, also in a graph that does not know their number.

    From Keras 3.16 on, `fit` traces for a known number. Before that, it too counts each batch once on TensorFlow.
    """

    def update(own: Callable[..., Any], values: Any, sample_weight: Any = None) -> Any:
        return own(values, rows if sample_weight is None else sample_weight)

    with ExitStack() as stack:
        if model._compile_loss and tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16):
            for metric in model._compile_loss.metrics:
                stack.enter_context(patched(metric, "update_state", partial(update, metric.update_state)))
        yield


def compiled_metrics(model: keras.Model) -> list[keras.Metric]:
    return model._compile_metrics.metrics if model._compile_metrics else []


@contextmanager
def intercepted_losses(model: keras.Model, intercept: Callable[..., Any]) -> Iterator[None]:
    """Have the model call `intercept(index, loss, y_true, y_pred, sample_weight)` for each compiled loss."""
    terms = _loss_terms(model)
    original = list(terms)
    for index, term in enumerate(original):
        terms[index] = term._replace(loss=lambda *args, i=index, loss=term.loss: intercept(i, loss, *args))
    try:
        yield
    finally:
        terms[:] = original


def taking_moments(layer: keras.Layer, moments: Callable[[Any, Any, list[int]], Any]) -> AbstractContextManager[None]:
    """Inside, a BatchNormalization takes a batch's mean and variance from `moments(inputs, mask, axes)`."""
    return patched(layer, "_moments", lambda inputs, mask: moments(inputs, mask, list(layer._reduction_axes)))


@contextmanager
def noticing_assignments(variables: Sequence[Any], notice: Callable[[keras.Variable], object]) -> Iterator[None]:
    """Call `notice` before each write to a Keras variable among these, also in a branch that is only traced."""

    def assign(variable: keras.Variable, real: Callable[[Any], None], value: Any) -> None:
        notice(variable)
        real(value)

    method = "assign" if keras.config.backend() == "jax" else "_direct_assign"  # there every step is stateless
    with ExitStack() as stack:
        for each in variables:
            if isinstance(each, keras.Variable):
                stack.enter_context(patched(each, method, partial(assign, each, getattr(each, method))))
        yield


@contextmanager
def noticing_values(notice: Callable[[keras.Variable], None]) -> Iterator[None]:
    """Call `notice` before the value of any Keras variable is read, written or pickled, in any thread."""

    def get(variable: keras.Variable) -> Any:
        notice(variable)
        try:
            return vars(variable)["_value"]
        except KeyError:
            raise AttributeError("_value") from None

    def put(variable: keras.Variable, value: Any) -> None:
        notice(variable)
        vars(variable)["_value"] = value

    with (
        patched_class(keras.Variable, "_value", property(get, put)),
        announcing(keras.Variable, "__getstate__", notice),
    ):
        yield


@contextmanager
def outside_scopes() -> Iterator[None]:
    """Inside, variables have their own values and types, even within a stateless or a mixed-precision call."""
    names = "stateless_scope", "symbolic_scope", "autocast_scope", "torch_device"
    scopes = {name: scope for name in names if (scope := global_state.get_global_attribute(name)) is not None}
    try:
        for name in scopes:
            global_state.set_global_attribute(name, None)
        yield
    finally:
        for name, scope in scopes.items():
            global_state.set_global_attribute(name, scope)


@contextmanager
def eager_float8(model: keras.Model) -> Iterator[None]:
    """Keras's float8 layers have a gradient outside a graph only if they are given tensors in place of variables."""

    def call(layer: keras.Layer, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with keras.StatelessScope([(weight, weight * 1) for weight in own_weights(layer)]):
            return own(*args, **kwargs)

    with ExitStack() as stack:
        for layer in all_layers(model):
            if layer.quantization_mode == "float8" and keras.config.backend() == "tensorflow":
                stack.enter_context(patched(layer, "quantized_call", partial(call, layer, layer.quantized_call)))
        yield


def initial_epoch(model: keras.Model) -> int:
    """The epoch that `BackupAndRestore` asks to go on from. Asking forgets it."""
    epoch, model._initial_epoch = model._initial_epoch or 0, None
    return epoch


def global_seed_state() -> keras.Variable:
    """What `keras.random` draws from where it is given no seed."""
    return seed_generator.global_seed_generator().state


def reseed_initializers(model: keras.Model) -> None:
    """Give initializers without a seed a new one, unless the user has seeded Keras and so expects its weights."""
    if global_state.get_global_attribute("global_random_seed") is None:  # which early releases do not keep
        for initializer in [each for layer in all_layers(model) for each in vars(layer).values()]:
            if isinstance(initializer, keras.Initializer) and getattr(initializer, "_init_seed", 0) is None:
                initializer.seed = seed_generator.make_default_seed()


@contextmanager
def as_global_generator(generator: keras.random.SeedGenerator | None) -> Iterator[None]:
    """Replace Keras's global seed generator in this thread. With None, Keras makes a new one."""
    before = global_state.get_global_attribute(_GLOBAL_GENERATOR)
    global_state.set_global_attribute(_GLOBAL_GENERATOR, generator)
    try:
        yield
    finally:
        global_state.set_global_attribute(_GLOBAL_GENERATOR, before)


@contextmanager
def own_default_seeds(seed: int) -> Iterator[None]:
    """What this thread makes with Keras depends on `seed`, whatever other threads draw. For one thread at a time."""
    own, thread, shared = random.Random(seed), threading.get_ident(), seed_generator.python_random
    seed_generator.python_random = SimpleNamespace(
        randint=lambda *ends: (own if threading.get_ident() == thread else shared).randint(*ends)
    )
    try:
        with as_global_generator(None):
            yield
    finally:
        seed_generator.python_random = shared


def replace_storage(variable: keras.Variable, storage: Any) -> None:
    """Put another of the backend's own variables behind one of Keras's."""
    variable._value = storage


@contextmanager
def resized(variable: keras.Variable, storage: Any, shape: Sequence[int | None]) -> Iterator[None]:
    """Like `replace_storage`, for a while, and with another shape."""
    with patched(variable, "_value", storage), patched(variable, "_shape", tuple(shape)):
        yield


class GraphCall(NamedTuple):
    """One call of a layer or an operation. Its symbolic tensors are told apart by identity."""

    operation: Any
    args: Any
    kwargs: Any
    outputs: list[Any]


def calls_in(model: keras.Model) -> list[GraphCall]:
    """The calls in the graph of a Functional or a built Sequential model, in the order in which they are made."""
    by_depth = _graph(model)._nodes_by_depth
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth] if not node.is_input]
    return [GraphCall(node.operation, node.arguments.args, node.arguments.kwargs, node.outputs) for node in nodes]


def taking_ids() -> AbstractContextManager[None]:
    """Inside, a Functional model takes codes where it declares strings, and strings where it declares integers.

    Keras would raise for both. A Sequential without an `Input` declares integers before it has seen any ids.
    JAX no longer warns that it cuts 64-bit inputs short, since none that it is given has lost a bit.
    """
    return patched_class(Functional, _CONVERT, _converted)


def take_ids(model: keras.Model) -> None:
    """Like `taking_ids`, for good, and for just this model and those inside it."""
    for graph in map(_graph, all_layers(model)):
        if isinstance(graph, Functional):
            vars(graph)[_CONVERT] = partial(_converted, graph)


def declare_strings(model: keras.Sequential) -> None:
    """Change the type of the model's input, also in its configuration."""
    tensor = model.inputs[0]
    tensor._dtype = tensor._keras_history.operation._dtype = "string"


def has_long_integers() -> bool:
    """Whether Keras's operations keep all 64 bits of an integer."""
    is_tensorflow = keras.config.backend() == "tensorflow"
    return is_tensorflow or dtype_of(keras.ops.convert_to_tensor(np.zeros(0, np.int64))) == "int64"


def _converted(graph: Any, given: list[Any]) -> list[Any]:
    def converted(tensor: Any, declared: Any) -> Any:
        types = (dtype_of(tensor) if keras.ops.is_tensor(tensor) else None), declared.dtype
        is_code = types == ("int32", "string") and keras.config.backend() != "tensorflow"
        is_short = types == ("int32", "int64") and keras.config.backend() == "jax" and not has_long_integers()
        if is_code or types == ("string", "int64") or is_short:
            return tensor
        return _keras_converted(SimpleNamespace(_inputs=[declared]), [tensor])[0]

    return list(map(converted, given, graph._inputs))

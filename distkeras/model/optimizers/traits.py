"""What a run needs to know about a Keras optimizer."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras

from distkeras.arrays import Moment
from distkeras.model.inspection import is_from_keras, patched
from distkeras.model.optimizers import internals

Exclusions = tuple[list[int], str | None]  # indices of weights, and a pattern of names
_ELEMENT_WISE = {"SGD", "Adam", "AdamW", "Adamax", "Nadam", "RMSprop", "Adagrad", "Adadelta", "Ftrl", "Lion"}
Interception = Callable[[list[Any], list[Any]], list[Any] | None]


def stock_name(optimizer: keras.Optimizer) -> str | None:
    """The name of its class, or None for the user's own. On PyTorch, Keras makes a subclass of the same name."""
    return type(optimizer).__name__ if is_from_keras(type(optimizer)) else None


@contextmanager
def intercepted(optimizer: keras.Optimizer, known: Sequence[Any], change: Interception) -> Iterator[None]:
    """The optimizer applies `change(gradients, variables)` in place of the gradients; nothing if that is None.

    `known`: the variables, for a step that does not name them.
    """
    apply, stateless_apply, inside = optimizer.apply, optimizer.stateless_apply, list[bool]()

    def stateful(grads: Any, trainable_variables: Any = None) -> Any:
        if inside:
            return apply(grads, trainable_variables)
        variables = list(known if trainable_variables is None else trainable_variables)
        changed = change(list(grads), variables)
        return None if changed is None else apply(changed, variables)

    def stateless(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
        if (changed := change(list(grads), list(known))) is None:
            return trainable_variables, optimizer_variables
        inside.append(True)
        try:
            return stateless_apply(optimizer_variables, changed, trainable_variables)
        finally:
            inside.pop()

    with patched(optimizer, "apply", stateful), patched(optimizer, "stateless_apply", stateless):
        yield


def leaf_optimizers(*optimizers: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers that do the updating, inside any loss-scaling or multi-optimizer wrapper."""
    unscaled = [getattr(optimizer, "inner_optimizer", optimizer) for optimizer in optimizers]
    return [leaf for optimizer in unscaled for leaf in getattr(optimizer, "optimizers", [optimizer])]


def plain_adams(*optimizers: keras.Optimizer) -> list[keras.optimizers.Adam]:
    """The leaves that are Keras's Adam without AMSGrad. AdamW is one too, as Keras decays the weights apart."""
    return [leaf for leaf in leaf_optimizers(*optimizers) if stock_name(leaf) in ("Adam", "AdamW") and not leaf.amsgrad]


def outermost(optimizers: Sequence[keras.Optimizer]) -> list[keras.Optimizer]:
    """The optimizers that no other one wraps."""
    inner = [(outer, [getattr(outer, "inner_optimizer", None), *leaf_optimizers(outer)]) for outer in optimizers]
    wrapped = {id(each) for outer, inside in inner for each in inside if each is not outer}
    return [optimizer for optimizer in optimizers if id(optimizer) not in wrapped]


def learning_rates(*optimizers: keras.Optimizer) -> list[float | None]:
    """The rate of each leaf optimizer; None for a schedule."""
    variables = map(internals.rate_variable, leaf_optimizers(*optimizers))
    return [None if variable is None else float(variable.numpy()) for variable in variables]


def set_learning_rates(optimizers: Sequence[keras.Optimizer], rates: Sequence[float | None]) -> None:
    for leaf, rate in zip(leaf_optimizers(*optimizers), rates, strict=True):
        if rate is not None:
            leaf.learning_rate = rate


def decay_exclusions(optimizer: keras.Optimizer, weights: Sequence[keras.Variable]) -> list[Exclusions]:
    """What each leaf's `exclude_from_weight_decay` was given, which its configuration leaves out."""
    leaves = leaf_optimizers(optimizer)
    return [(internals.decay_exclusions(leaf, weights), internals.decay_exclusion_pattern(leaf)) for leaf in leaves]


def set_decay_exclusions(
    optimizer: keras.Optimizer, weights: Sequence[keras.Variable], exclusions: Sequence[Exclusions]
) -> None:
    for leaf, (indices, pattern) in zip(leaf_optimizers(optimizer), exclusions, strict=True):
        if indices or pattern:
            leaf.exclude_from_weight_decay([weights[index] for index in indices], [pattern] if pattern else None)


def is_stock_element_wise(optimizer: keras.Optimizer) -> bool:
    """Whether its class is one of Keras's that update each weight by itself, whatever its options."""
    return stock_name(optimizer) in _ELEMENT_WISE


def sees_whole_gradient(optimizer: keras.Optimizer) -> bool:
    """Whether one weight's step depends on the others' gradients, through a norm or a check that all are finite."""
    clips = any(leaf.clipnorm or leaf.global_clipnorm for leaf in leaf_optimizers(optimizer))
    return clips or hasattr(optimizer, "inner_optimizer")


def moment_of(optimizer: keras.Optimizer) -> Moment | None:
    """What it takes of an id's rows in a sparse gradient, beside their sum. None if that is not known."""
    leaf, *others = leaf_optimizers(optimizer)
    name = stock_name(leaf)
    if others or leaf.clipvalue or not stock_name(optimizer) or name not in {*_ELEMENT_WISE, "Lamb", "Adafactor"}:
        return None
    if leaf.clipnorm or leaf.global_clipnorm:
        return None if name == "Adamax" and leaf.global_clipnorm else "square"
    return "sum" if name in ("SGD", "Lion") else "absolute" if name == "Adamax" else "square"


def is_element_wise(optimizer: keras.Optimizer, weights: Sequence[keras.Variable]) -> bool:
    """Whether updating any slice of the flat weights alone gives what updating the model would."""
    return (
        is_stock_element_wise(optimizer)
        and not (optimizer.clipnorm or optimizer.global_clipnorm or optimizer.loss_scale_factor)
        and not internals.decay_exclusions(optimizer, weights)
        and not any(weight.constraint or weight.overwrite_with_gradient for weight in weights)
        and len({weight.dtype for weight in weights}) == 1
    )


def state_variables(optimizer: keras.Optimizer, weights: Sequence[keras.Variable]) -> dict[str, keras.Variable]:
    """A built optimizer's state, under keys that hold for any copy of it; learning rates are left out.

    "momentum/3" is the momentum of `weights[3]`. "iteration#0" is the first variable of that name among
    those that belong to no weight.
    """
    owners = defaultdict(list)
    for index, weight in enumerate(weights):
        owners[_prefix(weight)].append(index)
    occurrences: Counter[str] = Counter()
    state, names = {}, _accumulator_names(optimizer)
    for variable in optimizer.variables:
        name = names.get(id(variable), variable.name)
        name = re.sub(r"^variable_\d+$", "variable", name)  # Keras numbers unnamed ones per process
        if name == "learning_rate":
            continue
        prefix = name
        while prefix and prefix not in owners:
            prefix = prefix.rpartition("_")[0]
        nth = occurrences[name]
        occurrences[name] += 1
        if nth < len(owners.get(prefix, ())):
            state[f"{name[len(prefix) + 1 :]}/{owners[prefix][nth]}"] = variable
        else:
            state[f"{name}#{nth}"] = variable
    return state


def _accumulator_names(optimizer: keras.Optimizer) -> dict[int, str]:
    """Name the accumulators of Adagrad and Ftrl after their weights, as Keras does only after 3.9. Keyed by `id`."""
    names = {}
    for leaf in leaf_optimizers(optimizer):
        if stock_name(leaf) in ("Adagrad", "Ftrl"):
            bare = [variable for variable in leaf.variables if variable.name == "accumulator"]
            for variable, weight in zip(bare, internals.built_for(leaf), strict=False):
                names[id(variable)] = f"{_prefix(weight)}_accumulator"
    return names


def _prefix(weight: keras.Variable) -> str:
    return str(weight.path).replace("/", "_")

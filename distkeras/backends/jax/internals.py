"""Every use of JAX, and of Keras on JAX, beyond their public interfaces."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import jax
from jax._src import core, xla_bridge

_outermost: ContextVar[Any] = ContextVar("outermost", default=None)


def has_devices() -> bool:
    """Asking JAX for its devices would start them."""
    return xla_bridge.backends_are_initialized()


def concrete(value: Any) -> Any:
    """The array behind a value that is being differentiated. None for one that is only traced."""
    return value.to_concrete_value() if isinstance(value, jax.core.Tracer) else value


@contextmanager
def outermost() -> Iterator[None]:
    """Marks the trace whose values `outside` gives."""
    token = _outermost.set(core.trace_ctx.trace)
    try:
        yield
    finally:
        _outermost.reset(token)


def is_outermost() -> bool:
    """Whether what is traced now goes straight into the `outermost` program, and not into a loop, branch or call."""
    trace = core.trace_ctx.trace
    while trace is not _outermost.get() and not hasattr(trace, "frame") and hasattr(trace, "parent_trace"):
        trace = trace.parent_trace  # it only differentiates
    return trace is _outermost.get()


def outside(value: Any) -> Any:
    """The value in the `outermost` trace, without its derivative. None if it belongs to an inner trace."""
    while isinstance(value, jax.core.Tracer) and value._trace is not _outermost.get():
        value = getattr(value, "primal", None)
    return value


def is_outside(value: Any) -> bool:
    """Whether the value belongs to the `outermost` trace, and so has no derivative."""
    return isinstance(value, jax.core.Tracer) and value._trace is _outermost.get()


def callback_of(equation: Any) -> Any:
    """The function that an equation of `io_callback` calls. None for any other equation."""
    return equation.params["callback"].callback_func if equation.primitive.name == "io_callback" else None


def inner_programs(equation: Any) -> Iterator[Any]:
    """The programs inside an equation: a loop's body, the branches, or a function that is compiled apart."""
    return core.jaxprs_in_params(equation.params)


def as_function(like: Any, inputs: list[Any], equations: list[Any], outputs: list[Any]) -> Callable[..., list[Any]]:
    """Make a function of some equations of the program `like`."""
    effects = core.join_effects(*(equation.effects for equation in equations))
    program = like.replace(constvars=[], invars=inputs, outvars=outputs, eqns=equations, effects=effects)
    return lambda *arguments: core.eval_jaxpr(program, [], *arguments)


def values_of(variables: Sequence[Any]) -> list[Any]:
    """Read the variables' own values, ignoring any stateless scope."""
    return [variable._value for variable in variables]


def set_values(variables: Sequence[Any], values: Sequence[Any]) -> None:
    """Assign without any check, so that a value may also be one that is being traced."""
    for variable, value in zip(variables, values, strict=True):
        variable._value = value


def without_sharding(model: Any) -> AbstractContextManager[None]:
    """In early releases of Keras, a step ends with a method that needs what only `fit` records."""

    def unchanged(
        trainable_variables: Any = None,
        non_trainable_variables: Any = None,
        optimizer_variables: Any = None,
        metrics_variables: Any = None,
    ) -> tuple[Any, ...]:
        return trainable_variables, non_trainable_variables, optimizer_variables, metrics_variables

    from distkeras.model.inspection import patched

    return patched(model, "_enforce_jax_state_sharding", unchanged)

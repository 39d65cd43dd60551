"""Follows a backward pass with hooks, so that gradients can leave before it ends."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from distkeras.backends.torch.internals import has_late_hooks, version
from distkeras.errors import ModelError


class HookedPass:
    """Implements `engine.BackwardPass`. Autograd adds up all uses of a weight before it calls the weight's hook."""

    def __init__(self, weights: Sequence[torch.Tensor], reached: Sequence[bool]) -> None:
        self._weights, self.reached = weights, reached
        self._gradients: list[Any] = [None] * len(weights)
        self._versions: dict[int, int] = {}  # by place, of each gradient when it was complete
        self._first = len(weights)  # no gradient from this place on is still to come

    @contextmanager
    def followed(self, ready: Callable[[int, Sequence[Any]], None]) -> Iterator[None]:
        with ExitStack() as stack:
            for place, weight in enumerate(self._weights):
                if self.reached[place]:
                    hook = weight.register_post_accumulate_grad_hook(partial(self._arrived, ready, place))
                    stack.callback(hook.remove)
            yield

    def check(self, gradients: Sequence[Any]) -> None:
        for place, gradient in enumerate(gradients):
            is_same = place not in self._versions or (
                gradient is self._gradients[place] and version(gradient) == self._versions[place]
            )
            if not is_same or (gradient is not None) != self.reached[place]:
                raise ModelError(
                    f"The gradient of a weight of shape {tuple(self._weights[place].shape)} was changed after the "
                    "backward pass had completed it, so it may already have gone to the other workers. Change it in "
                    "a hook of that weight, or in a `train_step` of your own."
                )

    def _arrived(self, ready: Callable[[int, Sequence[Any]], None], place: int, weight: torch.Tensor) -> None:
        if weight.grad is None or place in self._versions:  # `check` raises for both
            return
        self._gradients[place], self._versions[place] = weight.grad, version(weight.grad)
        while self._first and (self._first - 1 in self._versions or not self.reached[self._first - 1]):
            self._first -= 1
        ready(self._first, self._gradients)


def hooked_pass(loss: Any, variables: Sequence[Any]) -> HookedPass | None:
    """None if the pass has a `torch.autograd.Function`, or if a hook of the user's is given the finished gradients.

    Such a function may withhold a gradient, or run a backward pass of its own, as a reentrant checkpoint does. And such
    a hook may change one weight's gradient when another's is complete.
    """
    weights = [variable.value for variable in variables]
    if getattr(loss, "grad_fn", None) is None or any(each.grad is not None for each in weights):
        return None
    seen, waiting, leaves = {None, loss.grad_fn}, [loss.grad_fn], set[int]()
    while waiting:
        node = waiting.pop()
        leaf = getattr(node, "variable", None)
        if isinstance(node, BackwardCFunction) or (leaf is not None and has_late_hooks(leaf)):
            return None
        leaves.add(id(leaf))
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    return HookedPass(weights, [id(each) in leaves and each.requires_grad for each in weights])

"""PyTorch's own random generators, from which Keras's Dropout draws, under a state that a snapshot can hold."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import keras
import torch

_SPREAD = 2654435761  # a generator takes 32 bits of its seed, so the states of two replicas must lie far apart


@contextmanager
def drawing_from(state: keras.Variable) -> Iterator[None]:
    """What is drawn inside depends on the state of a `SeedGenerator` alone, which moves on if anything is."""
    seed, count = state.value.tolist()
    with put_back() as generators:
        first = [generator.manual_seed((seed * _SPREAD + count) % 2**32).get_state() for generator in generators]
        yield
        if not all(torch.equal(each.get_state(), was) for each, was in zip(generators, first, strict=True)):
            state.assign_add(keras.ops.convert_to_tensor([0, 1], state.dtype))


@contextmanager
def put_back() -> Iterator[list[torch.Generator]]:
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    states = [generator.get_state() for generator in generators]
    try:
        yield generators
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

"""Chooses the embeddings that a run trains a row at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

from distkeras import backends
from distkeras.data.binding import Binding
from distkeras.driver.spec import RunSpec
from distkeras.embeddings.eligibility import embedding_layers, layer_obstacle, optimizer_obstacle
from distkeras.model.inspection import overrides
from distkeras.model.layout import ModelLayout
from distkeras.replication.clone import new_optimizer, receive
from distkeras.replication.verify import Checked

_ROW_WISE_FROM = 2**16  # weights; a smaller table is quicker to take whole
_WORTH_SAYING_FROM = 2**20


def row_wise_tables(spec: RunSpec, checked: Checked, binding: Binding) -> tuple[tuple[int, ...], list[str]]:
    """The places of the embeddings that are trained a row at a time, and a note on what each large other costs."""
    layout, lazy = checked.layout, spec.sparse_updates
    layers = {
        place: layer
        for place, layer in embedding_layers(layout).items()
        if lazy or layer.input_dim * layer.output_dim >= _ROW_WISE_FROM
    }
    if not layers:
        return (), []
    obstacles = _obstacles(spec, checked, binding, layers)
    notes = []
    for place, layer in layers.items():
        variable = layout.trainable.variables[place]
        size = math.prod(variable.shape)
        cost = f"all {size * (8 if variable.dtype == 'float64' else 4) / 1e6:.3g} MB of embedding {layer.name!r}"
        if place in obstacles and (lazy or size >= _WORTH_SAYING_FROM):
            notes.append(f"Every step goes over {cost}, because {obstacles[place]}.")
        elif spec.scheme.dense_because and size >= _WORTH_SAYING_FROM:
            notes.append(f"Every exchange moves {cost}, because {spec.scheme.dense_because}.")
    return tuple(place for place in layers if place not in obstacles), notes


def _obstacles(spec: RunSpec, checked: Checked, binding: Binding, layers: dict) -> dict[int, str]:
    layout, own = checked.layout, checked.layout.model.optimizer
    if layout.model.run_eagerly or not any(optimizer is own for optimizer in layout.optimizers):
        return dict.fromkeys(layers, "the model runs eagerly, or its step does not apply `model.optimizer`")
    adapted = spec.scheme.adapt_optimizer(new_optimizer(own)) if spec.scheme.adapt_optimizer else own
    found = {
        place: layer_obstacle(layer, layout.trainable.dtype)
        or optimizer_obstacle(adapted, layer.embeddings, lazy=spec.sparse_updates)
        for place, layer in layers.items()
    }
    if rest := [place for place, obstacle in found.items() if not obstacle]:
        found |= dict(zip(rest, _obstacles_in_step(checked, binding, rest), strict=True))
    return {place: obstacle for place, obstacle in found.items() if obstacle}


def _obstacles_in_step(checked: Checked, binding: Binding, places: Sequence[int]) -> list[str | None]:
    layout, engine = checked.layout, backends.load().engine
    if not overrides(layout.model, "train_step"):
        return engine.row_obstacles(layout, [embedding_layers(layout)[place] for place in places], binding)
    layout = ModelLayout(*receive(checked.sent))  # such a step may keep a trace, so the user's model must not run it
    layout.parts.build_optimizers()
    try:
        found = engine.row_obstacles(layout, [embedding_layers(layout)[place] for place in places], binding)
    except Exception:  # the trace gives the step no gradient for a table
        found = ["the `train_step` works on its gradient"] * len(places)
    dense = "the `train_step` makes its gradient dense, or gives it to another optimizer"
    return [each or (None if place in checked.sparse else dense) for place, each in zip(places, found, strict=True)]

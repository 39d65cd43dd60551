"""Chooses the embeddings that a run takes a row at a time, and says what the others cost."""

from __future__ import annotations

import math
from dataclasses import dataclass

from distkeras import backends
from distkeras.data.binding import Binding
from distkeras.driver.spec import RunSpec
from distkeras.embeddings.eligibility import embedding_layers, layer_obstacle, optimizer_obstacle
from distkeras.model.layout import ModelLayout
from distkeras.replication.clone import new_optimizer
from distkeras.replication.verify import Checked

_ROW_WISE_FROM = 2**16  # weights; a smaller table is quicker to take whole
_WORTH_SAYING_FROM = 2**20


@dataclass(frozen=True)
class Choice:
    tables: tuple[int, ...] = ()  # their places among the trainable variables
    notes: tuple[str, ...] = ()


def choose(spec: RunSpec, checked: Checked, binding: Binding) -> Choice:
    layout, lazy = checked.layout, spec.sparse_updates
    layers = {
        place: layer
        for place, layer in embedding_layers(layout).items()
        if lazy or layer.input_dim * layer.output_dim >= _ROW_WISE_FROM
    }
    if not layers:
        return Choice()
    if checked.own_step:
        obstacles = dict.fromkeys(layers, "the model's step does more than take one gradient")
    else:
        obstacles = _obstacles(spec, layout, binding, layers)
    notes = []
    for place, layer in layers.items():
        variable = layout.trainable.variables[place]
        size = math.prod(variable.shape)
        cost = f"all {size * (8 if variable.dtype == 'float64' else 4) / 1e6:.3g} MB of embedding {layer.name!r}"
        if place in obstacles and (lazy or size >= _WORTH_SAYING_FROM):
            notes.append(f"Every step goes over {cost}, because {obstacles[place]}.")
        elif spec.scheme.dense_because and size >= _WORTH_SAYING_FROM:
            notes.append(f"Every exchange moves {cost}, because {spec.scheme.dense_because}.")
    return Choice(tuple(place for place in layers if place not in obstacles), tuple(notes))


def _obstacles(spec: RunSpec, layout: ModelLayout, binding: Binding, layers: dict) -> dict[int, str]:
    own = layout.model.optimizer
    adapted = spec.scheme.adapt_optimizer(new_optimizer(own)) if spec.scheme.adapt_optimizer else own
    found = {
        place: layer_obstacle(layer, layout.trainable.dtype)
        or optimizer_obstacle(adapted, layer.embeddings, lazy=spec.sparse_updates)
        for place, layer in layers.items()
    }
    if rest := [place for place, obstacle in found.items() if not obstacle]:
        in_step = backends.load().engine.row_obstacles(layout.model, [layers[place] for place in rest], binding)
        found |= dict(zip(rest, in_step, strict=True))
    return {place: obstacle for place, obstacle in found.items() if obstacle}

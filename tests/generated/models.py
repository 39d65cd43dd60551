"""Makes a tiny model, its rows and its cluster from a number.

The cases are well conditioned, so that rounding stays far below the tolerance: activations are smooth, and normalizing
layers and adaptive optimizers have a large `epsilon`. The optimizers that follow only a gradient's sign are left out.
"""

import random
from functools import partial

import keras
import numpy as np
from keras import layers, losses, metrics, ops, optimizers

import distkeras

WAYS = SPLIT, COLLECTIVES, WHOLE = "split", "split, with collectives", "whole"
WIDTH, LENGTH, IDS, CLASSES, EPOCHS = 4, 5, 7, 3, 2
FEW_VALUES = 16  # plain BatchNormalization equals `fit` only if a worker's statistic would rest on fewer


class Case:
    """The same number gives the same case. `ways` has those in which AllReduce may take its step.

    Each choice has a random stream of its own, so a new option changes only the cases that make that choice.
    """

    def __init__(self, number):
        self.number, self._choices, self._values = number, {}, np.random.default_rng(number)
        self._needed, self._may_need_collectives = SPLIT, False
        self._limit = self._pick("parts up to", {SPLIT: 3, COLLECTIVES: 4, WHOLE: 4})  # or few cases would be plain
        keras.utils.set_random_seed(number)
        self._draw_batches()
        self._inputs, self._x, self._sequence, self._table = {}, {}, None, None
        hidden = self._body()
        heads = [self._head(f"output{n}", hidden) for n in range(self._pick("outputs", {1: 3, 2: 1}))]
        self._draw_model(heads)
        self._draw_rows(heads)
        self.ways = WAYS[:2] if self._needed == SPLIT and self._may_need_collectives else (self._needed,)

    def __str__(self):
        shown = [f"{name}: {value}" for name, value in self._choices.items() if value not in (None, False)]
        return f"Case {self.number} on {keras.config.backend()} ({'; '.join(shown)})"

    def _pick(self, name, options, needs=None):
        """One of the options. A dict gives their weights. `needs` has the way of those that need more than a split."""
        weights, needs = options if isinstance(options, dict) else dict.fromkeys(options, 1), needs or {}
        allowed = [each for each in weights if each not in needs or WAYS.index(needs[each]) <= WAYS.index(self._limit)]
        [chosen] = random.Random(f"{self.number} {name}").choices(allowed, [weights[each] for each in allowed])
        self._choices[name], self._needed = chosen, max(self._needed, needs.get(chosen, SPLIT), key=WAYS.index)
        return chosen

    def _chance(self, name, probability):
        return self._pick(name, {True: probability, False: 1 - probability})

    def _normal(self, *shape):
        return self._values.normal(size=(self._all_rows, *shape)).astype("float32")

    def _integers(self, low, high, *shape):
        return self._values.integers(low, high, (self._all_rows, *shape)).astype("int32")

    def _draw_batches(self):
        self.workers = self._pick("workers", {2: 4, 3: 3, 4: 1, 5: 1})
        if self._chance("global batch", 0.4):
            self.combined = self._pick("global_batch_size", range(3, 14))
            self.batch_option = {"global_batch_size": self.combined}
        else:
            self.batch_option = {"batch_size": self._pick("batch_size", range(1, 5))}
            self.combined = self.workers * self.batch_option["batch_size"]
        short = self._pick("rows in a last batch", range(1, self.combined)) if self._chance("short batch", 0.6) else 0
        self._rows = self._pick("full batches", (2, 3)) * self.combined + short
        self._all_rows = self._rows + (self.combined + 2) * self._chance("validation", 0.12)

    # The layers

    def _body(self):
        parts = [self._branch(f"input{n}") for n in range(self._pick("inputs", {1: 5, 2: 3, 3: 1}))]
        hidden = self._dense("first", layers.Concatenate()(parts) if len(parts) > 1 else parts[0])
        for n in range(self._pick("layers", {0: 1, 1: 3, 2: 3, 3: 1})):
            hidden = self._layer(f"layer{n}", hidden)
        return hidden

    def _input(self, name, values):
        self._x[name], self._inputs[name] = values, keras.Input(values.shape[1:], dtype=values.dtype.name, name=name)
        return self._inputs[name]

    def _branch(self, name):
        kind = self._pick(name, {"dense": 5, "id": 2, "tokens": 1, "masked tokens": 3, "masked steps": 1})
        if kind == "dense":
            return self._input(name, self._normal(3))
        if kind == "id":
            return self._embedding(name)(self._input(name, self._integers(0, IDS)))
        is_there = np.arange(LENGTH) < self._integers(1, LENGTH + 1, 1)
        if kind == "tokens":
            x = self._embedding(name)(self._input(name, self._integers(0, IDS, LENGTH)))
        elif kind == "masked tokens":
            x = self._embedding(name, mask_zero=True)(self._input(name, self._integers(1, IDS, LENGTH) * is_there))
        else:
            x = self._dense(name, layers.Masking()(self._input(name, self._normal(LENGTH, 2) * is_there[..., None])))
        for n in range(self._pick(f"{name} layers", {0: 1, 1: 3, 2: 1})):
            x = self._sequence_layer(f"{name} layer{n}", x)
        self._sequence = x
        if self._chance(f"{name} recurrent", 0.04):
            return layers.GRU(WIDTH)(x)
        return layers.GlobalAveragePooling1D()(x)

    def _embedding(self, name, mask_zero=False):
        if self._table and self._table.mask_zero == mask_zero and self._chance(f"{name} shares a table", 0.4):
            return self._table
        trainable = not self._chance(f"{name} frozen table", 0.08)
        initializer = keras.initializers.RandomNormal(stddev=0.5)
        self._table = layers.Embedding(IDS, WIDTH, initializer, mask_zero=mask_zero, trainable=trainable)
        return self._table

    def _dense(self, name, x, times=1):
        options = {
            None: {},
            "frozen": {"trainable": False},
            "activity regularizer": {"activity_regularizer": keras.regularizers.L2(0.01)},
            "kernel regularizer": {"kernel_regularizer": keras.regularizers.L2(0.05)},
            "constraint": {"kernel_constraint": keras.constraints.MaxNorm(0.8)},
        }
        layer = layers.Dense(WIDTH, "tanh", **options[self._pick(f"{name} is", dict.fromkeys(options, 1) | {None: 6})])
        for _ in range(times):
            x = layer(x)
        return x

    def _sequence_layer(self, name, x):
        kinds = {"positions": 4, "positions of each row": 1, "dense": 1, "attention": 1, "normalization": 2}
        kind = self._pick(name, kinds)
        if kind == "dense":
            return self._dense(name, x)
        if kind == "attention":
            return layers.MultiHeadAttention(1, 2)(x, x)
        if kind == "normalization":
            return self._normalization(name, x, LENGTH)
        return self._look_up(name, kind, x)

    def _layer(self, name, x):
        kinds = {"dense": 2, "shared": 2, "normalization": 4, "look-up": 3, "across rows": 3, "add_loss": 4, "state": 4}
        kind = self._pick(name, kinds, {"across rows": COLLECTIVES, "state": COLLECTIVES})
        if kind in ("dense", "shared"):
            return self._dense(name, x, times=2 if kind == "shared" else 1)
        if kind == "normalization":
            return self._normalization(name, x, 1)
        if kind == "look-up":
            return self._look_up(name, self._pick(f"{name} of", ("one id", "all ids", "the tied table")), x)
        if kind == "across rows":
            gathers = self._pick(f"{name} gathers", (True, False), {False: WHOLE})
            return AcrossRows(self._pick(f"{name} does", ("centring", "attention")), gathers)(x)
        if kind == "add_loss":
            needs = {"gathered variance": COLLECTIVES, "variance": WHOLE}
            return Penalty(self._pick(f"{name} adds", ("mean", "sum", "both", *needs), needs))(x)
        kept = self._pick(
            f"{name} keeps", ("mean", "rows", "maximum", "steps", "variance", "spectral norm"), {"variance": WHOLE}
        )
        if kept == "spectral norm":
            return layers.SpectralNormalization(layers.Dense(WIDTH, "tanh"))(x)
        return Keeper(kept)(x)

    def _normalization(self, name, x, positions):
        kinds = {"layer": 1, "frozen batch": 1}
        if positions * (self.combined // self.workers) < FEW_VALUES:
            kinds["batch"] = 5
        kind = self._pick(f"{name} by", kinds, {"batch": COLLECTIVES})
        if kind == "layer":
            return layers.LayerNormalization(epsilon=0.05)(x)
        return layers.BatchNormalization(momentum=0.7, epsilon=0.05, trainable=kind == "batch")(x)

    def _look_up(self, name, kind, x):
        self._may_need_collectives |= keras.config.backend() == "tensorflow"  # which alone has sparse gradients
        return LookUp(kind, self._embedding(name))(x)

    # The outputs, each with its labels, its loss and its metrics

    def _head(self, name, hidden):
        tasks = {"classes": 4, "numbers": 4, "pixels": 2, "pairs": 1}
        task = self._pick(name, tasks if self._sequence is None else tasks | {"tags": 6}, {"pairs": COLLECTIVES})
        if task in ("classes", "tags"):
            labels = self._integers(0, CLASSES, *[LENGTH] * (task == "tags"))
        else:
            labels = (self._normal(CLASSES) > 0).astype("float32") if task == "pixels" else self._normal(CLASSES)
        if task == "tags":
            self._may_need_collectives = True  # to count the positions under a mask
            hidden = Spread()(self._sequence, hidden)
        activation = {"classes": "softmax", "tags": "softmax", "pixels": "sigmoid"}.get(task)
        output = layers.Dense(CLASSES, activation, name=name)(hidden)
        loss, weight = self._loss(name, task)
        weight *= self._pick(f"{name} loss weight", {1: 3, 0.5: 1, 1.5: 1})
        return {"task": task, "output": output, "labels": labels, "loss": loss, "weight": weight, "name": name}

    def _loss(self, name, task):
        """The loss, and a weight that gives a sum about the size of a mean."""
        stock, others = LOSSES[task]
        kind = self._pick(f"{name} loss", [*stock, *others], dict.fromkeys(others, COLLECTIVES))
        if kind in others:
            return others[kind](), 1
        reductions = {"sum_over_batch_size": 5, "sum": 2, "mean": 1, "mean_with_sample_weight": 2}
        reduction = self._pick(f"{name} reduction", reductions)
        self._may_need_collectives |= reduction == "mean_with_sample_weight" or kind == "ignoring a class"
        terms = self.combined * (LENGTH if task == "tags" else 1)
        return stock[kind](reduction=reduction), 1 / terms if reduction == "sum" else 1

    def _metrics(self, head):
        name, task = head["name"], head["task"]
        kinds = {None: 3, "stock": 4, "maximum": 1, "moving average": 0.5}
        needs = {"whole batch": COLLECTIVES, "moving average": COLLECTIVES}
        kind = self._pick(f"{name} metric", kinds if task == "tags" else kinds | {"whole batch": 1.5}, needs)
        if kind == "stock":
            return [METRICS[task][self._pick(f"{name} stock metric", list(METRICS[task]))](name="stock")]
        own = {"maximum": Largest, "moving average": Recent, "whole batch": lambda: spread_of_the_batch}
        return [own[kind]()] if kind else []

    # The model

    def _draw_model(self, heads):
        own_loss = self._pick(
            "compute_loss", {None: 22} | dict.fromkeys(OWN_TERMS, 1), dict.fromkeys(OWN_TERMS, COLLECTIVES)
        )
        steps = {None: 30, "mean": 5, "sum": 4, "clips": 3, "clips later": 4}
        self._step = self._pick("train_step", steps, {"clips": WHOLE, "clips later": WHOLE})
        self.model = model_class(own_loss, self._step)(_only(self._inputs), _only([each["output"] for each in heads]))
        if own_loss == "retrieval":
            self.model.candidates = layers.Embedding(IDS, CLASSES)
            self.model.candidates.build()
        watched = {each["name"]: self._metrics(each) for each in heads}
        watched = {name: each for name, each in watched.items() if each}
        weighted = self._chance("weighted metrics", 0.3)
        run = self._pick("run", {None: 30, "eagerly": 2, "XLA": 1})
        self.model.compile(
            self._optimizer(),
            _only([each["loss"] for each in heads]),
            loss_weights=_only([float(each["weight"]) for each in heads]),
            run_eagerly=run == "eagerly",
            jit_compile=True if run == "XLA" and keras.config.backend() != "torch" else "auto",
            **{"weighted_metrics" if weighted else "metrics": watched or None},
        )

    def _optimizer(self):
        make, rate = OPTIMIZERS[self._pick("optimizer", dict.fromkeys(OPTIMIZERS, 1) | {"SGD": 3, "Adam": 3})]
        clipping = {"clipnorm": 0.2, "global_clipnorm": 0.3, "clipvalue": 0.05}
        clip = self._pick("clipping", {None: 7} | dict.fromkeys(clipping, 1))
        options = {clip: clipping[clip]} if clip else {}
        if self._chance("weight decay", 0.15):
            options["weight_decay"] = 0.1
        if self._chance("EMA", 0.15):
            every = self._pick("EMA overwrites every", (None, 3))
            options |= {"use_ema": True, "ema_momentum": 0.6, "ema_overwrite_frequency": every}
        options["gradient_accumulation_steps"] = self._pick("accumulation", {None: 12, 2: 1, 3: 1})
        if self._chance("schedule", 0.2):
            rate = optimizers.schedules.ExponentialDecay(rate, 2, 0.6)
        return make(rate, **options)

    def _draw_rows(self, heads):
        """Set `data` and `validation`, each as `(x, y, sample_weight)`, and `class_weight`."""
        kinds = {None: 6, "rows": 3, "rows, some of them 0": 1}
        if [each["task"] for each in heads] == ["classes"]:
            kinds["classes"] = 3
        kind, weights = "later rows" if self._step == "clips later" else self._pick("weights", kinds), None
        self.class_weight = {0: 0.5, 1: 2.0, 2: 1.0} if kind == "classes" else None
        if kind not in (None, "classes"):
            shapes = [each["labels"].shape[: 2 if each["task"] == "tags" else 1] for each in heads]
            weights = [self._values.uniform(0.3, 2, shape).astype("float32") for shape in shapes]
            for each in weights:
                if kind == "later rows":
                    each[: self._rows - self.combined] *= 0.01  # so the first steps stay under the threshold
                elif kind != "rows":
                    each *= self._values.random(each.shape) > 0.3
        data = _only(self._x), _only([each["labels"] for each in heads]), weights and _only(weights)
        self.data = _some_rows(data, slice(self._rows))
        self.validation = _some_rows(data, slice(self._rows, None)) if self._all_rows > self._rows else None


def _only(parts):
    """A list or a dict, or its part if it has just one."""
    return parts if len(parts) > 1 else next(iter(parts.values() if isinstance(parts, dict) else parts))


def _some_rows(data, rows):
    return tuple(None if part is None else keras.tree.map_structure(lambda each: each[rows], part) for part in data)


class Shaped(layers.Layer):
    """A layer of some kind, whose output has the shape and the mask of its input."""

    def __init__(self, kind=None):
        super().__init__()
        self.kind, self.supports_masking = kind, True

    def compute_output_spec(self, x, *_, **__):
        return keras.KerasTensor(x.shape, x.dtype)


class Spread(Shaped):
    def call(self, x, row):
        return x + row[:, None]


class LookUp(Shaped):
    """Uses a table in a way that does not depend on a row's ids."""

    def __init__(self, kind, table):
        super().__init__(kind)
        self.table = table

    def build(self, shape):
        self.table.build()

    def call(self, x):
        if self.kind == "positions":
            return x + self.table(ops.arange(LENGTH))
        if self.kind == "positions of each row":
            return x + self.table(ops.zeros_like(x[..., 0], "int32") + ops.arange(LENGTH, dtype="int32"))
        if self.kind == "one id":
            return x + self.table(ops.ones((1,), "int32"))
        rows = self.table(ops.arange(IDS)) if self.kind == "all ids" else ops.convert_to_tensor(self.table.embeddings)
        return x + _attention(x, rows)


class AcrossRows(Shaped):
    def __init__(self, kind, gathers):
        super().__init__(kind)
        self.gathers = gathers

    def call(self, x):
        rows = distkeras.all_gather(x) if self.gathers else x
        return x - 0.5 * (ops.mean(rows, axis=0) if self.kind == "centring" else _attention(x, rows))


class Penalty(Shaped):
    def call(self, x):
        if self.kind in ("mean", "both"):
            self.add_loss(0.3 * ops.mean(ops.square(x - 0.5)))
        if self.kind in ("sum", "both"):
            self.add_loss(0.02 * ops.sum(ops.square(x)))
        if "variance" in self.kind:
            self.add_loss(ops.mean(ops.var(x if self.kind == "variance" else distkeras.all_gather(x), axis=0)))
        return x + 0


class Keeper(Shaped):
    """Writes a weight that is not trained. The next step reads it."""

    def build(self, shape):
        is_count = self.kind in ("rows", "steps")
        shape, dtype = ((), "int32") if is_count else (shape[-1:], "float32")
        self.kept = self.add_weight(shape=shape, dtype=dtype, initializer="zeros", trainable=False)

    def call(self, x, training=False):
        result, x = x + 0.3 * ops.sin(ops.cast(self.kept, "float32")), ops.stop_gradient(x)
        if not training:
            return result
        if self.kind in ("rows", "steps"):
            self.kept.assign_add(ops.shape(x)[0] if self.kind == "rows" else 1)
        elif self.kind == "maximum":
            self.kept.assign(ops.maximum(self.kept, ops.max(ops.abs(x), axis=0)))
        else:
            self.kept.assign(0.7 * self.kept + 0.3 * (ops.mean if self.kind == "mean" else ops.var)(x, axis=0))
        return result


def _attention(x, rows):
    return ops.matmul(ops.softmax(ops.matmul(x, ops.transpose(rows))), rows)


def by_row(y_true, y_pred):
    return ops.mean(ops.log1p(ops.square(y_true - y_pred)), axis=-1)


def root_of_the_batch(y_true, y_pred):
    return ops.sqrt(ops.mean(ops.square(y_true - y_pred)) + 0.1)


def mean_of_the_batch(y_true, y_pred):
    return ops.mean(ops.square(y_true - y_pred))


def mean_of_the_positive(y_true, y_pred):
    counts = ops.cast(y_true > 0, "float32")
    return ops.sum(counts * ops.square(y_true - y_pred)) / ops.maximum(ops.sum(counts), 1)


def in_batch_negatives(y_true, y_pred):
    scores = ops.matmul(y_pred, ops.transpose(y_true))
    return ops.logsumexp(scores, axis=1) - ops.sum(y_pred * y_true, axis=1)


def gathered_negatives(y_true, y_pred):
    scores = ops.matmul(y_true, ops.transpose(distkeras.all_gather(y_pred)))
    return ops.logsumexp(scores, axis=1) - ops.sum(y_pred * y_true, axis=1)


class ByRow(losses.Loss):
    def call(self, y_true, y_pred):
        return by_row(y_true, y_pred)


def spread_of_the_batch(y_true, y_pred):
    return ops.max(y_pred) - ops.min(y_pred) + 0 * y_pred[:, 0]


class Largest(metrics.Metric):
    def __init__(self, name="largest"):
        super().__init__(name=name)
        self.value = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(ops.maximum(self.value, ops.max(ops.abs(y_pred))))

    def result(self):
        return ops.copy(self.value.value)


class Recent(Largest):
    def __init__(self, name="recent"):
        super().__init__(name=name)

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(0.5 * self.value + 0.5 * ops.mean(ops.square(y_pred)))


_CROSS_ENTROPIES = {
    "cross entropy": losses.SparseCategoricalCrossentropy,
    "ignoring a class": partial(losses.SparseCategoricalCrossentropy, ignore_class=0),
}
# For each task: the losses that reduce a value for each row or position, and those that need the whole batch.
LOSSES = {
    "classes": (_CROSS_ENTROPIES, {}),
    "tags": (_CROSS_ENTROPIES, {}),
    "numbers": (
        {"squared error": losses.MeanSquaredError, "Huber": losses.Huber, "own, by row": ByRow},
        {
            "one mean": lambda: mean_of_the_batch,
            "one root": lambda: root_of_the_batch,
            "masked mean": lambda: mean_of_the_positive,
        },
    ),
    "pixels": ({"cross entropy": losses.BinaryCrossentropy}, {"Dice": losses.Dice, "Tversky": losses.Tversky}),
    "pairs": ({}, {"in-batch negatives": lambda: in_batch_negatives, "gathered negatives": lambda: gathered_negatives}),
}
_OF_CLASSES = {"accuracy": metrics.SparseCategoricalAccuracy, "cross entropy": metrics.SparseCategoricalCrossentropy}
_OF_NUMBERS = {"absolute error": metrics.MeanAbsoluteError, "root of squares": metrics.RootMeanSquaredError}
METRICS = {
    "classes": _OF_CLASSES,
    "tags": _OF_CLASSES,
    "numbers": _OF_NUMBERS,
    "pairs": _OF_NUMBERS,
    "pixels": {"AUC": partial(metrics.AUC, num_thresholds=8), "F1": partial(metrics.F1Score, "macro", 0.45)},
}
OPTIMIZERS = {
    "SGD": (optimizers.SGD, 0.1),
    "momentum": (partial(optimizers.SGD, momentum=0.8), 0.05),
    "Nesterov": (partial(optimizers.SGD, momentum=0.8, nesterov=True), 0.05),
    "Adam": (partial(optimizers.Adam, epsilon=1e-4), 0.02),
    "AMSGrad": (partial(optimizers.Adam, epsilon=1e-4, amsgrad=True), 0.02),
    "AdamW": (partial(optimizers.AdamW, epsilon=1e-4), 0.02),
    "Adamax": (partial(optimizers.Adamax, epsilon=3e-3), 0.02),
    "Nadam": (partial(optimizers.Nadam, epsilon=3e-3), 0.02),
    "Lamb": (partial(optimizers.Lamb, epsilon=3e-3), 0.02),
    "RMSprop": (partial(optimizers.RMSprop, epsilon=1e-5), 0.01),
    "centred RMSprop": (partial(optimizers.RMSprop, epsilon=1e-5, centered=True, momentum=0.5), 0.01),
    "Adagrad": (optimizers.Adagrad, 0.1),
    "Adadelta": (partial(optimizers.Adadelta, epsilon=1e-4), 0.5),
}


def _first_values(tensor):
    """A number for each row."""
    tensor = ops.cast(keras.tree.flatten(tensor)[0], "float32")
    return tensor[(slice(None), *[0] * (len(tensor.shape) - 1))]


def _retrieval(model, x, y, output):
    """The label's id is looked up inside the loss, and the batch's other ids are its negatives."""
    ids = ops.cast(ops.abs(_first_values(y)) * 2, "int32") % IDS
    return ops.mean(in_batch_negatives(model.candidates(ids), output))


# What a `compute_loss` adds to the compiled losses.
OWN_TERMS = {
    "mean": lambda model, x, y, output: ops.mean(ops.square(output - 0.5)),
    "sum": lambda model, x, y, output: 0.05 * ops.sum(ops.square(output)),
    "variance": lambda model, x, y, output: ops.mean(ops.var(output, axis=0)),
    "with the input": lambda model, x, y, output: ops.square(ops.mean(ops.cos(_first_values(x)) * output[:, 0])),
    "retrieval": _retrieval,
}


def model_class(own_loss, step):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        output = keras.tree.flatten(y_pred)[0]
        term = OWN_TERMS[own_loss](self, x, y, output if len(output.shape) == 2 else output[:, 0])
        return keras.Model.compute_loss(self, x, y, y_pred, sample_weight, training) + term

    if not (own_loss or step):
        return keras.Model
    members = {"compute_loss": compute_loss} if own_loss else {}
    if step:
        members |= {"train_step": STEPS[keras.config.backend()], "step_kind": step}
    return type("Generated", (keras.Model,), members)


def _objective(model, loss, y):
    rows = ops.cast(ops.shape(keras.tree.flatten(y)[0])[0], "float32")
    return loss * rows / 8 if model.step_kind == "sum" else loss


def _clipped(model, gradients, dense=lambda gradient: gradient):
    if not model.step_kind.startswith("clips"):
        return gradients
    gradients = list(map(dense, gradients))
    norm = ops.sqrt(sum(ops.sum(ops.square(each)) for each in gradients))
    return [each * 0.2 / ops.maximum(norm, 0.2) for each in gradients]


def _logs(model, loss, x, y, predicted, weight):
    next(metric for metric in model.metrics if metric.name == "loss").update_state(loss)
    return model.compute_metrics(x, y, predicted, weight)


def _tensorflow_step(self, data):
    import tensorflow as tf

    x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
    with tf.GradientTape() as tape:
        predicted = self(x, training=True)
        loss = _objective(self, self.compute_loss(x, y, predicted, weight), y)
    gradients = tape.gradient(loss, self.trainable_weights)
    self.optimizer.apply(_clipped(self, gradients, tf.convert_to_tensor), self.trainable_weights)
    return _logs(self, loss, x, y, predicted, weight)


def _torch_step(self, data):
    import torch

    x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
    self.zero_grad()
    predicted = self(x, training=True)
    loss = _objective(self, self.compute_loss(x, y, predicted, weight), y)
    loss.backward()
    with torch.no_grad():
        gradients = [each.value.grad for each in self.trainable_weights]
        self.optimizer.apply(_clipped(self, gradients), self.trainable_weights)
    return _logs(self, loss, x, y, predicted, weight)


def _jax_step(self, state, data):
    import jax

    (trainable, others, optimizer, tracked), (x, y, weight) = state, keras.utils.unpack_x_y_sample_weight(data)

    def loss_of(trainable):
        _, (loss, *rest) = self.compute_loss_and_updates(trainable, others, tracked, x, y, weight, True, optimizer)
        return _objective(self, loss, y), rest

    (loss, (predicted, others, tracked)), gradients = jax.value_and_grad(loss_of, has_aux=True)(trainable)
    trainable, optimizer = self.optimizer.stateless_apply(optimizer, _clipped(self, gradients), trainable)
    with keras.StatelessScope(list(zip(self.metrics_variables, tracked, strict=True))) as scope:
        logs = _logs(self, loss, x, y, predicted, weight)
    return logs, (trainable, others, optimizer, list(map(scope.get_current_value, self.metrics_variables)))


STEPS = {"tensorflow": _tensorflow_step, "torch": _torch_step, "jax": _jax_step}

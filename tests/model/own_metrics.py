"""Metrics of one's own, with each kind of state. They all measure the errors of a regression."""

import keras
import numpy as np
from keras import ops


class OfErrors(keras.Metric):
    """A subclass gives the `first` value of each variable, and their `new` values after some errors."""

    first, kind = (0.0,), "float32"

    def __init__(self, name=None):
        super().__init__(name=name or type(self).__name__)
        self.state = [self.add_variable(np.shape(value), "zeros", self.kind) for value in self.first]
        self.reset_state()

    def update_state(self, y_true, y_pred, sample_weight=None):
        errors = ops.reshape(ops.abs(y_true - y_pred), [-1])
        new = self.new(errors, *(ops.copy(variable) for variable in self.state))
        for variable, value in zip(self.state, new, strict=True):
            variable.assign(ops.cast(value, self.kind))

    def reset_state(self):
        for variable, value in zip(self.state, self.first, strict=True):
            variable.assign(np.asarray(value, self.kind))

    def result(self):
        return sum(ops.sum(ops.cast(each, "float32")) * 0.5**place for place, each in enumerate(self.state))


def of_errors(name, new, first=(0.0,), kind="float32"):
    return type(name, (OfErrors,), {"new": staticmethod(new), "first": first, "kind": kind})


def size(errors):
    return ops.sum(ops.ones_like(errors))


def welford(errors, count, mean, squares):
    rows, shift = size(errors), ops.mean(errors) - mean
    total = count + rows
    return total, mean + shift * rows / total, squares + ops.var(errors) * rows + shift**2 * count * rows / total


def worst_and_its_neighbour(errors, worst, other):
    return ops.maximum(worst, ops.max(errors)), ops.where(ops.max(errors) > worst, ops.min(errors), other)


Total = of_errors("Total", lambda e, total: [total + ops.sum(e)])
FromTen = of_errors("FromTen", lambda e, total: [total + ops.sum(e)], (10.0,))
Worst = of_errors("Worst", lambda e, worst: [ops.maximum(worst, ops.max(e))])
Best = of_errors("Best", lambda e, best: [ops.minimum(best, ops.min(e))], (np.inf,))
Negative = of_errors("Negative", lambda e, most: [ops.maximum(most, ops.max(-e - 1))], (-1e9,))
Mixed = of_errors(
    "Mixed",
    lambda e, s: [ops.stack([s[0] + ops.sum(e), ops.maximum(s[1], ops.max(e)), ops.minimum(s[2], ops.min(e))])],
    ([0.0, -np.inf, 50.0],),
)
Hits = of_errors("Hits", lambda e, hits: [hits + ops.sum(ops.cast(e == 0, "int32"))], (0,), "int32")
Any = of_errors("Any", lambda e, seen: [ops.logical_or(seen, ops.any(e > 0.5))], (False,), "bool")

Moving = of_errors("Moving", lambda e, mean: [0.75 * mean + 0.25 * ops.mean(e)])
Slow = of_errors("Slow", lambda e, mean: [0.9999 * mean + 0.0001 * ops.mean(e)])
Last = of_errors("Last", lambda e, last: [ops.mean(e)])
Variance = of_errors("Variance", welford, (0.0, 0.0, 0.0))
Capped = of_errors("Capped", lambda e, n, total: [n + size(e), total + ops.where(n < 1e5, ops.sum(e), 0)], (0.0, 0.0))
Neighbour = of_errors("Neighbour", worst_and_its_neighbour, (0.0, 0.0))
TopTwo = of_errors("TopTwo", lambda e, top: [ops.top_k(ops.concatenate([top, e]), 2)[0]], ([0.0, 0.0],))
Never = of_errors("Never", lambda e, last: [ops.where(ops.max(e) > 1e12, ops.max(e), last)])


class Lifelong(Total):
    def reset_state(self):
        pass


class Median(keras.Metric):
    """Keeps a list, and has no result while that is empty."""

    def __init__(self, name="median"):
        super().__init__(name=name)
        self.errors = []

    def update_state(self, y_true, y_pred, sample_weight=None):
        try:
            errors = ops.convert_to_numpy(ops.stop_gradient(ops.abs(y_true - y_pred)))
        except Exception:  # Keras builds the metric with symbols
            self.errors.append(np.zeros(1))
        else:
            self.errors.append(errors.ravel())

    def reset_state(self):
        self.errors = []

    def result(self):
        return float(np.median(np.concatenate(self.errors)))


class Box:
    def __init__(self):
        self.items = []

    def append(self, item):
        self.items.append(item)


class Boxed(Median):
    """Keeps its list in an object that is not plain data."""

    def __init__(self):
        super().__init__("boxed")
        self.reset_state()

    def reset_state(self):
        self.errors = Box()

    def result(self):
        return float(np.median(np.concatenate(self.errors.items)))


class CountsInPython(Total):
    calls = 0

    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(y_true, y_pred)
        self.calls += 1

    def reset_state(self):
        super().reset_state()
        self.calls = 0

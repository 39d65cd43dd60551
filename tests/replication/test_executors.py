"""An executor imports the user's modules for itself: it gets the driver's values, and is checked."""

import os
import shutil
import sys
import textwrap
from importlib import import_module
from itertools import count

import keras
import numpy as np
import pytest
from keras import layers

from distkeras import Trainer
from distkeras.errors import ModelError
from distkeras.evaluators import ModelEvaluator
from distkeras.predictors import ModelPredictor
from distkeras.replication import pickling
from distkeras.replication.modules import values
from distkeras.replication.modules.adoption import Adoption, adopting
from tests.support import assert_same_weights, blobs, classifier, frame

X, Y = blobs(16)
_numbers = count()

SETTINGS = """
    import dataclasses, threading
    import keras

    @dataclasses.dataclass
    class Config:
        factor: float = 1.0

    BETA, TABLE, CONFIG, LOCK, UNSET = 1.0, {"factor": 1.0}, Config(), threading.Lock(), object()
    GAIN = keras.Variable(1.0, trainable=False)
    ACTIVATION = abs

    def beta():
        return BETA
"""
CODE = """
    import functools, os, pathlib
    import keras
    from . import settings
    from .settings import CONFIG, LOCK, TABLE, UNSET, beta

    SCALE, HERE, BIG = 1.0, pathlib.Path(__file__), list(range(2000))

    class Base:
        factor = 1.0

    class Scaling(Base):
        def __call__(self):
            return self.times()

        def times(self):
            return self.factor

    def plain():
        return SCALE

    def through_its_module():
        return settings.BETA

    def by_name():
        return getattr(settings, "BETA")

    def imported_late():
        from .settings import BETA
        return BETA

    def calling():
        return beta()

    def from_a_dict():
        return TABLE["factor"]

    def from_an_object():
        return CONFIG.factor

    def from_a_default(table=TABLE):
        return table["factor"]

    def replaced():
        return settings.ACTIVATION(1.0)

    def decorator(function):
        @functools.wraps(function)
        def wrapper():
            return function()
        return wrapper

    @decorator
    def decorated():
        return SCALE

    @functools.cache
    def cached():
        return SCALE

    def through_a_cache():
        return cached()

    if keras.config.backend() == "tensorflow":
        from tensorflow import function as compiled
    elif keras.config.backend() == "jax":
        from jax import jit as compiled
    else:
        compiled = functools.cache

    @compiled
    def traced():
        return keras.ops.ones(()) * SCALE

    def through_a_trace():
        return float(traced())

    def beside_a_lock(given=UNSET):
        with LOCK:
            return SCALE if given is UNSET else None

    def from_a_variable():
        return float(settings.GAIN.numpy())

    def here():
        return HERE

    def big():
        return len(BIG)

    class Scaled(keras.Layer):
        def call(self, x):
            return x * SCALE

    def loss(y, p):
        return settings.GAIN * keras.losses.sparse_categorical_crossentropy(y, p)

    def shifted(columns):
        return {**columns, "features": columns["features"] + TABLE["factor"]}

    def by_environment(columns):
        return {**columns, "features": columns["features"] * float(os.environ.get("DISTKERAS_TEST_GAIN", 1))}
"""


class Package:
    """A package of the user's, with a new name. Each `load` imports it as another process would."""

    def __init__(self, folder):
        self.name = f"users_package_{next(_numbers)}"
        self.path = folder / self.name
        self.path.mkdir()
        for name, source in {"__init__": "", "settings": SETTINGS, "code": CODE}.items():
            (self.path / f"{name}.py").write_text(textwrap.dedent(source))

    def load(self):
        self.forget()
        return import_module(f"{self.name}.code")

    def forget(self):
        for name in [name for name in sys.modules if name.partition(".")[0] == self.name]:
            del sys.modules[name]


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield (made := Package(tmp_path))
    made.forget()


def change(code, value):
    code.SCALE = code.settings.BETA = code.TABLE["factor"] = code.CONFIG.factor = code.Base.factor = value
    code.settings.ACTIVATION = lambda x: x * value
    code.settings.GAIN.assign(value)


def holding(module):
    return lambda: module.BETA


READERS = {
    name: lambda code, name=name: getattr(code, name)
    for name in (
        *("plain", "through_its_module", "by_name", "imported_late", "calling", "from_a_dict", "from_an_object"),
        *("from_a_default", "replaced", "decorated", "beside_a_lock", "from_a_variable"),
        *("through_a_cache", "through_a_trace"),
    )
} | {
    "class attribute": lambda code: code.Scaling(),
    "method": lambda code: code.Scaling().times,
    "notebook code": lambda code: holding(code.settings),
}


@pytest.mark.contract
@pytest.mark.parametrize("name", READERS)
def test_a_task_has_the_drivers_values_and_leaves_none_behind(package, name):
    change(on_driver := package.load(), 3.0)
    pickled = pickling.dumps(READERS[name](on_driver))
    on_executor = package.load()
    with Adoption():
        assert pickling.loads(pickled)() == 3
    assert READERS[name](on_executor)() == 1


def test_tasks_that_feed_each_other_in_one_process_have_their_own_values(package):
    def task(pickled):
        def run(batches):
            read = pickling.loads(pickled)
            for batch in batches:
                yield [*batch, read()]

        return run

    code, tasks = package.load(), []
    for code.SCALE in (2.0, 1.0, 3.0):
        tasks.append(task(pickling.dumps(code.plain)))
    package.load()
    batches = iter([[], []])
    for each in tasks:
        batches = adopting(each, batches)
    assert list(batches) == [[2, 1, 3], [2, 1, 3]]


def test_a_path_that_only_the_driver_has_is_not_sent(package):
    code = package.load()
    code.HERE = code.HERE.with_name("elsewhere.py")
    pickled = pickling.dumps(code.here)
    package.load()
    with Adoption():
        assert pickling.loads(pickled)().name == "code.py"


def test_a_value_that_is_too_large_to_send_is_refused_only_if_it_differs(package, monkeypatch):
    monkeypatch.setattr(values, "_MOST_BYTES", 1000)
    code = package.load()
    as_imported = pickling.dumps(code.big)
    code.BIG.pop()
    changed = pickling.dumps(code.big)
    package.load()
    with Adoption():
        assert pickling.loads(as_imported)() == 2000
        with pytest.raises(ModelError, match=r"code\.BIG`, which has another value"):
            pickling.loads(changed)


@pytest.mark.contract
def test_a_model_with_only_the_code_of_keras_needs_no_check():
    (model := classifier()).train_on_batch(X, Y)
    assert pickling.dump(model, with_modules=True).own_code is None


def model_of(code):
    return classifier("sgd", lambda: [code.Scaled()], code.loss)


def on_executors(spark, package):
    """Send the package as it is now. The driver goes on with its own files."""
    spark.sparkContext.addPyFile(shutil.make_archive(str(package.path), "zip", package.path.parent, package.name))


@pytest.mark.contract
@pytest.mark.beyond_core
def test_training_and_scoring_follow_the_drivers_values_from_one_run_to_the_next(spark, package):
    on_executors(spark, package)
    code, rows = package.load(), frame(spark, X, Y)
    change(code, 0.5)
    model, x = model_of(code), X + 0.5
    trained = Trainer(model, num_workers=2, batch_size=4, preprocess=code.shifted).train(rows, shuffle=False)
    model.fit(x, Y, batch_size=8, shuffle=False, verbose=0)
    assert_same_weights(trained, model)
    found = ModelEvaluator(trained, preprocess=code.shifted).evaluate(rows)["loss"]
    assert found == pytest.approx(model.evaluate(x, Y, verbose=0)[0], rel=1e-5)
    for value in (0.5, 1.0):  # the second is the module's own
        change(code, value)
        scored = ModelPredictor(trained, preprocess=code.shifted).predict(rows).collect()
        expected = keras.ops.convert_to_numpy(model(X + value))
        np.testing.assert_allclose([row.prediction for row in scored], expected, atol=1e-5)


@pytest.mark.slow
def test_a_callback_assigns_to_a_variable_that_the_loss_reads_through_its_module(spark, package):
    on_executors(spark, package)
    code = package.load()
    anneal = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: code.settings.GAIN.assign(1.0 + 2 * epoch))
    trainer = Trainer(model_of(code), num_workers=2, batch_size=4, num_epoch=2, callbacks=[anneal])
    results = trainer.train(frame(spark, X, Y), shuffle=False), trainer.simulate((X, Y), shuffle=False)
    (model := model_of(code)).compile("sgd", code.loss)
    for epoch in range(2):  # a new compilation each time, in which JAX reads the variable anew
        code.settings.GAIN.assign(1.0 + 2 * epoch)
        model.make_train_function(force=True)
        model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    for trained in results:
        assert_same_weights(trained, model)


def test_an_executor_with_another_version_of_a_module_is_refused(spark, package):
    on_executors(spark, package)
    source = package.path / "code.py"
    source.write_text(source.read_text().replace("return x * SCALE", "return x * SCALE * 1.1"))
    with pytest.raises(ModelError, match=rf"layer 'scaled.*differs.*another version of the module {package.name}.code"):
        Trainer(model_of(package.load()), num_workers=2).train(frame(spark, X, Y))


@pytest.mark.slow
def test_an_executor_with_another_environment_variable_is_refused(spark, package, monkeypatch):
    on_executors(spark, package)
    monkeypatch.setitem(os.environ, "DISTKERAS_TEST_GAIN", "2")
    with pytest.raises(ModelError, match=r"after `preprocess` differs.*spark\.executorEnv\.DISTKERAS_TEST_GAIN"):
        Trainer(classifier(), num_workers=2, preprocess=package.load().by_environment).train(frame(spark, X, Y))


@pytest.mark.slow
def test_random_draws_are_not_taken_for_another_executor(spark):
    class Noisy(layers.Layer):
        def call(self, x):
            return x + np.random.default_rng().normal(size=4).astype("float32")

    def shaken(columns):
        return {**columns, "features": columns["features"] * np.random.default_rng().uniform(1, 2)}

    model = classifier("sgd", lambda: [layers.Dropout(0.5), Noisy()])
    Trainer(model, num_workers=2, preprocess=shaken).train(frame(spark, X, Y))

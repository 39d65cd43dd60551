"""Runs any Keras model over a Spark DataFrame, a pandas one or a dict of arrays. Only the first needs PySpark."""

from __future__ import annotations

import os
import random
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

import pandas as pd
import pyarrow as pa

from distkeras import checks
from distkeras.data.names import paths_to_try
from distkeras.data.options import check_columns, listed
from distkeras.data.partitioning import derive_seed
from distkeras.errors import ModelError
from distkeras.inference.local.scoring import LocalScoring
from distkeras.inference.options import Scorer, members_of
from distkeras.inference.outputs import OutputNames, columns_for
from distkeras.inference.predict import Request

if TYPE_CHECKING:
    from distkeras.saving.predictor import Settings

Frame = TypeVar("Frame")
_lock = threading.RLock()  # a prediction changes the caller's model for a moment


@dataclass(eq=False, repr=False)
class ModelPredictor(Scorer):
    """A model with all that it takes to score raw rows, in Spark or without it. Needs no trainer and no Redis.

    Args:
        keras_model: A model, or a list of models with the same inputs and outputs, whose mean is taken.
            Of outputs that are not floats, the commonest value is taken.
        features_col, preprocess: As in the trainers.
        preprocess_cols: As in the trainers. The data may lack those that the model's inputs are not made of.
        pad_values: As in the trainers. Columns that are no inputs, such as the label, are ignored.
        output_col: The new column. With several outputs: a list, a dict from output to column, or a name to
            which each output's is added, as in "prediction_price".
        layer: The name of an inner layer, whose output is taken instead of the model's.
        batch_size: Rows in one call of the model.
        on_invalid: "error", or "skip" to give an invalid row a null prediction.
        seed: Makes a model that draws random numbers draw the same ones in each call of `predict`.
        training_cols: The label and weight columns that `preprocess` was given in training. The data needs none.
        schema: A Spark DataFrame or an Arrow schema, whose types the columns of pandas and of dicts are given.
    """

    output_col: OutputNames = "prediction"
    _: KW_ONLY
    layer: str | None = None
    batch_size: int = 256
    seed: int | None = None
    training_cols: Sequence[str] = ()
    schema: Any = None
    _settings: Settings | None = field(init=False, default=None)  # those of Keras when it was saved
    _calls: int = field(init=False, default=0)  # on Spark
    _local: tuple[list[Any], str, LocalScoring] | None = field(init=False, default=None)  # and what it was made for

    def __post_init__(self) -> None:
        from distkeras.backends.common.predict import declared_outputs
        from distkeras.model.checks import check_model

        super().__post_init__()
        check_columns("output_col", self.output_col)
        checks.instance("layer", self.layer, str, "a layer's name", optional=True)
        checks.integer("seed", self.seed, 0, optional=True)
        checks.number("seed", self.seed, "[0, 9e18]", optional=True)
        checks.instance("training_cols", self.training_cols, list | tuple, "a list of columns' names")
        if self.training_cols:
            check_columns("training_cols", self.training_cols)
        if _is_spark_frame(self.schema):
            self.schema = schema_of(self.schema)
        checks.instance("schema", self.schema, pa.Schema, "a Spark DataFrame or a `pyarrow.Schema`", optional=True)
        for model in members_of(self.keras_model):
            check_model(model)
            if not model.built:
                raise ModelError(f"Model {model.name!r} has no weights yet. Train it, or load its weights, first.")
        models, layer = self._models()
        declared = None if layer else declared_outputs(models[0])
        columns_for(self.output_col, declared)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_local": None}

    @overload
    def predict(self, dataframe: Mapping[str, Any]) -> dict[str, Any]: ...
    @overload
    def predict(self, dataframe: Frame) -> Frame: ...
    def predict(self, dataframe: Any) -> Any:
        """Return the data with a further column for each output, which holds a flattened array for each row.

        Args:
            dataframe: A Spark DataFrame or a stream, whose result is computed when it is used. Or a pandas DataFrame
                or a dict of arrays, which is scored in this process.
        """
        with _lock, _keras_settings(self._settings):
            if isinstance(dataframe, pd.DataFrame | Mapping):
                return self._local_scoring()(dataframe)
            if not _is_spark_frame(dataframe):
                raise TypeError(
                    "`dataframe` must be a Spark DataFrame, a pandas DataFrame or a dict of arrays. "
                    f"Received: {type(dataframe).__name__}."
                )
            from distkeras.inference import frames

            return frames.predict(dataframe, *self._checked(), self._next_seed())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the predictor to one local file. A failure leaves what was at `path` as it was."""
        from distkeras.inference.local.round_trip import check_same_outputs
        from distkeras.replication.tables import without_state
        from distkeras.saving import predictor

        with _lock, _keras_settings(self._settings):
            self._checked()
            options = {each.name: getattr(self, each.name) for each in fields(ModelPredictor) if each.init}
            members = members_of(options.pop("keras_model"))
            options |= {"schema": self._used_schema(), "is_list": members[0] is not self.keras_model}
            with without_state():
                predictor.write(path, members, options, _current_settings(), check_same_outputs)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` has written. The file holds code, which this runs, so load only what you trust."""
        from distkeras.saving import predictor

        floatx, epsilon, image_format = predictor.describe(path)["settings"]
        with _lock, _keras_settings((floatx, epsilon, image_format)):
            models, options = predictor.read(path)
            loaded = cls(models if options.pop("is_list") else models[0], **options)
        loaded._settings = floatx, epsilon, image_format
        return loaded

    def _checked(self) -> tuple[list[Any], Request]:
        """Check the options, which can be assigned to, and the models. Returns those to run, and what to compute."""
        from distkeras.model.checks import check_adapted, check_stateless
        from distkeras.model.inputs.signature import Signature

        self.__post_init__()
        models, layer = self._models()
        for model in models:
            check_stateless(model)
            check_adapted(model)
        signature = replace(Signature.of(members_of(self.keras_model)[0], self), model=models[0])
        skip = self.on_invalid == "skip"
        return models, Request(signature, self.output_col, layer, tuple(self.training_cols), int(self.batch_size), skip)

    def _local_scoring(self) -> LocalScoring:
        """It is made anew when an option has changed."""
        objects = [*members_of(self.keras_model), self.preprocess, self.schema]
        options = self.features_col, self.preprocess_cols, self.pad_values, self.output_col, self.training_cols
        state = repr((*map(id, objects), *options, self.on_invalid, self.batch_size, self.layer, self.seed))
        if self._local is None or self._local[1] != state:
            self._local = objects, state, LocalScoring(*self._checked(), self.schema, self.seed)
        return self._local[2]

    def _models(self) -> tuple[list[Any], str | None]:
        """The models to run, cut off at `layer` where their graphs allow that. Else that layer is returned too."""
        import keras

        from distkeras.backends.common.predict import find_layer
        from distkeras.model.internals import input_structure

        models = members_of(self.keras_model)
        if self.layer is None:
            return models, None
        pairs = [(model, find_layer(model, self.layer)) for model in models]
        if any(input_structure(model) is None or layer not in model.layers for model, layer in pairs):
            return models, self.layer
        return [keras.Model(input_structure(model), layer.output) for model, layer in pairs], None

    def _next_seed(self) -> int:
        """As in Keras, each call draws anew, and the calls repeat in another program if the model was seeded."""
        from distkeras.inference.internals import given_seeds

        if self.seed is not None:
            return int(self.seed)
        self._calls += 1
        seeds = given_seeds(members_of(self.keras_model))
        return derive_seed(self._calls, *seeds) if seeds else random.getrandbits(31)  # as Keras draws a seed

    def _used_schema(self) -> pa.Schema | None:
        """The file does not tell the names of a table's other columns."""
        from distkeras.model.inputs.signature import input_names

        if self.schema is None:
            return None
        names = listed(self.preprocess_cols) or (
            *listed(self.features_col),
            *input_names(members_of(self.keras_model)[0]),
        )
        used = {part.lower() for name in names for path in paths_to_try(name) for part in path[:1]}
        return pa.schema(each for each in self.schema if each.name.lower() in used)


def schema_of(data: Any) -> pa.Schema | None:
    """The types of a Spark DataFrame's columns, as a predictor's `schema`. None for any other data."""
    if not _is_spark_frame(data):
        return None
    from distkeras.inference.frames import arrow_schema

    return arrow_schema(data)


def _is_spark_frame(thing: Any) -> bool:
    if sys.modules.get("pyspark") is None:
        return False
    from distkeras.spark.frames.schema import is_frame

    return is_frame(thing)


def _current_settings() -> Settings:
    import keras

    return keras.config.floatx(), keras.config.epsilon(), keras.config.image_data_format()


@contextmanager
def _keras_settings(settings: Settings | None) -> Iterator[None]:
    """Inside, Keras has those settings, if any are given."""
    import keras

    def adopt(floatx: str, epsilon: float, image_format: str) -> None:
        keras.config.set_floatx(floatx)
        keras.config.set_epsilon(epsilon)
        keras.config.set_image_data_format(image_format)

    before = _current_settings()
    if settings is None or settings == before:
        yield
        return
    adopt(*settings)
    try:
        yield
    finally:
        adopt(*before)

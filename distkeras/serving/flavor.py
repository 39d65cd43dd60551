"""Writes a predictor as an MLflow model, with the flavors `python_function` and `keras`."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np

from distkeras import checks
from distkeras.errors import DataError
from distkeras.inference.local.arrow import spark_name
from distkeras.inference.options import members_of
from distkeras.predictors import ModelPredictor
from distkeras.replication.tables import share_folders
from distkeras.serving import example, pyfunc
from distkeras.serving.keras_flavor import add_keras_flavor

_PACKAGE = Path(__file__).parents[1]


def log_model(
    predictor: ModelPredictor,
    rows: Any,
    name: str = "model",
    *,
    registered_model_name: str | None = None,
    extra_pip_requirements: Sequence[str] = (),
) -> Any:
    """Log what `save_model` writes to the active MLflow run, and return MLflow's `ModelInfo`. Failures are raised."""
    from distkeras.driver.mlflow.logbook import log_saved_model

    with tempfile.TemporaryDirectory() as scratch:
        save_model(predictor, rows, Path(scratch, "model"), extra_pip_requirements=extra_pip_requirements)
        return log_saved_model(Path(scratch, "model"), name, registered_model_name)


def save_model(
    predictor: ModelPredictor, rows: Any, path: str | os.PathLike[str], *, extra_pip_requirements: Sequence[str] = ()
) -> None:
    """Write the predictor as an MLflow model, with a signature, its requirements and the code of distkeras.

    Args:
        predictor: Such as `trainer.predictor()`.
        rows: A Spark DataFrame, a pandas one or a dict of arrays, like those to be scored. The signature has its
            columns' types. The saved model is tried on its first rows, none of which is stored.
        path: A new or empty local folder.
        extra_pip_requirements: Packages that are needed though no code imports them, such as pandas's `openpyxl`.
    """
    checks.instance("predictor", predictor, ModelPredictor, "a `ModelPredictor`, such as `trainer.predictor()`")
    checks.instance("extra_pip_requirements", extra_pip_requirements, list | tuple, "a list of requirements")
    write_pyfunc(predictor, rows, Path(path), extra_pip_requirements)
    add_keras_flavor(predictor.keras_model, Path(path), {})


def write_pyfunc(
    predictor: ModelPredictor, rows: Any, path: Path, extra_requirements: Sequence[str], *, has_signature: bool = True
) -> None:
    import keras
    import mlflow.pyfunc
    from mlflow.models import Model, ModelSignature

    from distkeras.saving.predictor import describe
    from distkeras.serving import signature
    from distkeras.serving.requirements import requirements

    columns, schema = example.example_of(predictor, rows)
    typed = copy(predictor)
    typed.schema = schema
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "predictor")
        typed.save(data / pyfunc.PREDICTOR)
        loaded = example.lenient(ModelPredictor.load(data / pyfunc.PREDICTOR))
        share_folders(members_of(predictor.keras_model), members_of(loaded.keras_model))
        outputs = example.outputs_on(loaded, columns)
        example.check_same(example.lenient(typed), columns, outputs)
        if not all(outputs.values()):
            predictor.predict(columns)  # which says what is wrong with them, unless it skips them
            raise DataError("There is no valid row among the first ones to try the model on. Give other `rows`.")
        needless = example.needless_columns(loaded, columns)
        for label in set(needless) & set(predictor.training_cols):
            schema = schema.remove(schema.get_field_index(label))
        manifest: pyfunc.Manifest = {
            "version": pyfunc.VERSION,
            "backend": keras.config.backend(),
            "inputs": schema.names,
            "outputs": list(outputs),
            "width": _width(predictor, outputs),
        }
        (data / pyfunc.MANIFEST).write_text(json.dumps(manifest, indent=1))

        if all(isinstance(each, np.ndarray) and each.dtype.kind in "biuf" for each in columns.values()):
            inputs = signature.of_tensors({name: columns[name] for name in schema.names})
        else:
            takes_nulls = predictor.preprocess_cols is not None or predictor.on_invalid == "skip"
            inputs = signature.of_columns(schema, needless, takes_nulls=takes_nulls)
        dtypes = {name: values[0].dtype for name, values in outputs.items()}
        declared = ModelSignature(inputs, signature.of_outputs(dtypes, is_array=manifest["width"] is not None))
        needed = requirements(members_of(predictor.keras_model), describe(data / pyfunc.PREDICTOR)["imports"])
        mlflow.pyfunc.save_model(
            str(path),
            loader_module=pyfunc.__name__,
            data_path=str(data),
            code_paths=[str(_PACKAGE)],
            mlflow_model=Model(signature=declared if has_signature else None),
            metadata={"column_types": {field.name: spark_name(field.type) for field in schema}},
            pip_requirements=[*needed, *extra_requirements],
        )


def _width(predictor: ModelPredictor, outputs: Mapping[str, list[np.ndarray]]) -> int | None:
    """The length of every prediction, if there is one output of floats and nothing shows that its length can vary."""
    from distkeras.backends.common.predict import declared_outputs

    first, *others = outputs.values()
    declared = None if predictor.layer else declared_outputs(members_of(predictor.keras_model)[0])
    is_open = any(None in each.shape[1:] for each in (declared or {}).values())
    if others or is_open or first[0].dtype.kind != "f" or len(set(map(len, first))) > 1:
        return None
    return len(first[0])

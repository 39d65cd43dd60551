"""A lookup that only `preprocess` holds may outgrow its Embedding. That is an error on every backend."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops

import distkeras
from distkeras.errors import DataError
from distkeras.predictors import ModelPredictor
from tests.adapting.test_growing import adapted, grow
from tests.support import frame

pytestmark = pytest.mark.contract


class Scorer(keras.Model):
    """Takes an id and a number side by side."""

    def __init__(self, to_id=lambda ids: ids):
        super().__init__()
        self.to_id, self.words = to_id, layers.Embedding(4, 1, name="words")
        self(np.zeros((1, 2), "float32"))

    def call(self, x):
        return self.words(self.to_id(x[:, 0])) + x[:, 1:]


def through(lookup):
    return lambda columns: columns | {"word": ops.convert_to_numpy(lookup(columns["word"]))}


def predictor_of(model, lookup, **options):
    return ModelPredictor(model, features_col=["word", "size"], preprocess=through(lookup), **options)


def test_an_id_beyond_the_embedding_is_refused_in_prediction():
    lookup, rows = adapted(layers.StringLookup()), pd.DataFrame({"word": [*"abcd"], "size": 1000.0})
    predictor = predictor_of(Scorer(), lookup)
    assert np.isfinite(np.stack(predictor.predict(rows).prediction)).all()
    grow(lookup, ["d"])
    with pytest.raises(DataError, match="id 4 after `preprocess`, but layer 'words' has 4 rows"):
        predictor_of(Scorer(), lookup).predict(rows)
    skipped = predictor_of(Scorer(), lookup, on_invalid="skip").predict(rows)
    assert skipped.prediction.isna().tolist() == [False, False, False, True]
    for to_id in lambda ids: ops.minimum(ids, 3), lambda ids: ids % 4:
        assert len(predictor_of(Scorer(to_id), lookup).predict(rows)) == 4


@pytest.mark.beyond_core
def test_an_id_beyond_the_embedding_is_refused_in_training(spark):
    lookup = adapted(layers.StringLookup())
    model = keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(4, 1, name="words")])
    model.compile("sgd", "mse")
    data = frame(spark, word=[*"abc" * 20, "d"], label=[1.0] * 61)
    distkeras.adapt({"word": lookup}, data)
    trainer = distkeras.Trainer(model, num_workers=1, features_col="word", preprocess=through(lookup))
    with pytest.raises(DataError, match="layer 'words' has 4 rows"):
        trainer.simulate(data)

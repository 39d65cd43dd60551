"""Recommenders that are made as keras-rs teaches: subclasses that are not built yet, with its layers and losses."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from tests.real_models.comparing import SPLIT, assert_like_fit, made, trainer_of, way_of
from tests.support import frame, on_tensorflow
from tests.zoo.pattern import ROWS, compiled, integers

USERS, FILMS, WIDTH = 12, 20, 8
USER, FILM = integers(0, USERS).astype("int32"), integers(1, FILMS, seed=1).astype("int32")
RATING = (integers(1, 6, seed=2) / 5).astype("float32")
LISTS = np.array([np.random.default_rng(row).permutation(FILMS)[:5] for row in range(ROWS)], "int32")
GRADES = integers(1, 6, 5, seed=3).astype("float32")


@pytest.fixture(autouse=True)
def imported():
    """The import draws random numbers, so it must come before the seed is set."""
    import keras_rs  # noqa: F401


def adagrad():
    return keras.optimizers.Adagrad(0.1)


def ranking(users=USERS, films=FILMS):
    import keras_rs

    class Ranking(keras.Model):
        def __init__(self):
            super().__init__()
            self.users, self.films = layers.Embedding(users, WIDTH), layers.Embedding(films, WIDTH)
            # It makes its initializer anew when it is built, so only a seed gives both twins the same kernel.
            self.cross = keras_rs.layers.FeatureCross(kernel_initializer=keras.initializers.GlorotUniform(seed=0))
            self.head = keras.Sequential([layers.Dense(16, "relu"), layers.Dense(1)])

        def call(self, inputs):
            both = ops.concatenate([self.users(inputs["user"]), self.films(inputs["film"])], axis=1)
            return self.head(self.cross(both))

    return compiled(Ranking(), "mse", adagrad(), metrics=[keras.metrics.RootMeanSquaredError()])


def retrieving(queries, films):
    """Two towers. Only in inference does it search all the films."""
    import keras_rs

    class Retrieving(keras.Model):
        def __init__(self):
            super().__init__()
            self.queries, self.films = queries, layers.Embedding(films, WIDTH)
            self.search = keras_rs.layers.BruteForceRetrieval(k=3, return_scores=False)

        def build(self, shape):
            self.queries.build(shape)
            self.films.build(shape)
            self.search.candidate_embeddings = self.films.embeddings
            self.search.build(shape)
            super().build(shape)

        def call(self, inputs, training=False):
            found = {"queries": self.queries(inputs)}
            return found if training else found | {"best": self.search(found["queries"])}

    return Retrieving


def retrieval(users=USERS, films=FILMS):
    class Retrieval(retrieving(layers.Embedding(users, WIDTH), films)):
        def compute_loss(self, x, y, y_pred, sample_weight, training=True):
            scores = ops.sum(y_pred["queries"] * self.films(y["film"]), axis=1, keepdims=True)
            return keras.losses.MeanSquaredError()(ops.expand_dims(y["rating"], -1), scores, sample_weight)

    return compiled(Retrieval(), None, keras.optimizers.Adagrad(0.5))


def sequential():
    class NextFilm(retrieving(keras.Sequential([layers.Embedding(FILMS, WIDTH), layers.GRU(WIDTH)]), FILMS)):
        def compute_loss(self, x, y, y_pred, sample_weight, training=True):
            """The films of the batch's other rows are the negatives."""
            scores = ops.matmul(y_pred["queries"], ops.transpose(self.films(y)))
            labels = ops.eye(ops.shape(scores)[0], ops.shape(scores)[1])
            return keras.losses.CategoricalCrossentropy(from_logits=True)(labels, scores, sample_weight)

    return compiled(NextFilm(), None, keras.optimizers.AdamW(0.01, epsilon=1e-4))


def listwise():
    import keras_rs

    class Listwise(keras.Model):
        def __init__(self):
            super().__init__()
            self.users, self.films = layers.Embedding(USERS, WIDTH), layers.Embedding(FILMS, WIDTH)
            self.head = keras.Sequential([layers.Dense(16, "tanh"), layers.Dense(1)])

        def call(self, inputs):
            films = self.films(inputs["films"])
            users = ops.repeat(ops.expand_dims(self.users(inputs["user"]), 1), ops.shape(films)[1], axis=1)
            return ops.squeeze(self.head(ops.concatenate([users, films], axis=-1)), -1)

    metrics = [keras_rs.metrics.NDCG(k=3, shuffle_ties=False, name="ndcg")]
    return compiled(Listwise(), keras_rs.losses.PairwiseHingeLoss(), adagrad(), metrics=metrics)


def test_ranking():
    trainer, _ = assert_like_fit(ranking, {"user": USER, "film": FILM}, RATING)
    assert way_of(trainer) == "split"


@pytest.mark.slow
@on_tensorflow
def test_ranking_with_large_tables_sends_only_the_rows_that_it_uses():
    trainer, _ = assert_like_fit(lambda: ranking(20_000, 20_000), {"user": USER * 999, "film": FILM * 999}, RATING)
    assert way_of(trainer) in SPLIT
    assert trainer.history.workers["bytes_out"].max() < 8 * 20_000 * WIDTH * 4, "less than a table for each step"


@pytest.mark.slow
@pytest.mark.parametrize("spread", [1, 999], ids=["small tables", "large tables"])
def test_retrieval(spread):
    x, y = USER * spread, {"film": FILM * spread, "rating": RATING}
    trainer, trained = assert_like_fit(lambda: retrieval(USERS * spread, FILMS * spread), x, y)
    assert way_of(trainer) in SPLIT
    scores = trained.queries.get_weights()[0][x] @ trained.films.get_weights()[0].T
    assert trained.predict(x, verbose=0)["best"][:, 0].tolist() == scores.argmax(axis=1).tolist()


@pytest.mark.slow
def test_retrieval_on_spark(spark):
    y = {"film": FILM, "rating": RATING}
    rows = frame(spark, USER, **y)
    trainer, _ = assert_like_fit(
        retrieval,
        USER,
        y,
        train=lambda trainer: trainer.train(rows, shuffle=False, validation=rows),
        label_col={name: name for name in y},
    )
    assert way_of(trainer) in SPLIT


@pytest.mark.slow
def test_sequential_retrieval_with_in_batch_negatives():
    trainer, _ = assert_like_fit(sequential, LISTS, FILM)
    assert way_of(trainer) in SPLIT


@pytest.mark.slow
def test_listwise_ranking():
    trainer, _ = assert_like_fit(listwise, {"user": USER, "films": LISTS}, GRADES)
    assert way_of(trainer) in SPLIT


@pytest.mark.slow
@pytest.mark.parametrize("pad_values", [None, {"label": -1}], ids=["by shape", "padded"])
def test_lists_of_unequal_length_have_the_ndcg_of_each_list_alone(spark, pad_values):
    import keras_rs

    lengths = 2 + np.arange(ROWS) % 4
    films, grades = ([row[:n].tolist() for row, n in zip(each, lengths, strict=True)] for each in (LISTS, GRADES))
    rows = frame(spark, label=grades, user=USER, films=films)
    trainer = trainer_of(made(listwise), features_col={"user": "user", "films": "films"}, pad_values=pad_values)
    trained = trainer.train(rows, shuffle=False, validation=rows)
    alone = keras_rs.metrics.NDCG(k=3, shuffle_ties=False)
    for user, own, wanted in zip(USER, films, grades, strict=True):
        alone.update_state(np.array([wanted]), trained({"user": np.array([user]), "films": np.array([own])}))
    assert trainer.history.epochs["val_ndcg"].iloc[-1] == pytest.approx(float(alone.result()), abs=1e-5)
    assert way_of(trainer) in SPLIT

"""Each way comes through a lost worker and a resumed checkpoint, and runs on Spark."""

import keras
import numpy as np
import pytest
from keras import layers

from distkeras import Trainer
from distkeras.simulation.faults import Fault, FaultyCluster, Harm
from distkeras.simulation.state import Moment
from tests.proof.oracle import COLLECTIVES, WHOLE, X, Y, assert_like_fit, regression, seeded
from tests.proof.test_ways import Applying, centred, gathered, in_batch_negatives
from tests.support import assert_same_weights, distance, frame, on_tensorflow, slow_except
from tests.zoo.test_zoo import warning_only_of

pytestmark = [pytest.mark.contract, pytest.mark.beyond_core]
WARNINGS = {COLLECTIVES: None, WHOLE: "cannot split"}


def model_for(way):
    middle = [Applying(centred if way == WHOLE else gathered), layers.BatchNormalization(epsilon=0.1)]
    return regression(*middle, loss=in_batch_negatives, optimizer=keras.optimizers.SGD(0.03, 0.9))


@pytest.mark.parametrize(
    ("way", "who"), slow_except([(COLLECTIVES, 1), (WHOLE, 0), (WHOLE, 2)], (COLLECTIVES, 1), (WHOLE, 0))
)
def test_a_worker_is_lost_in_the_middle_of_a_step(way, who):
    cluster = FaultyCluster(faults=[Fault(Harm.KILL, who, Moment.EXCHANGE, 40 if way == COLLECTIVES else 3)])
    assert_like_fit(lambda: model_for(way), way, warning=WARNINGS[way], cluster=cluster)
    assert len(cluster.fired) == 1


@pytest.mark.slow
@pytest.mark.parametrize("way", WARNINGS)
def test_a_run_resumes(tmp_path, way):
    def train(epochs, **options):
        trainer = Trainer(
            seeded(lambda: model_for(way)), num_workers=3, batch_size=3, num_epoch=epochs, seed=0, **options
        )
        with warning_only_of(WARNINGS[way]):
            return trainer.simulate((X, Y))

    train(1, checkpoint_dir=tmp_path)
    assert distance(train(2, checkpoint_dir=tmp_path, resume=True), train(2)) == 0


@pytest.mark.parametrize("way", slow_except(WARNINGS, COLLECTIVES))
def test_on_spark(spark, way):
    expected, rows = seeded(lambda: model_for(way)), frame(spark, X, Y)
    wanted = expected.fit(X, Y, batch_size=8, epochs=2, shuffle=False, validation_data=(X, Y), verbose=0).history
    trainer = Trainer(seeded(lambda: model_for(way)), num_workers=3, global_batch_size=8, num_epoch=2, verbose=0)
    with warning_only_of(WARNINGS[way]):
        assert_same_weights(trainer.train(rows, shuffle=False, validation=rows), expected, 2e-5)
    assert trainer.history.settings["way"] == way
    np.testing.assert_allclose(trainer.history.epochs["val_loss"], wanted["val_loss"], rtol=2e-4)


@on_tensorflow
def test_texts_reach_the_worker_that_takes_the_whole_batch():
    words = np.array(["rot", "grün", "blau"], object)[X[:, :3].argmax(axis=1)]

    def make():
        lookup = layers.StringLookup(vocabulary=["rot", "grün", "blau"], output_mode="one_hot")
        first = [keras.Input((), dtype="string"), lookup, layers.Dense(4, "tanh")]
        return regression(Applying(centred), first=first)

    assert_like_fit(make, WHOLE, words, warning="cannot split", logs=False)

import keras
import pytest

from distkeras.simulation.faults import Fault, FaultyCluster, Harm
from distkeras.simulation.state import Moment
from distkeras.trainers import DOWNPOUR
from tests.faults import events
from tests.support import blobs, classifier


def test_a_question_that_goes_out_twice_does_not_shift_the_later_answers():
    """The driver waits for a late worker's validation, and finds the centre gone as that worker gets ready."""

    def note(epoch, logs):
        true.append(noting.model.evaluate(*blobs(9), verbose=0)[0])

    true, noting = [], keras.callbacks.LambdaCallback(on_epoch_end=note)
    trainer = DOWNPOUR(classifier("sgd"), num_workers=2, batch_size=2, num_epoch=5, seed=0, callbacks=[noting])
    cluster = FaultyCluster(faults=[Fault(Harm.WIPE_CENTRE, 1, Moment.START)], start_times=[0, 2.2])
    trainer.simulate(blobs(40), validation=blobs(9), cluster=cluster)
    assert events(trainer) == ["lost_centre", "recovery"]
    assert list(trainer.history.epochs["val_loss"]) == pytest.approx(true, rel=1e-5)
    assert len(set(true)) == 5

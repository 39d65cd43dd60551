"""Depth and half precision make much rounding. The proof does not take that for a step that cannot be split."""

import keras
import numpy as np
import pytest

from distkeras.trainers import AllReduce
from tests.real_models.comparing import SPLIT, made, way_of
from tests.support import distance
from tests.zoo.pattern import TOKENS, Y, compiled, sgd

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, params=["float32", "mixed_float16", "mixed_bfloat16"])
def policy(request):
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(request.param)
    yield
    keras.config.set_dtype_policy(before)


def way_of_training(model, x, y, batch_size):
    trainer = AllReduce(model, num_workers=2, batch_size=batch_size, verbose=0)
    assert 0 < distance(trainer.simulate((x, y)), model) < np.inf
    return way_of(trainer)


@pytest.mark.parametrize("synchronized", [False, True], ids=["plain", "synchronized"])
def test_resnet_50_stays_split(synchronized):
    model = made(lambda: keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=3))
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.synchronized = synchronized
    images = np.random.default_rng(0).normal(size=(32, 32, 32, 3)).astype("float32")
    way = way_of_training(compiled(model, optimizer=sgd(0.001)), images, np.arange(32) % 3, 16)
    assert way == ("split, with collectives" if synchronized else "split")


def test_a_small_bert_with_dropout_stays_split():
    import keras_hub

    def make():
        backbone = keras_hub.models.BertBackbone(9, 4, 4, 64, 128, dropout=0.1, max_sequence_length=8)
        return keras_hub.models.BertTextClassifier(backbone, 3, preprocessor=None)

    model = made(make)
    compiled(model, keras.losses.SparseCategoricalCrossentropy(from_logits=True), keras.optimizers.AdamW(1e-3))
    x = {"token_ids": TOKENS, "segment_ids": np.zeros_like(TOKENS), "padding_mask": np.sign(TOKENS)}
    assert way_of_training(model, x, Y, 4) in SPLIT

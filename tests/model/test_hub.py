"""keras-hub's classifiers, in tiny configurations that are saved as presets and loaded again."""

import io

import keras
import numpy as np
import pytest

from distkeras import Trainer
from distkeras.evaluators import ModelEvaluator
from distkeras.ml import KerasEstimator
from distkeras.predictors import ModelPredictor
from tests.support import assert_same_weights, distance, frame, slow_except

RANDOM = np.random.default_rng(0)
WORDS = ["good", "bad", "film", "größe", "##s"]
TEXTS = [" ".join(RANDOM.choice(["Good", "bad", "films", "größe", "?"], 1 + i % 4)) for i in range(16)]
IMAGES, LABELS = RANDOM.integers(0, 256, (16, 10, 12, 3)), np.arange(16) % 4 // 3


def bert(hub):
    tokenizer = hub.models.BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS], lowercase=True)
    backbone = hub.models.BertBackbone(10, 1, 2, 4, 4, dropout=0.0, max_sequence_length=8)
    return hub.models.BertTextClassifier(
        backbone, 2, hub.models.BertTextClassifierPreprocessor(tokenizer, 8), dropout=0.0
    )


def albert(hub):
    import sentencepiece

    written = io.BytesIO()
    special = {"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3, "bos_piece": "[CLS]", "eos_piece": "[SEP]"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=written,
        vocab_size=9,
        model_type="word",
        user_defined_symbols="[MASK]",
        minloglevel=2,
        **special,
    )
    preprocessor = hub.models.AlbertTextClassifierPreprocessor(hub.models.AlbertTokenizer(written.getvalue()), 8)
    return hub.models.AlbertTextClassifier(
        hub.models.AlbertBackbone(9, 1, 2, 4, 4, 4, max_sequence_length=8), 2, preprocessor, dropout=0.0
    )


def vit(hub):
    converter = hub.layers.ViTImageConverter(image_size=(8, 8), scale=1 / 255)
    backbone = hub.models.ViTBackbone((8, 8, 3), 4, 1, 2, 4, 4)
    return hub.models.ViTImageClassifier(backbone, 2, hub.models.ViTImageClassifierPreprocessor(converter))


def from_preset(make, tuning, folder):
    import keras_hub

    keras.utils.set_random_seed(0)
    make(keras_hub).save_to_preset(str(folder))
    kind = keras_hub.models.ImageClassifier if make is vit else keras_hub.models.TextClassifier
    model = kind.from_preset(str(folder))
    if tuning == "frozen":
        model.backbone.trainable = False
    elif tuning == "lora":
        model.backbone.enable_lora(2)
    model.compile(keras.optimizers.SGD(0.03))
    return model


CASES = [(bert, "lora"), (bert, "frozen"), (albert, "whole"), (vit, "lora"), (vit, "frozen")]


@pytest.mark.parametrize(("make", "tuning"), slow_except(CASES))
def test_it_trains_evaluates_and_scores_with_its_preprocessor(spark, tmp_path, make, tuning):
    model, x = from_preset(make, tuning, tmp_path), IMAGES if make is vit else TEXTS
    data, before = frame(spark, x, LABELS), [weight.numpy() for weight in model.trainable_weights]
    trained = Trainer(model, num_workers=2, batch_size=4, num_epoch=2).train(data, shuffle=False)
    model.fit(x, LABELS, batch_size=8, epochs=2, verbose=0)
    assert np.abs(before[-1] - model.trainable_weights[-1].numpy()).max() > 1e-3
    assert all(weight.numpy().any() for weight in trained.weights if "lora_kernel_b" in weight.path)
    assert_same_weights(trained, model)
    expected = model.predict(x, verbose=0)
    np.testing.assert_allclose(trained.predict(x, verbose=0), expected, atol=1e-4)
    np.testing.assert_allclose(
        [row.prediction for row in ModelPredictor(trained).predict(data).collect()], expected, atol=1e-4
    )
    wanted = model.evaluate(x, LABELS, return_dict=True, verbose=0)
    assert ModelEvaluator(trained).evaluate(data) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.slow
def test_a_saved_estimator_trains_as_the_one_that_was_saved(spark, tmp_path):
    trainer = Trainer(from_preset(bert, "lora", tmp_path / "preset"), num_workers=1, batch_size=4, seed=0)
    KerasEstimator(trainer).save(str(tmp_path / "stage"))
    loaded = KerasEstimator.load(str(tmp_path / "stage")).trainer
    data = np.array(TEXTS, object), LABELS
    assert distance(loaded.simulate(data), trainer.simulate(data)) < 1e-6


@pytest.mark.slow
def test_a_detector_gets_its_dict_of_boxes_and_classes_through_its_preprocessor():
    import keras_hub

    def make():
        keras.utils.set_random_seed(0)
        hub, converter = keras_hub.models, keras_hub.layers.RetinaNetImageConverter(image_size=(32, 32))
        encoder = hub.ResNetBackbone([64], [3], [64, 4, 4], [1, 1, 1], [1, 2, 2], "basic_block")
        model = hub.RetinaNetObjectDetector(
            hub.RetinaNetBackbone(encoder, 3, 4, False),
            2,
            pre_logits_num_conv_layers=0,
            preprocessor=hub.RetinaNetObjectDetectorPreprocessor(converter),
        )
        model.compile(keras.optimizers.SGD(0.01))
        return model

    # The preprocessor halves the images and their boxes, which then overlap an anchor enough to count.
    x, y = RANDOM.random((4, 64, 64, 3)), {"labels": LABELS[:4, None], "boxes": np.tile([0.0, 0, 56, 56], (4, 1, 1))}
    rows = {name: np.fromiter((row.tolist() * (1 + i % 2) for i, row in enumerate(y[name])), object) for name in y}
    options = {"label_col": {name: name for name in y}, "pad_values": dict.fromkeys(y, -1)}
    trained, expected = (
        Trainer(make(), num_workers=1, batch_size=4, **options).simulate((x, rows), shuffle=False),
        make(),
    )
    y = {
        name: keras.utils.pad_sequences(each, dtype=y[name].dtype, padding="post", value=-1)
        for name, each in rows.items()
    }
    assert expected.fit(x, y, batch_size=4, verbose=0).history["loss"][0] > 0
    assert_same_weights(trained, expected, 1e-4)

import keras
import numpy as np
import pytest

from distkeras import DistKerasError, datasets
from distkeras.spark.frames import projection


def test_fashion_mnist(fashion):
    for rows, (x, y), count in zip(fashion, datasets.fashion_mnist_arrays(), (60_000, 10_000), strict=True):
        assert rows.schema.simpleString() == "struct<features:array<float>,label:int>"
        assert dict(rows.groupBy("label").count().collect()) == dict.fromkeys(range(10), count // 10)
        assert (x.shape, x.dtype, x.min(), x.max()) == ((count, 784), np.float32, 0, 1)
        last = rows.tail(1)[0]
        assert (last.features, last.label) == (x[-1].tolist(), y[-1])


@pytest.mark.slow
def test_the_simulator_can_collect_it_through_a_default_jvm(fashion):
    features, labels = projection.collect(fashion[0].coalesce(1)).columns
    x, y = datasets.fashion_mnist_arrays()[0]
    assert np.array_equal(features.combine_chunks().flatten(), x.ravel())
    assert np.array_equal(labels, y)


def test_without_the_debian_package_keras_is_asked(monkeypatch, tmp_path):
    """The download itself cannot be had offline, so Keras's loader is replaced."""
    images = np.full((2, 28, 28), 51, np.uint8), np.array([3, 4], np.uint8)
    monkeypatch.setattr(datasets, "_DEBIAN_FOLDER", tmp_path / "absent")
    monkeypatch.setattr(keras.datasets.fashion_mnist, "load_data", lambda: (images, images))
    x, y = datasets.fashion_mnist_arrays()[1]
    assert (x.shape, x[0, 0], list(y)) == ((2, 784), pytest.approx(0.2), [3, 4])
    monkeypatch.setattr(keras.datasets.fashion_mnist, "load_data", lambda: 1 / 0)
    with pytest.raises(DistKerasError, match="apt-get install dataset-fashion-mnist"):
        datasets.fashion_mnist_arrays()

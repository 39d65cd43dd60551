"""The settings of Keras and its backend that hold for a whole process, and travel with a model."""

from __future__ import annotations

from typing import Any

import keras

from distkeras import backends
from distkeras.replication.modules import adoption


def current() -> list[Any]:
    """This process's settings, as plain data."""
    config = keras.config
    of_keras = [config.floatx(), config.epsilon(), config.image_data_format(), config.is_flash_attention_enabled()]
    return [of_keras, backends.load().settings.current()]


def adopt(settings: list[Any]) -> None:
    """Take over another process's settings. In a Spark task they hold only while that task's own code runs."""
    if task := adoption.current():
        task.add(_PROCESS, "__settings__", settings)
    else:
        _PROCESS.__settings__ = settings


class _Process:
    """Shows the settings as one attribute, which an `Adoption` can swap. It reads such a name through its property."""

    @property
    def __settings__(self) -> list[Any]:
        return current()

    @__settings__.setter
    def __settings__(self, settings: list[Any]) -> None:
        if settings == current():
            return
        (floatx, epsilon, image_format, flash_attention), of_backend = settings
        keras.config.set_floatx(floatx)
        keras.config.set_epsilon(epsilon)
        keras.config.set_image_data_format(image_format)
        if flash_attention is False:
            keras.config.disable_flash_attention()
        else:
            keras.config.enable_flash_attention()
        backends.load().settings.adopt(of_backend)


_PROCESS = _Process()

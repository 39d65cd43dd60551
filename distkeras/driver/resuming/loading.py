"""Opens a checkpoint without a run."""

from __future__ import annotations

import os
from itertools import count, takewhile
from typing import TYPE_CHECKING, Any

from distkeras import checks
from distkeras.checkpoints.folder import Folder, Location, within
from distkeras.errors import CheckpointError

if TYPE_CHECKING:
    import keras

_READS = 3  # a live run may remove a checkpoint's rows while they are read


def load_checkpoint(checkpoint_dir: Location, keras_model: keras.Model) -> Any:
    """A new model with the newest checkpoint's weights and optimizer. Needs no Spark and no rows, and writes nothing.

    Args:
        checkpoint_dir: What the trainer was given. For an ensemble, a list of its members so far is returned.
        keras_model: A model like the one that the trainer was given. It is not changed. If it is not compiled, the
            new one gets only the weights.
    """
    from distkeras.driver.resuming.rebuilding import model_of
    from distkeras.embeddings.files import TableFileError
    from distkeras.model.checks import check_model

    def loaded(location: Any) -> keras.Model | None:
        for left in reversed(range(_READS)):
            folder = Folder(location, resume=True)
            try:
                return model_of(folder, folder.found, keras_model) if folder.found else None
            except TableFileError:
                if not left:
                    raise
        return None

    checks.instance("checkpoint_dir", checkpoint_dir, str | os.PathLike, "a path or a URI")
    check_model(keras_model)
    if (model := loaded(checkpoint_dir)) is not None:
        return model
    members = (loaded(within(checkpoint_dir, f"member-{member}")) for member in count())
    if found := list(takewhile(lambda member: member is not None, members)):
        return found
    raise CheckpointError(
        f"{Folder(checkpoint_dir, resume=True).name} holds no checkpoint. Name the trainer's `checkpoint_dir` or, "
        "after `compare`, `sweep` or a `KerasEstimator`, the subfolder of one run."
    )

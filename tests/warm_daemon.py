"""Spark's Python daemon with Keras already imported, so that a new worker does not take ten seconds to start."""

import gc
import os
from contextlib import suppress

if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with suppress(ImportError):  # Spark's own jobs may run in another Python
        import keras  # noqa: F401
    from pyspark import daemon

    gc.freeze()  # Spark collects garbage after every task
    daemon.manager()

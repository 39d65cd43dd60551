"""Spark's Python daemon with Keras already imported, so that a new worker does not take ten seconds to start."""

import gc
import os
from contextlib import suppress

if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # or Keras starts CUDA, which does not survive a fork
    with suppress(ImportError):  # Spark's own jobs may run in another Python
        import keras  # noqa: F401
    from pyspark import daemon

    gc.freeze()  # Spark collects garbage after every task
    daemon.manager()

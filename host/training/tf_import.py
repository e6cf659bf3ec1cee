"""TensorFlow and Keras, imported quietly and set up to give the same result every time."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from edge.pulses.network import quiet_stderr

__all__ = ["keras", "silenced", "tf"]


@contextmanager
def silenced() -> Iterator[None]:
    """TensorFlow reports through warnings, print and descriptor 2, and no setting stops all three."""
    sys.stderr.flush()
    with (
        quiet_stderr(),
        Path(os.devnull).open("w") as sink,
        redirect_stdout(sink),
        redirect_stderr(sink),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


# The converter takes only TensorFlow graphs, whatever backend the user's keras.json names.
os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Networks this small gain nothing from a GPU or from threads, whose sums would depend on their number.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")

with silenced():
    import keras
    import tensorflow as tf

for _logger in ("tensorflow", "absl"):
    logging.getLogger(_logger).setLevel(logging.CRITICAL)

"""The processes that hold TensorFlow. Their code is in `worker/`."""

from nbconvert_kit.workers.process import Worker

_ENVIRONMENT = {"TF_CPP_MIN_LOG_LEVEL": "2", "CUDA_VISIBLE_DEVICES": "-1"}

SESSION_WORKER = Worker("TensorFlow", "formats.tensorflow.worker.sessions", _ENVIRONMENT)
"""Runs sessions. It starts several times as fast as the other wherever TensorFlow's C library is found."""
PACKAGE_WORKER = Worker("TensorFlow", "formats.tensorflow.worker.starting", _ENVIRONMENT)
"""Imports the Python package, for `tf.saved_model.load`."""

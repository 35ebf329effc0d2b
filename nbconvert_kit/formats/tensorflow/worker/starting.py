"""What the worker for TensorFlow's Python package imports first, to start sooner."""

from nbconvert_kit.workers.importing import UNUSED, hidden

with hidden(*UNUSED, "keras", "tf_keras"):
    import tensorflow  # noqa: F401

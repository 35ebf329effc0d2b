"""Lets a worker import a framework without what that would import in passing."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

UNUSED = ("huggingface_hub", "IPython", "jax", "matplotlib", "pandas", "scipy", "sklearn", "torch")
"""TensorFlow and Keras import these if they are installed, for features that no worker uses."""


@contextmanager
def hidden(*packages: str) -> Iterator[None]:
    """Meanwhile they seem not to be installed. The user's own layers can still import them later."""
    names = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(names))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]

"""What the Keras worker imports first, to start sooner and to open deep models."""

import sys

from nbconvert_kit.workers.importing import UNUSED, hidden

with hidden(*UNUSED):
    import keras  # noqa: F401

sys.setrecursionlimit(200_000)  # Keras recurses once for each layer on a path

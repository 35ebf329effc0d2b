"""Runs generated code as its users will. Imported in the Keras worker only."""

from collections.abc import Sequence
from functools import lru_cache

import keras
import numpy as np

from nbconvert_kit.codegen.running import Script
from nbconvert_kit.core import progress
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.formats.keras.aliases import KerasModel
from nbconvert_kit.formats.keras.architecture import one_or_list


@lru_cache(maxsize=2)
def _loaded(script: Script) -> KerasModel:
    keras.utils.clear_session(free_memory=False)  # so that operations are named as in a new process
    return script.load()


def run(script: Script, calls: Sequence[Feeds]) -> list[Results]:
    model = _loaded(script)
    rows = []
    for feeds in progress.each(calls):
        arrays = [feeds[name] for name in script.inputs]
        results = keras.tree.flatten(model.predict_on_batch(one_or_list(arrays)))
        rows.append(dict(zip(script.outputs, map(np.asarray, results), strict=True)))
    return rows

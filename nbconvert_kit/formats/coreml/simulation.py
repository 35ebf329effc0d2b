"""Computes what Core ML would, by reading the model into ONNX and running that in onnxruntime.

Integers are int32 and overflow as such, and each float16 result is rounded to float16.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np

from nbconvert_kit.core.model_file import cached
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.formats.coreml import state
from nbconvert_kit.formats.coreml.model import CoreMLPackage
from nbconvert_kit.formats.coreml.to_onnx.reading import read
from nbconvert_kit.formats.coreml.to_onnx.translate import to_onnx
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.runtime import OnnxRuntime


def simulate(
    file: CoreMLPackage, calls: Sequence[Feeds], tensors: Sequence[str] | None = None
) -> list[Results]:
    """The outputs, or those of `tensors` that the main graph computes. Each call has a new state."""
    file = state.from_zeros(file)
    outputs = [spec.name for spec in file.outputs]
    if file.precision == "float32" and set(tensors or ()) <= set(outputs):
        # Nothing is rounded, so the translation serves, which a conversion has made already.
        return OnnxRuntime(to_onnx(file).file).run(calls, tensors)
    simulation, onnx_names = with_inner_tensors(file)
    wanted = {name: onnx_names[name] for name in tensors or outputs if name in onnx_names}
    results = OnnxRuntime(simulation).run(calls, list(dict.fromkeys(wanted.values())))
    return [{name: result[onnx_name] for name, onnx_name in wanted.items()} for result in results]


def simulate_steps(file: CoreMLPackage, calls: Sequence[Feeds]) -> list[Results]:
    """All calls share one state."""
    exposed = state.exposed(file)
    next_names = [spec.name for spec in exposed.outputs[len(file.outputs) :]]
    values = {spec.name: np.zeros(cast(tuple[int, ...], spec.shape), spec.dtype) for spec in file.state}
    steps = []
    for feeds in calls:
        [results] = simulate(exposed, [{**feeds, **values}])
        values = {name: results.pop(next_name) for name, next_name in zip(values, next_names, strict=True)}
        steps.append(results)
    return steps


def simulated_file(file: CoreMLPackage) -> OnnxFile:
    """A model that gives the outputs as `simulate` does."""
    return to_onnx(file).file if file.precision == "float32" else with_inner_tensors(file)[0]


@cached
def with_inner_tensors(file: CoreMLPackage) -> tuple[OnnxFile, dict[str, str]]:
    """The model that simulates the program, and its name for each of the program's tensors."""
    outputs = frozenset(spec.name for spec in file.outputs)
    reading = read(file.proto, file.files, file.inputs, outputs, rounding=True)
    return reading.simulation(file.outputs)

"""Works out the sizes that a TFLite file leaves free, by the shape rules of TensorFlow's operators."""

from collections.abc import Mapping, Sequence
from typing import cast

from nbconvert_kit.core.specs import Size
from nbconvert_kit.formats.tflite.graph import FileTensor, Subgraph
from nbconvert_kit.formats.tflite.state import Variables
from nbconvert_kit.formats.tflite.to_onnx import (
    detection,  # noqa: F401  (it adds rules)
    operators,  # noqa: F401  (it adds rules)
    recurrent,  # noqa: F401  (it adds rules)
)
from nbconvert_kit.formats.tflite.to_onnx.as_tensorflow import Restatement
from nbconvert_kit.hub.tensorflow.analysis.facts import Fact, sizes_of
from nbconvert_kit.hub.tensorflow.analysis.infer import infer

Shape = tuple[int | None, ...]

_TRIAL_SIZES = (256, 384)
"""A channel count that is the same with every free size of the inputs at each of these is taken as fixed."""


def restate(subgraphs: Sequence[Subgraph], variables: Variables) -> Restatement:
    """The file as a TensorFlow graph, with the channel count of each convolution that has a fixed one."""
    restated = Restatement(subgraphs, variables, {})
    if not restated.with_free_channels:
        return restated
    first, second = (_infer(restated, _inputs_at(subgraphs[variables.main], size)) for size in _TRIAL_SIZES)
    channels = {}
    for tensor in restated.with_free_channels:
        count, other_count = (shapes.get(tensor, (None,))[-1] for shapes in (first, second))
        if count is not None and count == other_count:
            channels[tensor] = count
    return Restatement(subgraphs, variables, channels) if channels else restated


def inferred_shapes(
    subgraphs: Sequence[Subgraph], variables: Variables, inputs: Mapping[FileTensor, Sequence[Size]]
) -> dict[FileTensor, Shape]:
    """Those of the main graph's computed tensors, when these inputs have these shapes."""
    return _infer(Restatement(subgraphs, variables, {}), inputs)


def _inputs_at(graph: Subgraph, size: int) -> dict[FileTensor, list[Size]]:
    return {tensor: [known or size for known in tensor.spec.shape or ()] for tensor in graph.inputs}


def _infer(restated: Restatement, inputs: Mapping[FileTensor, Sequence[Size]]) -> dict[FileTensor, Shape]:
    given = {
        tensor.name: Fact(tensor.spec.dtype, sizes_of(cast(Shape, shape))) for tensor, shape in inputs.items()
    }
    facts = infer(restated.graph, given)
    shapes = {}
    for tensor in restated.subgraphs[restated.main].tensors:
        shape = facts[tensor.name].spec(tensor.name).shape if tensor.name in facts else None
        if shape:
            shapes[tensor] = cast(Shape, shape)
    return shapes

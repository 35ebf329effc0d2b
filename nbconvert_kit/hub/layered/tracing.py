"""Applies a format's rules to its layers. One pass gives the ONNX graph, every shape and every refusal."""

import inspect
from collections.abc import Mapping, Sequence

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.refusals import Refusal, Refusals, UnsupportedError
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.text import counted, printable
from nbconvert_kit.hub.builder import Builder
from nbconvert_kit.hub.layered.layer import FLOAT32, Layer, Shape
from nbconvert_kit.hub.layered.refusals import InvalidLayerError, WeightsError, unknown_shape
from nbconvert_kit.hub.layered.step import Rule, Step, Tensor


class Trace:
    """A layer that reads the result of a refused one is skipped, and so has no entry here."""

    def __init__(
        self,
        layers: Sequence[Layer],
        input_shapes: Mapping[str, Shape | None],
        rules: Mapping[str, Rule],
        weights: Blob | None,
    ) -> None:
        """Without `weights`, only the shapes mean anything."""
        self._rules = rules
        self._content = weights.view() if weights else None
        self._defined = {*input_shapes, *(name for layer in layers for name in layer.outputs)}
        self.builder = Builder(
            reserved=self._defined,
            mapped=[(weights, self._content)] if weights and self._content else [],
            refusals=Refusals(advise=_advice, noun="layer"),
        )
        self.tensors: dict[str, Tensor] = {}
        self.steps: dict[str, Step] = {}
        for name, shape in input_shapes.items():
            if shape is None:
                self.builder.refusals.add_finding(unknown_shape(name))
            else:
                self.tensors[name] = Tensor(self.builder.input(TensorSpec(name, FLOAT32, shape)), shape)
        for layer in layers:
            with self.builder.refusals.catching(printable(layer.kind), layer.name):
                self._translate(layer)

    def _translate(self, layer: Layer) -> None:
        if layer.kind not in self._rules:
            raise UnsupportedError("is a kind of layer that can't be translated")
        if not _takes(self._rules[layer.kind], layer.inputs):
            raise UnsupportedError(f"can't be translated with {counted(len(layer.inputs), 'input')}")
        for name in layer.inputs:
            if name not in self._defined:
                raise InvalidLayerError(f"reads {name!r}, which no layer before it makes")
        if not all(name in self.tensors for name in layer.inputs):
            return
        self.builder.scope = layer.name
        first_node = self.builder.node_count
        step = Step(self.builder, layer, self._content)
        made = self._rules[layer.kind](step, *(self.tensors[name] for name in layer.inputs))
        step.check_all_was_read()
        results = made if isinstance(made, list) else [made]
        if len(results) != len(layer.outputs):
            raise InvalidLayerError(f"names {len(layer.outputs)} outputs, but makes {len(results)}")
        for name, result in zip(layer.outputs, results, strict=True):
            renamed = self.builder.rename(result.name, name, since=first_node, node_name=layer.name)
            if renamed == result.name:  # the layer passes a tensor on as it is
                renamed = self.builder.add("Identity", result.name, output=name)
            self.tensors[name] = Tensor(renamed, result.shape)
        self.steps[layer.name] = step


def _takes(rule: Rule, inputs: Sequence[str]) -> bool:
    try:
        inspect.signature(rule).bind("step", *inputs)
    except TypeError:
        return False
    return True


def _advice(refusal: Refusal) -> str:
    if refusal.code == WeightsError.code:
        return "Use the description and the input size that these weights were trained with."
    if refusal.code == InvalidLayerError.code:
        return "Check the input's size, and the layer's entry in the description."
    return "To leave it out, end the model before it with nk.load(..., outputs=[...])."

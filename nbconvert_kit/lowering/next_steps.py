"""The next step for each of lowering's refusals. One is offered only where it gets past the refusal."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from nbconvert_kit.core.refusals import Refusal, Refusals
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.proto import NodeProto
from nbconvert_kit.hub.topology import needed, reads
from nbconvert_kit.lowering.from_onnx.trace import is_plain_type, layer_of, nested_nodes
from nbconvert_kit.lowering.graph import FreeSizeError, ShapeError, UnsupportedError
from nbconvert_kit.lowering.target import Target

_TRIAL_SIZES = (32, 256, 1)
"""For free sizes other than a batch. The first that the model's shapes allow is shown."""
_CANT_BE_REDEFINED = ("If", "Loop", "Scan", "Input", "Output", "Weight")
_NO_CUT = 'No cut leaves it out. A plain model.convert("onnx") keeps it as it is.'

Retry = Callable[[Sequence[TensorSpec]], Refusals]
"""Lowers the model again with these inputs."""


class NextSteps:
    def __init__(self, source: OnnxFile, target: Target, refusals: Refusals, retry: Retry) -> None:
        self._source, self._target, self._retry = source, target, retry
        self._refusals = list(refusals)

    def advise(self, refusal: Refusal) -> str:
        if refusal.code == ShapeError.code:
            return "Check the input sizes: the source can't run at these either."
        if self._is_mended_by_pinning(refusal):
            free = listed(spec for spec in self._source.inputs if not spec.is_static)
            shapes = {spec.name: spec.shape for spec in self._pinned[0]}
            return f"Pin the free sizes of {free}, with your own numbers: inputs={shapes!r}."
        steps = []
        if refusal.code == UnsupportedError.code and refusal.op not in _CANT_BE_REDEFINED:
            steps.append("Define it with nk.rewrite.")
        if self._cut is not None:
            is_first = refusal == self._left_to_cut[0]
            steps.append(self._cut if is_first else "The cut above leaves this out too.")
        return " ".join(steps) or _NO_CUT

    def _is_mended_by_pinning(self, refusal: Refusal) -> bool:
        """Not if the size comes from the data, or the cause is another."""
        if refusal.code != FreeSizeError.code or all(spec.is_static for spec in self._source.inputs):
            return False
        still_refused = self._pinned[1]
        return still_refused.isdisjoint(refusal.layers)

    @cached_property
    def _pinned(self) -> tuple[list[TensorSpec], set[str]]:
        """The inputs with trial sizes, and the layers that are refused even so."""
        trials = []
        for size in _TRIAL_SIZES:
            inputs = [_with_fixed_sizes(spec, size) for spec in self._source.inputs]
            refusals = list(self._retry(inputs))
            misfits = [refusal for refusal in refusals if refusal.code == ShapeError.code]
            trials.append((inputs, _layers([refusal for refusal in refusals if refusal not in misfits])))
            if not misfits:
                return trials[-1]
        return trials[0]

    @cached_property
    def _left_to_cut(self) -> list[Refusal]:
        return [
            refusal
            for refusal in self._refusals
            if refusal.code != ShapeError.code and not self._is_mended_by_pinning(refusal)
        ]

    @cached_property
    def _cut(self) -> str | None:
        return cut_leaving_out(self._source, self._target, _layers(self._left_to_cut))


def cut_leaving_out(source: OnnxFile, target: Target, layers: set[str]) -> str | None:
    """Through ONNX, since these are the names in the model's ONNX form, whatever its source."""
    cut = _Cut(source, target, layers)
    outputs, inputs = cut.outputs_before(), cut.inputs_after()
    if outputs:
        return f'To convert the part before it: nk.load(model.convert("onnx"), outputs={outputs!r}).'
    if inputs:
        return f'To convert the part after it: nk.load(model.convert("onnx"), inputs={inputs!r}).'
    return None


def _layers(refusals: Sequence[Refusal]) -> set[str]:
    return set().union(*(refusal.layers for refusal in refusals))


def _with_fixed_sizes(spec: TensorSpec, size: int) -> TensorSpec:
    if spec.shape is None:
        return spec
    shape = [stated if isinstance(stated, int) else size for stated in spec.shape]
    if len(shape) > 1 and not isinstance(spec.shape[0], int):
        shape[0] = 1
    return replace(spec, shape=tuple(shape))


class _Cut:
    """Finds tensors that part a model from its refused layers, and that the target takes at its ends."""

    def __init__(self, source: OnnxFile, target: Target, refused: set[str]) -> None:
        self._target, self._refused = target, refused
        self._specs = source.detailed_outline.tensors
        self._inputs = [spec.name for spec in source.inputs]
        self._outputs = [spec.name for spec in source.outputs]
        self._nodes, _ = needed(source.proto.graph)
        self._computed = self._downstream(set(self._inputs)) - set(self._inputs)
        """What depends on an input, and so is no constant."""

    def outputs_before(self) -> list[str]:
        """The last tensors that depend on nothing refused."""
        blocked = self._downstream({*self._refused.intersection(self._inputs), *self._refused_results()})
        wanted = dict.fromkeys(self._outputs)
        for node in reversed(self._nodes):
            if any(name in wanted and (name in blocked or not self._fits(name)) for name in node.output):
                wanted.update(dict.fromkeys(reads(node)))
        return [
            name for name in wanted if name in self._computed and name not in blocked and self._fits(name)
        ]

    def inputs_after(self) -> list[str]:
        """The first tensors after the refused layers. There are none if those make an output."""
        left_out = {*self._refused.intersection(self._inputs), *self._refused_results()}
        read = []
        for node in self._nodes:
            if any(name in left_out and not self._fits(name) for name in reads(node)):
                left_out.update(node.output)
            elif left_out.isdisjoint(node.output):
                read += [name for name in reads(node) if name in left_out]
        return list(dict.fromkeys(read)) if left_out.isdisjoint(self._outputs) else []

    def _refused_results(self) -> Iterator[str]:
        for node in self._nodes:
            layers = map(layer_of, nested_nodes([node]))
            is_refused = not self._refused.isdisjoint(layers)
            reads_refused_weight = any(name in self._refused for name in self._constants_read_by(node))
            if is_refused or reads_refused_weight:
                yield from node.output

    def _constants_read_by(self, node: NodeProto) -> list[str]:
        return [name for name in reads(node) if name not in self._computed]

    def _downstream(self, tensors: set[str]) -> set[str]:
        found = set(tensors)
        for node in self._nodes:
            if not found.isdisjoint(reads(node)):
                found.update(node.output)
        return found

    def _fits(self, tensor: str) -> bool:
        """Nothing is known after a custom operator. A cut there takes it for float32."""
        spec = self._specs.get(tensor)
        if spec is None:
            return True
        is_sequence = spec.dtype is None and tensor in (*self._inputs, *self._outputs)
        has_plain_type = spec.dtype is None or is_plain_type(spec.dtype)
        return has_plain_type and not is_sequence and len(spec.shape or ()) <= self._target.max_rank

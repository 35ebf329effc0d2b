"""Lower precisions for Core ML, whose writer makes them itself."""

from collections.abc import Mapping, Sequence
from functools import partial

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.translation import Request, Translation
from nbconvert_kit.formats.coreml.from_graph.precision import Kept, nodes_of
from nbconvert_kit.formats.coreml.from_graph.quantized import name_of
from nbconvert_kit.formats.coreml.model import CoreMLPackage
from nbconvert_kit.formats.coreml.network import network_of
from nbconvert_kit.formats.coreml.simulation import with_inner_tensors
from nbconvert_kit.formats.coreml.write import Writer
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.quantize.calibration import Calibration
from nbconvert_kit.quantize.choices import Choices
from nbconvert_kit.quantize.onnx.facts import Facts
from nbconvert_kit.quantize.onnx.gathering import gather
from nbconvert_kit.quantize.plans import Layer, Level, Plan, Shrinker, as_input
from nbconvert_kit.quantize.statistics import Statistics


class CoreMLShrinker(Shrinker):
    """Under "int8", arithmetic is in float16 at every level but the highest."""

    def __init__(self, source: OnnxFile, request: Request, options: Mapping[str, object]) -> None:
        self._writer = Writer(source, request, options)
        self._facts = Facts(source, request.calibration)
        self._precision = request.precision
        self._earlier = request.in_float32
        self._samples = request.calibration
        self._calibration = Calibration(request, partial(network_of, self._writer.graph), self._gather)
        self.ladders = {
            "int8": (Level.INT8, Level.STORED_INT8, Level.FLOAT16, Level.FLOAT32),
            "int8-weights": (Level.STORED_INT8, Level.FLOAT32),
            "int8-weights-only": (Level.STORED_INT8, Level.FLOAT32),
            "int4-weights": (Level.STORED_INT4, Level.STORED_INT8, Level.FLOAT32),
            "float16": (Level.FLOAT16, Level.FLOAT32),
        }

    @property
    def layers(self) -> Sequence[Layer]:
        return self._facts.layers

    def overflowing(self) -> set[str]:
        return self._facts.overflowing()

    def in_float32(self) -> Translation[ModelFile]:
        return self._earlier or self._writer.write("float32")

    def _gather(self, statistics: Statistics) -> Statistics:
        """From the simulation of a float32 program, since Core ML shows no inner tensors."""
        package, written_names = self._writer.plain_program()
        simulation, onnx_names = with_inner_tensors(package)
        names = {
            name_of(value): onnx_names[name] for value, name in written_names.items() if name in onnx_names
        }
        inputs = list(zip(self._facts.file.inputs, simulation.inputs, strict=True))
        samples = [
            {own.name: as_input(sample[original.name], own) for original, own in inputs}
            for sample in self._samples
        ]
        return gather(simulation, samples, statistics, names)

    def _choices(self, plan: Plan) -> Choices:
        """Calibration knows the lowered nodes, of which one layer of the plan may have several."""
        graph, ladder = self._writer.graph, self.ladders[self._precision]
        levels = dict.fromkeys(graph.nodes, ladder[0])
        for level in ladder[1:]:
            levels |= dict.fromkeys(nodes_of(graph, self._names_at(plan, level)), level)
        return self._calibration.choices({name_of(node.output): level for node, level in levels.items()})

    def write(self, plan: Plan) -> Translation[CoreMLPackage]:
        if all(level is Level.FLOAT32 for level in plan.values()):
            return self._writer.write("float32")
        kept = Kept(
            arithmetic=self._names_at(plan, Level.FLOAT32),
            weights=self._names_at(plan, Level.FLOAT32, Level.FLOAT16),
            activations=self._names_at(plan, Level.FLOAT32, Level.FLOAT16, Level.STORED_INT8),
            eight_bits=self._names_at(plan, Level.STORED_INT8),
        )
        return self._writer.write(self._precision, kept, self._choices(plan))

    def _names_at(self, plan: Plan, *levels: Level) -> frozenset[str]:
        """The ONNX nodes and tensors of the layers that the plan puts at these levels."""
        names: set[str] = set()
        for layer in self.layers:
            if plan[layer.name] in levels:
                names.update(filter(None, layer.sources))
        return frozenset(names)


def shrinker_for(source: OnnxFile, request: Request, options: Mapping[str, object]) -> CoreMLShrinker:
    if request.io:
        raise ModelError(
            "Core ML takes and gives no quantized tensors. Leave `io` out; for pixels, pass `images=`."
        )
    return CoreMLShrinker(source, request, options)

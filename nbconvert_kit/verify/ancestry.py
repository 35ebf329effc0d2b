"""What each tensor is computed from. An output's tolerance depends on its own ancestors alone."""

from collections.abc import Callable, Iterable
from functools import cache, cached_property
from itertools import chain

from nbconvert_kit.core import op_categories as categories
from nbconvert_kit.core.model_file import ModelFile, cached
from nbconvert_kit.core.op_categories import family, kind
from nbconvert_kit.core.outline import Node, Outline

_HALF_TYPES = frozenset({"float16", "bfloat16", "fp16", "10", "16"})  # the numbers are ONNX's
_WIDENS = frozenset(
    {"dequantize", "dequantizelinear", "cast", "gather", "embeddinglookup", "gatherblockquantized"}
)
_CONVERTS = frozenset({"quantizelinear", "dequantizelinear"})
_RANDOM = frozenset(
    {
        *("randomuniform", "randomuniformlike", "randomuniformint", "randomnormal", "randomnormallike"),
        *("randomstandardnormal", "truncatednormal", "bernoulli", "randombernoulli", "multinomial"),
    }
)
_MAYBE_RANDOM_WORDS = ("random", "dropout", "noise", *_RANDOM)


class Ancestry:
    """Each property is the set of tensors that have such an ancestor, found in one walk over the graph."""

    def __init__(self, file: ModelFile) -> None:
        # It is cached on the file. Holding the file would be a cycle, which keeps its temporary files.
        self.outline = file.outline
        self._inputs = [spec.name for spec in file.inputs]
        self._has_optional_inputs = bool(file.optional_inputs)
        self._quantized_ports = list(file.quantization)

    def precision(self, tensor: str, *, count_storage: bool) -> str:
        """The coarsest arithmetic behind a tensor and, with `count_storage`, the coarsest weights."""
        if count_storage and tensor in self._stored_in_four_bits:
            return "int4"
        if tensor in self.quantized or (count_storage and tensor in self._stored_as_integers):
            return "int8"
        if tensor in self._computed_in_halves or (count_storage and tensor in self._stored_as_halves):
            return "float16"
        return "float32"

    def rounds_in_every_layer(self, tensor: str) -> bool:
        """True behind float16 or integer kernels; False where float32 arithmetic merely simulates int8."""
        return tensor in self._computed_in_halves or tensor in self._computed_in_integers

    @cached_property
    def input_dependent(self) -> set[str]:
        """Tensors that depend on the inputs' values, and not on their sizes alone."""
        return descendants(self.outline, self._inputs, _reads_values)

    @cached_property
    def random(self) -> set[str]:
        """Behind a random operator that always runs."""
        if self._has_optional_inputs or categories.has_any(self.outline, frozenset({"switch"})):
            return set()  # a training flag may turn it off
        return self._after(lambda node: node.inside is None and kind(node) in _RANDOM)

    @cached_property
    def maybe_random(self) -> set[str]:
        """Behind a dropout or a random operator, which may be switched off."""
        return self._after(lambda node: _may_be_random(kind(node)))

    @cached_property
    def squashed(self) -> set[str]:
        return self._after(lambda node: categories.is_any(node, categories.APPROXIMATED))

    @cached_property
    def quantized(self) -> set[str]:
        return self._after(_rounds_to_integers) | self._computed_in_integers

    @cached_property
    def _computed_in_integers(self) -> set[str]:
        weights = set(self._integer_weights)

        def is_integer_kernel(node: Node) -> bool:
            return not weights.isdisjoint(node.inputs) and not _only_expands_weights(node)

        ends = [name for name in self._quantized_ports if not self._is_converted(name)]
        return self._after(is_integer_kernel) | descendants(self.outline, ends)

    def _is_converted(self, port: str) -> bool:
        """Whether an integer input or output meets no kernel but one that converts it."""
        neighbours = [*self.outline.consumers.get(port, ()), self.outline.producers.get(port)]
        return any(node and kind(node) in _CONVERTS for node in neighbours)

    @cached_property
    def _stored_in_four_bits(self) -> set[str]:
        names = {name for name, dtype in self._matrices.items() if dtype in ("int4", "uint4")}
        return self._after(lambda node: not names.isdisjoint(node.inputs) or _packs_four_bits(node))

    @cached_property
    def _stored_as_integers(self) -> set[str]:
        return self._after_reading(self._integer_weights)

    @cached_property
    def _computed_in_halves(self) -> set[str]:
        tensors, weights = self.outline.tensors, self.outline.weights
        halves = {name for name, spec in tensors.items() if str(spec.dtype) in _HALF_TYPES} - weights
        return self._after(lambda node: _casts_to_half(node) or not halves.isdisjoint(node.outputs))

    @cached_property
    def _stored_as_halves(self) -> set[str]:
        return self._after_reading(name for name, dtype in self._matrices.items() if dtype in _HALF_TYPES)

    @cached_property
    def _matrices(self) -> dict[str, str]:
        """The type of each weight that has several axes."""
        specs = self.outline.specs(self.outline.weights)
        return {spec.name: str(spec.dtype) for spec in specs if len(spec.shape or ()) > 1}

    @cached_property
    def _integer_weights(self) -> list[str]:
        def stands_for_reals(name: str) -> bool:
            readers = self.outline.consumers.get(name, ())
            return any(map(self._takes_quantized, readers))

        return [
            name
            for name, dtype in self._matrices.items()
            if dtype in ("int8", "int4", "uint4") or (dtype == "uint8" and stands_for_reals(name))
        ]

    def _takes_quantized(self, node: Node) -> bool:
        if kind(node) == "cast":  # followed by the subtraction of a zero point
            return any(kind(after) == "sub" for after in self.outline.consumers.get(node.outputs[0], ()))
        return "quant" in kind(node) or family(node) in ("window", "product")

    def _after_reading(self, weights: Iterable[str]) -> set[str]:
        names = set(weights)
        return self._after(lambda node: not names.isdisjoint(node.inputs)) if names else set()

    def _after(self, is_source: Callable[[Node], bool]) -> set[str]:
        sources = [node for node in self.outline.nodes if is_source(node)]
        if any(node.inside is not None for node in sources):
            sources += self._callers  # the outline doesn't link a body's results to its caller's
        return descendants(self.outline, results_of(sources))

    @cached_property
    def _callers(self) -> list[Node]:
        bodies = {node.inside for node in self.outline.nodes}
        return [
            node
            for node in self.outline.nodes
            if kind(node) in categories.CALLS_BODY or f"function {node.op}" in bodies
        ]


@cached
def ancestry_of(file: ModelFile) -> Ancestry:
    return Ancestry(file)


def results_of(nodes: Iterable[Node]) -> list[str]:
    return list(chain.from_iterable(node.outputs for node in nodes))


def descendants(
    outline: Outline, tensors: Iterable[str], through: Callable[[Node], bool] = lambda node: True
) -> set[str]:
    """These tensors, and all that is computed from them by nodes that pass `through`."""
    sources = list(filter(None, tensors))
    reached = (node for node, _ in categories.readers(outline, sources, through) if through(node))
    return {*sources, *results_of(reached)} - {""}


def _reads_values(node: Node) -> bool:
    return kind(node) not in categories.READS_SIZES_ONLY


@cache
def _may_be_random(kind: str) -> bool:
    return any(word in kind for word in _MAYBE_RANDOM_WORDS)


def _rounds_to_integers(node: Node) -> bool:
    name = kind(node)
    return ("quant" in name and "dequant" not in name and name not in _WIDENS) or "qlinear" in name


def _only_expands_weights(node: Node) -> bool:
    if kind(node) == "matmulnbits":
        return node.attributes.get("accuracy_level") != 4  # at which it quantizes its input
    return kind(node) in _WIDENS or kind(node).startswith("constexpr")


def _packs_four_bits(node: Node) -> bool:
    return kind(node) in ("matmulnbits", "gatherblockquantized") and node.attributes.get("bits", 4) != 8


def _casts_to_half(node: Node) -> bool:
    targets = (node.attributes.get(key) for key in ("to", "dtype", "DstT"))
    return kind(node) == "cast" and any(str(target) in _HALF_TYPES for target in targets)

"""Translates a whole graph, and lists at once all that can't be translated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nbconvert_kit.core.blobs import release
from nbconvert_kit.core.findings import BlockedError, Finding
from nbconvert_kit.core.refusals import Refusal, Refusals, advise_cutting
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.core.translation import Translation
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.quantized.storing import as_read
from nbconvert_kit.hub.quantized.weights import WeightFinder
from nbconvert_kit.hub.tensorflow import bfloat16, folding
from nbconvert_kit.hub.tensorflow.analysis.facts import Fact, Free, sizes_of
from nbconvert_kit.hub.tensorflow.analysis.infer import infer, with_symbols
from nbconvert_kit.hub.tensorflow.dtypes import BFLOAT16
from nbconvert_kit.hub.tensorflow.flow import structured
from nbconvert_kit.hub.tensorflow.graph import Graph
from nbconvert_kit.hub.tensorflow.op_signatures import dtype_of

# Importing these enters their kernels in the table.
from nbconvert_kit.hub.tensorflow.to_onnx import (
    arrays,  # noqa: F401
    audio,  # noqa: F401
    control,  # noqa: F401
    cut_advice,
    detection,  # noqa: F401
    fourier,  # noqa: F401
    fusing,
    images,  # noqa: F401
    indexing,  # noqa: F401
    layers,  # noqa: F401
    quantized,  # noqa: F401
    recurrent,  # noqa: F401
    reductions,  # noqa: F401
    resampling,  # noqa: F401
)
from nbconvert_kit.hub.tensorflow.to_onnx.emitter import Emitter
from nbconvert_kit.hub.tensorflow.to_onnx.scope import Record, Scope, computing_part
from nbconvert_kit.hub.tensorflow.to_onnx.table import UNKNOWN_RANK, Tensor

_WIDENED_NOTE = "What the source computes in bfloat16 is computed in float32, without its rounding."
_GIVE_SHAPES = "Give the inputs their shapes with nk.load(..., inputs={name: shape})."


def translate(
    graph: Graph, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], *, fold_batch_norm: bool = True
) -> Translation[OnnxFile]:
    """Tensors keep their names. `inputs` must be placeholders. Raises BlockedError."""
    names = [spec.name for spec in outputs]
    is_widened = bfloat16.uses_bfloat16(graph)
    fused, folded_count = _fused(bfloat16.in_float32(graph) if is_widened else graph, names, fold_batch_norm)
    attempt = _attempt(fused, inputs, names)
    findings = _bfloat16_ends(graph, inputs, names) or _findings(attempt, graph)
    if findings:
        raise BlockedError(findings)

    builder = attempt.builder
    for spec in outputs:
        result = attempt.results[spec.name]
        known_spec = result.fact.spec(spec.name) if spec.shape is None else spec
        builder.output(builder.named(result, spec.name), known_spec)
    file = builder.finish()
    for value in builder.constants.values():
        release(value)
    notes = _notes(folded_count, attempt.record.ungrouped)
    translation = Translation(file, attempt.record.origins, (*notes, _WIDENED_NOTE) if is_widened else notes)
    return as_read(translation, WeightFinder(attempt.record.quantized))


def untranslatable(graph: Graph, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> list[Finding]:
    """From a trial that writes no weights."""
    widened = bfloat16.in_float32(graph) if bfloat16.uses_bfloat16(graph) else graph
    try:
        attempt = _attempt(structured(widened, outputs), inputs, outputs)
        return _bfloat16_ends(graph, inputs, outputs) or _findings(attempt, graph)
    except BlockedError as error:
        return list(error.findings)


def _fused(graph: Graph, outputs: Sequence[str], fold_batch_norm: bool) -> tuple[Graph, int]:
    """The graph with whole branches, loops and layers, and how many scales were folded into weights."""
    graph = computing_part(structured(graph, outputs), outputs)
    graph.verify_weights()
    facts = infer(graph)
    if graph.of_kind({"BatchToSpaceND"}):
        graph = fusing.with_dilations(graph, facts, outputs).pruned(outputs)
        facts = infer(graph)
    chains = folding.chains(graph, facts, outputs)
    if not fold_batch_norm:
        chains = [chain for chain in chains if not folding.is_scaled(chain)]
    return folding.folded(graph, facts, chains), sum(map(folding.is_scaled, chains))


@dataclass(frozen=True)
class _Attempt:
    """A graph in ONNX as far as it could be translated. The builder's `refusals` has what couldn't."""

    builder: Emitter
    results: Mapping[str, Tensor]
    record: Record


def _attempt(graph: Graph, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> _Attempt:
    builder = Emitter([*(spec.name for spec in inputs), *outputs], Refusals(advise=_advice))
    scope = Scope(graph, outputs, Record(frozenset(outputs)))
    named_sizes: dict[str, Free] = {}
    given = {}
    for spec in inputs:
        if spec.dtype is None:
            builder.refusals.add("Placeholder", spec.name, "has a type that other formats lack")
            scope.untranslated.add(spec.name)
        elif spec.shape is None:
            builder.refusals.add("Placeholder", spec.name, UNKNOWN_RANK)
            scope.untranslated.add(spec.name)
        given[spec.name] = Tensor(_input_fact(spec, named_sizes), builder.input(spec))
    results = scope.run(builder, given)
    return _Attempt(builder, dict(zip(outputs, results, strict=True)), scope.record)


def _input_fact(spec: TensorSpec, named_sizes: dict[str, Free]) -> Fact:
    """Sizes of the same name are the same Free."""
    if spec.shape is None:
        return Fact(spec.dtype)
    sizes = [named_sizes.setdefault(size, Free()) if isinstance(size, str) else size for size in spec.shape]
    return with_symbols(Fact(spec.dtype, sizes_of(sizes)))


def _advice(refusal: Refusal) -> str:
    return _GIVE_SHAPES if refusal.reason == UNKNOWN_RANK else advise_cutting(refusal)


def _findings(attempt: _Attempt, source: Graph) -> list[Finding]:
    """`source` is the graph before any fusing, whose names the user knows."""
    refusals = list(attempt.builder.refusals)
    if not refusals:
        return _unsupported_outputs(attempt.results)
    findings = attempt.builder.refusals.findings()
    if any(refusal.reason == UNKNOWN_RANK for refusal in refusals):
        return findings
    # One cut must leave out all that was refused, so only the last finding gives it.
    refused = {name for refusal in refusals for name in refusal.layers}
    outputs = list(attempt.results)
    source = source.pruned(outputs)
    cut = cut_advice.advice(source, infer(source), outputs, refused)
    if cut:
        last = findings[-1].message.removesuffix(advise_cutting(refusals[-1]))
        findings[-1] = replace(findings[-1], message=last + cut)
    return findings


def _bfloat16_ends(graph: Graph, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> list[Finding]:
    ends = [*(spec.name for spec in inputs), *outputs]
    names = [name for name in ends if dtype_of(graph, name) == BFLOAT16]
    if not names:
        return []
    fixes = ", ".join(f"nk.fixes.set_dtype({name!r}, 'float32')" for name in names)
    message = f"{listed(names)} is bfloat16, which NumPy lacks. Make it float32 first: model.patch({fixes})."
    return [Finding("unsupported-type", "error", message, tuple(names))]


def _unsupported_outputs(results: Mapping[str, Tensor]) -> list[Finding]:
    names = tuple(name for name, result in results.items() if not _is_array(result.fact))
    if not names:
        return []
    message = (
        f"The output {listed(names)} is a list, is complex, or has no known rank. "
        "Pin the sizes with inputs={name: shape}, or choose another output with outputs=[...]."
    )
    return [Finding("unsupported-output", "error", message, names)]


def _is_array(fact: Fact) -> bool:
    is_plain_type = fact.dtype is not None and fact.dtype.kind not in "cV"
    return is_plain_type and not fact.items and fact.shape is not None


def _notes(folded_count: int, ungrouped: Sequence[str]) -> tuple[str, ...]:
    notes = []
    if folded_count:
        folded = counted(folded_count, "batch norm or scale", "batch norms and scales")
        notes.append(f"Folded {folded} into weights.")
    if ungrouped:
        notes.append(
            "Took one group for each convolution whose input has a free channel count: "
            f"{listed(ungrouped, 3)}. "
            "For more channels than its filters have, pin them with inputs={name: shape}."
        )
    return tuple(notes)

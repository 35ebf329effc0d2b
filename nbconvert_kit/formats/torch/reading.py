"""From a module to its export: how it is called, what it keeps, and its graph for all free sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from nbconvert_kit.core import heap, progress
from nbconvert_kit.core.errors import ModelError, attempt
from nbconvert_kit.core.lazy import lazy_modules
from nbconvert_kit.core.selection import names_of
from nbconvert_kit.core.specs import Feeds, TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.torch import calling, direct
from nbconvert_kit.formats.torch.arguments import are_shapes, calls_for, typed_like
from nbconvert_kit.formats.torch.call import Call, Free
from nbconvert_kit.formats.torch.isolation import has_half_weights
from nbconvert_kit.formats.torch.model import Export, TorchModule
from nbconvert_kit.formats.torch.nesting import Nested
from nbconvert_kit.formats.torch.source import Example, Source
from nbconvert_kit.formats.torch.trial_run import first_that_runs
from nbconvert_kit.hub import runtime as onnx_runtime
from nbconvert_kit.hub import topology
from nbconvert_kit.hub.model import OnnxFile

if TYPE_CHECKING:
    from nbconvert_kit.formats.torch import cases, joining
    from nbconvert_kit.formats.torch import export as exporters
else:  # PyTorch's exporters take seconds to import
    cases, exporters, joining = lazy_modules(__package__, "cases", "export", "joining")

MAX_GUESSED_CASES = 2
"""Sizes that nobody asked to be free are not worth a graph many times over."""


def exported(source: Source, inputs: Nested, outputs: object, free: Free | None) -> TorchModule:
    onnx_runtime.WORKER.start()
    module = source.module
    example = _example(source, inputs)
    if free is not None:
        example = Example(example.inputs, free)
    progress.stage("running the module", 0.05)
    calls = calls_for(module, example.inputs, example.free)
    call = first_that_runs(module, calls, names_of(outputs, "outputs"))
    progress.stage("exporting", 0.2)
    if isinstance(module, torch.jit.ScriptModule):
        export = Export(exporters.export_script(module, call), (), ())
    elif file := direct.export(module, call):
        export = Export(file, (), (), is_direct=True)
    elif example.is_guessed:
        call, export = _with_sizes_that_can_be_free(module, call)
    else:
        call, export = _export(module, call, cases.MAX_CASES)
    call, export = _without_idle_state(call, export)
    refuse_missing_weights(source, export.file)
    export = replace(
        export,
        samples=(call.example, *export.samples) if call.is_example_real or call.state else export.samples,
        notes=(*notes_on(module), *_notes_on_call(call), *export.notes),
        labels=source.labels,
        preprocessor=source.preprocessor_for(call.inputs),
    )
    heap.trim()
    loaded = TorchModule(module, call, export.file.outputs, export)
    # A direct export has shown that no value steers the code, so every call does what the first one did.
    loaded.copies_weights = call.changes_weights or not export.is_direct
    return loaded


def _example(source: Source, inputs: Nested) -> Example:
    if source.example and inputs is None:
        return source.example()
    if source.example and are_shapes(inputs):
        with attempt():  # a model that has no example of its own takes float32
            inputs = typed_like(inputs, source.example().inputs)
    return Example(inputs, {})


def as_run(module: torch.nn.Module, inputs: Sequence[TensorSpec]) -> TorchModule:
    """A module to compare with, called on these inputs, and not exported."""
    call = first_that_runs(module, calls_for(module, list(inputs), None), ())
    results = calling.run(module, call, call.example)
    is_fixed = not call.sizes
    outputs = tuple(
        TensorSpec(name, array.dtype, array.shape if is_fixed else (None,) * array.ndim)
        for name, array in results.items()
    )
    return TorchModule(module, call, outputs, None)


def by_torch_export(module: torch.nn.Module, call: Call) -> OnnxFile:
    """For a call with no free size."""
    _, export = _export(module, call, max_cases=1)
    return export.file


def _export(module: torch.nn.Module, call: Call, max_cases: int) -> tuple[Call, Export]:
    found = cases.explore(module, call, max_cases)
    notes = []
    if len(found.cases) > 1:
        conditions = dict.fromkeys(str(test) for case in found.cases for test in case.conditions)
        notes.append(
            f"The module's code branches on free sizes ({listed(conditions, 3)}), so the model holds "
            f"{len(found.cases)} graphs and chooses one as it runs. With fixed sizes it needs only one."
        )
    return found.call, Export(joining.joined(found.cases, found.call), tuple(found.samples), tuple(notes))


def _with_sizes_that_can_be_free(module: torch.nn.Module, call: Call) -> tuple[Call, Export]:
    """Fixes whichever axes stand in the way, and the batch last."""
    notes = []
    while True:
        try:
            call, export = _export(module, call, MAX_GUESSED_CASES)
        except cases.FreeSizeError as error:
            axes = _axes_to_fix(call, error.axes)
            sizes = listed(f"{axis} = {call.sizes[axis]}" for axis in sorted(axes))
            notes.append(f"Fixed {sizes}, which the code depends on. For other sizes, pass `inputs=`.")
            call = call.with_fixed(axes)
        else:
            return call, replace(export, notes=(*notes, *export.notes))


def _axes_to_fix(call: Call, blocking: set[str]) -> set[str]:
    """An image's height and width go together, which also spares an export."""
    inner = [(name, axis) for name, position, axis in call.free_axes() if position > 0]
    inputs = {name for name, axis in inner if axis in blocking}
    return {axis for name, axis in inner if name in inputs} or blocking


def _without_idle_state(call: Call, export: Export) -> tuple[Call, Export]:
    """A count of calls or a record of the last result is no state if no output depends on it."""
    if not call.state:
        return call, export
    model = export.file.draft()
    del model.graph.output[len(call.outputs) :]
    if topology.prune(model.graph) & set(call.state):
        return call, export
    inputs = call.inputs[: -len(call.state)]
    del model.graph.input[len(inputs) :]

    def without_state(feeds: Feeds) -> Feeds:
        return {spec.name: feeds[spec.name] for spec in inputs}

    samples = tuple(map(without_state, export.samples))
    export = replace(export, file=OnnxFile(model, export.file.blobs), samples=samples)
    return replace(call, inputs=inputs, example=without_state(call.example), state=()), export


def refuse_missing_weights(source: Source, file: OnnxFile) -> None:
    if used := sorted(source.missing_weights & file.outline.weights):
        raise ModelError(
            f"The saved model lacks weights that {type(source.module).__name__} uses: {listed(used)}. "
            "They would be random. Load it with the class that it was trained as, and pass nk.load that."
        )


def notes_on(module: torch.nn.Module) -> Iterator[str]:
    yield "Exported from PyTorch in eval mode."
    if has_half_weights(module):
        yield "Its 16-bit weights were exported and checked as float32. `precision=` makes them small again."


def _notes_on_call(call: Call) -> Iterator[str]:
    for axis, sizes in call.limits.items():
        yield f"It holds only where {axis} is in {sizes}."
    if call.state:
        are_zeros = not any(call.example[name].any() for name in call.state)
        first = "zeros" if are_zeros else "`model.initial_state`"
        pairs = listed(f"{calling.state_output(name)} as {name}" for name in call.state)
        yield f"The module's state became inputs and outputs. Start with {first}, then feed back {pairs}."

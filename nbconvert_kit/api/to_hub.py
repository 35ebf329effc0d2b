"""A repaired model as the ONNX graph that every writer starts from."""

from dataclasses import replace
from typing import TypeVar, cast

from nbconvert_kit.api.convert_options import Options
from nbconvert_kit.api.lineage import followed
from nbconvert_kit.core.errors import attempt, reading
from nbconvert_kit.core.model_file import ModelFile, cached
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.translation import Translation
from nbconvert_kit.formats import registry
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.operators import REWRITES

File = TypeVar("File", bound=ModelFile)


def chained(first: Translation[OnnxFile], second: Translation[File]) -> Translation[File]:
    """Two translations as one, where `second` was made from the file of `first`."""
    return Translation(second.file, followed(second.origins, first.origins), first.notes + second.notes)


def as_onnx(file: ModelFile, *, trainable: bool = False) -> Translation[OnnxFile]:
    """With the operators that `nk.rewrite` defines written out."""
    with reading("this model"):  # a translator is the first to read every attribute and weight
        hub = registry.to_onnx(file, trainable=trainable)
    for _ in REWRITES:  # one definition may use another
        found = next((f for f in registry.findings(hub.file) if f.code == "rewritten-operator"), None)
        if found is None:
            break
        rewritten = cast(OnnxFile, registry.apply(found.fixes[0], hub.file))
        hub = Translation(rewritten, hub.origins, (*hub.notes, found.message))
    return hub


def hub_for(source: ModelFile, options: Options) -> Translation[OnnxFile]:
    """With the sizes and the layout that were asked for."""
    hub = _with_sizes(source, options.pinned(source.inputs), options.format.is_trainable)
    if options.layout is None:
        return hub
    layout = options.layout if isinstance(options.layout, str) else tuple(options.layout.items())
    return chained(hub, _in_layout(hub.file, layout))


def _with_sizes(source: ModelFile, inputs: tuple[TensorSpec, ...], trainable: bool) -> Translation[OnnxFile]:
    if inputs == source.inputs:
        return as_onnx(source, trainable=trainable)
    resized = None
    with attempt():  # a format that can't be resized is pinned as ONNX
        resized = _resized(source, inputs)
    if resized is not None:
        return as_onnx(resized, trainable=trainable)
    hub = as_onnx(source, trainable=trainable)
    return replace(hub, file=cast(OnnxFile, _resized(hub.file, inputs)))


@cached
def _resized(file: ModelFile, inputs: tuple[TensorSpec, ...]) -> ModelFile:
    shapes = {own.name: spec.shape for own, spec in zip(file.inputs, inputs, strict=True)}
    return registry.editor(file).select(file, shapes, [spec.name for spec in file.outputs])


@cached
def _in_layout(file: OnnxFile, layout: str | tuple[tuple[str, str], ...]) -> Translation[OnnxFile]:
    from nbconvert_kit.hub.layout import with_layout

    return with_layout(file, layout if isinstance(layout, str) else dict(layout))

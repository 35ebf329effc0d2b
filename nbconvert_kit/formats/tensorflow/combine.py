"""Makes one SavedModel of several models, with a signature for each."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import partial

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.signatures import Signature
from nbconvert_kit.formats.tensorflow.combined_folder import refuse_if_uncombinable, write_combined
from nbconvert_kit.formats.tensorflow.model import OtherSignature, TensorFlowGraph
from nbconvert_kit.formats.tensorflow.saved_model import open_saved_model


def combine(files: Mapping[str, TensorFlowGraph]) -> TensorFlowGraph:
    """Each has one signature. SavedModels, as a conversion gives them, are written into one at once."""
    if len(files) == 1 or all(file.unchanged_folder for file in files.values()):
        return _written(files)
    return _grouped(files)


def _grouped(files: Mapping[str, TensorFlowGraph]) -> TensorFlowGraph:
    """Edited graphs stay as they are, with their names, until they are saved."""
    for name, file in files.items():
        refuse_if_uncombinable(name, file)
    (default, model), *others = files.items()
    source = replace(
        model.source,
        size=None,
        signature_name=default,
        other_signatures={
            name: OtherSignature(_interface(file), partial(copy, file)) for name, file in others
        },
        is_part=False,
        whole=None,
        is_trusted=all(file.source.is_trusted for file in files.values()),
    )
    return replace(model, source=source)


def _interface(file: TensorFlowGraph) -> Signature:
    return Signature(file.inputs, file.outputs, file.state)


def _written(files: Mapping[str, TensorFlowGraph]) -> TensorFlowGraph:
    folder = Blob()
    state = write_combined(files, folder.path)
    openers = {
        name: partial(open_saved_model, folder, name, file.input_names, file.output_names, state=state)
        for name, file in files.items()
    }
    default, *others = files
    model = openers[default]()
    needs = {file.source.needs for file in files.values()}
    source = replace(
        model.source,
        size=folder.size,
        other_signatures={name: OtherSignature(_interface(files[name]), openers[name]) for name in others},
        is_trusted=all(file.source.is_trusted for file in files.values()),
        needs=needs.pop() if len(needs) == 1 else "",
    )
    return replace(model, source=source)

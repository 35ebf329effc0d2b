"""Makes one SavedModel of several models, with a signature for each."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.formats.tensorflow.combined_folder import write_combined
from nbconvert_kit.formats.tensorflow.model import OtherSignature, TensorFlowGraph
from nbconvert_kit.formats.tensorflow.saved_model import open_saved_model


def combine(files: Mapping[str, TensorFlowGraph]) -> TensorFlowGraph:
    """Of each model, only its default signature is taken."""
    folder = Blob()
    state = write_combined(files, folder.path)
    openers = {
        name: partial(open_saved_model, folder, name, file.input_names, file.output_names, state=state)
        for name, file in files.items()
    }
    interfaces = {name: next(iter(file.signatures.values())) for name, file in files.items()}
    default, *others = files
    model = openers[default]()
    needs = {file.source.needs for file in files.values()}
    source = replace(
        model.source,
        size=folder.size,
        other_signatures={name: OtherSignature(interfaces[name], openers[name]) for name in others},
        is_trusted=all(file.source.is_trusted for file in files.values()),
        needs=needs.pop() if len(needs) == 1 else "",
    )
    return replace(model, source=source)

"""Runs a float32 ONNX graph on the samples, for calibration."""

from collections.abc import Mapping, Sequence
from functools import partial

from nbconvert_kit.core.runtime import Call
from nbconvert_kit.core.specs import Feeds
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.runtime import OnnxRuntime
from nbconvert_kit.quantize.statistics import Statistics


def gather(
    file: OnnxFile, samples: Sequence[Feeds], statistics: Statistics, names: Mapping[str, str] | None = None
) -> Statistics:
    """The statistics, with the samples' tensors added.

    `names` are the file's for them, if they differ. A tensor that it has no name for is left out.
    """
    own_names = {tensor: tensor for tensor in statistics.tensors}
    if names is not None:
        own_names = {tensor: names[tensor] for tensor in own_names if tensor in names}
    ports = {spec.name for spec in file.inputs + file.outputs}
    model = file.draft()
    for name in dict.fromkeys(own_names.values()):
        if name not in ports:
            model.graph.output.add(name=name)
    return OnnxRuntime(OnnxFile(model, file.blobs)).drive(partial(_add_all, samples, statistics, own_names))


def _add_all(
    samples: Sequence[Feeds], statistics: Statistics, names: Mapping[str, str], call: Call
) -> Statistics:
    for feeds in samples:
        values = {**feeds, **call(feeds)}
        for tensor, name in names.items():
            statistics.add(tensor, values[name])
        del values  # or two samples' tensors would be held at once
    return statistics

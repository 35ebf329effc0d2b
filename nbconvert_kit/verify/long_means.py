"""Measures how far the rounding of a model's means moves its results.

Over a flat picture, every addition of a long sum rounds the same way, and the mean loses up to four digits.
Small moves of the inputs don't show that. So the model's ONNX form runs twice: as it is, and with each mean
corrected by the mean of what it leaves over.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from nbconvert_kit.core.errors import attempt
from nbconvert_kit.core.model_file import cached
from nbconvert_kit.core.op_categories import family, kind
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.hub.draft import Draft
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.proto import NodeProto
from nbconvert_kit.verify.pairing import with_onnx_form
from nbconvert_kit.verify.runner import Runner

_MEANS = ("ReduceMean", "GlobalAveragePool")


def shifts(model: Runner, sample: Feeds, tensors: Sequence[str] | None) -> Results:
    """What precise means add to each float among these tensors, or among the outputs."""
    if not any(family(node) == "mean" or "pool" in kind(node) for node in model.file.outline.nodes):
        return {}
    with attempt():
        to_onnx = with_onnx_form(model)
        plain = to_onnx.candidate
        precise_file = _with_precise_means(cast(OnnxFile, plain.file))
        precise = replace(plain, file=precise_file, interface=precise_file)
        [before] = plain.run_once([to_onnx.feeds(sample)], tensors)
        [after] = precise.run_once([to_onnx.feeds(sample)], tensors)
        found = {}
        for name, value in before.items():
            if value.dtype.kind == "f" and value.shape == after[name].shape:
                found[name] = after[name] - value
        if tensors is not None:
            return found
        links = [link for link in to_onnx.outputs if link.candidate.name in found]
        return {link.reference.name: link.backward(found[link.candidate.name]) for link in links}
    return {}


@cached
def _with_precise_means(file: OnnxFile) -> OnnxFile:
    """Each `mean(x)` becomes `mean(x) + mean(x - mean(x))`."""
    draft = Draft(file)
    for graph, node in draft.nodes():
        if node.op_type not in _MEANS:
            continue
        x, result = node.input[0], node.output[0]
        centre, remainder = graph.node.add(), graph.node.add()
        for copy in (centre, remainder):
            copy.CopyFrom(node)
        for mean in (node, centre, remainder):
            mean.name = mean.output[0] = draft.names.fresh("mean")
        _keep_axes(centre)
        remainder.input[0] = draft.add(graph, "Sub", x, centre.output[0])
        draft.add(graph, "Add", node.output[0], remainder.output[0], output=result)
    return draft.finish()


def _keep_axes(mean: NodeProto) -> None:
    for attribute in mean.attribute:
        if attribute.name == "keepdims":
            attribute.i = 1

"""Runs a Caffe model in OpenCV."""

import math

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.caffe import prototxt
from nbconvert_kit.formats.caffe.deploy import deployed
from nbconvert_kit.formats.caffe.prototxt import Message
from nbconvert_kit.formats.caffe.ssd import DETECTION_COLUMNS, SCORE_COLUMN
from nbconvert_kit.hub.layered.layer import Layer
from nbconvert_kit.hub.layered.model import LayeredFile, text_of
from nbconvert_kit.hub.layered.runtime import WORKER, LayerOutputs, OpenCVRuntime

_DEFAULTS = {
    "LRN": ("lrn_param", {"alpha": "1", "beta": "0.75", "local_size": "5"}),
    "Pooling": ("pooling_param", {"pool": "MAX"}),
    "PriorBox": ("prior_box_param", {"clip": "false", "variance": "0.1"}),
    "DetectionOutput": (
        "detection_output_param",
        {"code_type": "CORNER", "background_label_id": "0", "share_location": "true"},
    ),
}
"""Caffe's defaults, where OpenCV has others or none."""


def start() -> None:
    WORKER.start()


def runtime_for(file: LayeredFile) -> OpenCVRuntime:
    return CaffeRuntime(file)


class CaffeRuntime(OpenCVRuntime):
    def description(self) -> str:
        net = deployed(prototxt.parse(text_of(self.file.description)))
        blobs = {name: name for name in self.file.input_shapes}
        messages = []
        for layer in self.file.layers:
            message = net.layers[layer.position]
            tops = _tops(layer)
            message.set_texts("bottom", *(blobs[name] for name in layer.inputs))
            message.set_texts("top", *tops)
            blobs.update(zip(layer.outputs, tops, strict=True))
            _adapt_to_opencv(message)
            if layer.kind == "DetectionOutput":
                # OpenCV puts tied scores in any order, so `result` sorts and cuts its whole list.
                score_count = math.prod(self.file.trace.tensors[layer.inputs[1]].shape)
                parameters = message.message("detection_output_param")
                parameters.values |= {"keep_top_k": [str(score_count)], "group_by_classes": ["1"]}
            messages.append(message)
            if len(layer.outputs) > 1:
                messages += map(_reader_of, tops)
        adapted = Message(children={"layer": messages})
        adapted.set_texts("input", *self.file.input_shapes)
        return "\n".join(adapted.lines())

    def layers_to_fetch(self, layer: Layer) -> list[str]:
        return [layer.name] if len(layer.outputs) == 1 else [f"{top}@reader" for top in _tops(layer)]

    def result(self, layer: Layer, index: int, fetched: LayerOutputs) -> Array:
        value = fetched[self.layers_to_fetch(layer)[index]]
        if layer.kind != "DetectionOutput":
            return value
        rows = value.reshape(-1, DETECTION_COLUMNS)
        rows = rows[rows[:, SCORE_COLUMN] > 0]
        _, _, kept, _ = self.file.trace.tensors[layer.outputs[0]].shape
        best_first = rows[np.argsort(-rows[:, SCORE_COLUMN], kind="stable")[:kept]]
        return np.pad(best_first, [(0, kept - len(best_first)), (0, 0)])


def _tops(layer: Layer) -> list[str]:
    """OpenCV names a convolution after its top, so each first top takes its layer's name."""
    return [layer.name, *(f"{layer.name}@{index}" for index in range(1, len(layer.outputs)))]


def _reader_of(tensor: str) -> Message:
    """OpenCV gives a layer only as many outputs as are read, and hands out only the first."""
    return Message.of(name=f"{tensor}@reader", type="Dropout", bottom=tensor, top=f"{tensor}@reader")


def _adapt_to_opencv(layer: Message) -> None:
    if layer.text("type") in _DEFAULTS:
        field, defaults = _DEFAULTS[layer.text("type")]
        parameters = layer.message(field)
        for key, value in defaults.items():
            parameters.values.setdefault(key, [value])
        layer.children[field] = [parameters]
    for suppression in layer.message("detection_output_param").messages("nms_param"):
        suppression.values.setdefault("nms_threshold", ["0.3"])
    pooling = layer.message("pooling_param").values
    if pooling.pop("round_mode", ["CEIL"]) != ["CEIL"]:
        pooling["ceil_mode"] = ["false"]
    lrn = layer.message("lrn_param")
    if "k" in lrn.values and lrn.text("norm_region", "ACROSS_CHANNELS") == "ACROSS_CHANNELS":
        lrn.values["bias"] = lrn.values.pop("k")

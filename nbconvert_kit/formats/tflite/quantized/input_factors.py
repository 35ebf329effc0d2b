"""Gives dense layers a factor for each input, in which calibration can put the scales of their channels.

A language model's few large channels decide how much four bits lose, and those after a norm or after
attention have no weights before them that could take a scale.

    Before:  x -> Dense, Dense
    After:   x -> Mul(ones) -> Dense, Dense
"""

import numpy as np

from nbconvert_kit.formats.tflite.draft import Draft
from nbconvert_kit.formats.tflite.graph import FileTensor
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.pack import pack
from nbconvert_kit.formats.tflite.quantized.tensor_forms import TensorForms
from nbconvert_kit.formats.tflite.schema import fb
from nbconvert_kit.quantize.channels import ChannelGroups
from nbconvert_kit.quantize.network import Network


def with_input_factors(file: TfliteFile, network: Network) -> TfliteFile:
    """`network` shows the file's main graph."""
    layers = _lacking_scales(network)
    if not layers:
        return file
    draft = Draft(file)
    for graph in draft.subgraphs:
        forms = TensorForms(graph, ports={})
        scaled: dict[FileTensor, int] = {}
        for operator in graph.source.operators:
            inputs = [*map(forms.own, operator.inputs)]
            if operator.name in layers and (data := operator.inputs[0]):
                if data not in scaled:
                    ones = np.ones(data.stored_shape[-1], np.float32)
                    factors = graph.new(f"{data.name}/factors", ones.dtype, ones.shape, ones)
                    result = graph.retyped(data, f"{data.name}/scaled", ones.dtype)
                    scaled[data] = graph.add("MUL", [inputs[0], factors], result, fb.MulOptionsT())
                inputs[0] = scaled[data]
            forms.write_unquantized(operator, inputs)
        forms.finish()
    return TfliteFile(pack(draft.finish()))


def _lacking_scales(network: Network) -> set[str]:
    scalable = ChannelGroups(network).of_tensor
    layers = set()
    for product in network.products:
        weight = network.weight(product)
        if weight.suits_int4(1) and network.users[weight] == [product] and product.data not in scalable:
            layers.add(product.name)
    return layers

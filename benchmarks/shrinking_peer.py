"""Quantizes a float32 TFLite file with ai-edge-quantizer, in that tool's own environment.

    python shrinking_peer.py FLOAT.tflite SAMPLES.npz OUT.tflite RECIPE

RECIPE is "int8", or the name of one of its algorithms for 4-bit weights in blocks of 32.
"""

import os
import sys

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from ai_edge_quantizer import quantizer, recipe

CALIBRATED = ("GPTQ", "OSCAR")


def with_embedding_lookup(path: str) -> bytearray:
    """It shrinks an embedding only as EMBEDDING_LOOKUP, which is how its own converter writes one."""
    model = flatbuffer_utils.read_model(path)
    for operator in model.subgraphs[0].operators:
        if model.operatorCodes[operator.opcodeIndex].builtinCode == schema.BuiltinOperator.GATHER:
            operator.inputs = operator.inputs[::-1].copy()
            operator.builtinOptions, operator.builtinOptionsType = None, 0
    for code in model.operatorCodes:
        if code.builtinCode == schema.BuiltinOperator.GATHER:
            code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.EMBEDDING_LOOKUP
    return bytearray(flatbuffer_utils.convert_object_to_bytearray(model))


def four_bits(algorithm: str) -> list[dict[str, object]]:
    """The head shares the embedding's weights, and keeps doing so only if both get the same algorithm."""
    everywhere = "OCTAV" if algorithm in CALIBRATED else algorithm
    steps = recipe.dynamic_wi4b32_afp32(algorithm_key=recipe.AlgorithmName[everywhere])
    steps += _for_dense_layers("layers", algorithm)
    if algorithm == "OSCAR":  # it uses the samples, but the tool only runs them if some step names GPTQ
        steps += _for_dense_layers("no such layer", "GPTQ")
    return steps


def _for_dense_layers(pattern: str, algorithm: str) -> list[dict[str, object]]:
    dense, key = recipe.TFLOperationName.FULLY_CONNECTED, recipe.AlgorithmName[algorithm]
    return recipe.dynamic_wi4b32_afp32(regex=pattern, operation_name=dense, algorithm_key=key)


def main(source: str, stacks: str, result: str, name: str) -> None:
    tool = quantizer.Quantizer(source if name == "int8" else with_embedding_lookup(source))
    tool.load_quantization_recipe(recipe.static_wi8_ai8() if name == "int8" else four_bits(name))
    statistics = None
    if name in ("int8", *CALIBRATED):
        arrays = dict(np.load(stacks))
        samples = [dict(zip(arrays, values, strict=True)) for values in zip(*arrays.values(), strict=True)]
        # Its default of 16 threads would slow it down on a small machine.
        threads = int(os.environ.get("OMP_NUM_THREADS", os.cpu_count()))
        statistics = tool.calibrate({"serving_default": samples}, num_threads=threads)
    tool.quantize(statistics).export_model(result, overwrite=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

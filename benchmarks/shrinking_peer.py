"""Quantizes a float32 TFLite file with ai-edge-quantizer, in that tool's own environment.

python shrinking_peer.py FLOAT.tflite SAMPLES.npz OUT.tflite RECIPE

RECIPE is "int8", or the name of one of its algorithms for 4-bit weights in blocks of 32.
"""

import os
import sys

import numpy as np
from ai_edge_quantizer import quantizer, recipe

source, stacks, result, name = sys.argv[1:]
tool = quantizer.Quantizer(source)
if name == "int8":
    tool.load_quantization_recipe(recipe.static_wi8_ai8())
else:
    # Not every algorithm takes every operator, and the others must shrink too.
    steps = recipe.dynamic_wi4b32_afp32()
    dense = recipe.TFLOperationName.FULLY_CONNECTED
    steps += recipe.dynamic_wi4b32_afp32(operation_name=dense, algorithm_key=recipe.AlgorithmName[name])
    tool.load_quantization_recipe(steps)
statistics = None
if tool.need_calibration:
    arrays = dict(np.load(stacks))
    samples = [dict(zip(arrays, values, strict=True)) for values in zip(*arrays.values(), strict=True)]
    # Its default of 16 threads would slow it down on a small machine.
    threads = int(os.environ.get("OMP_NUM_THREADS", os.cpu_count()))
    statistics = tool.calibrate({"serving_default": samples}, num_threads=threads)
tool.quantize(statistics).export_model(result, overwrite=True)

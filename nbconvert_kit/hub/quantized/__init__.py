"""Finds and restates the quantization that an ONNX graph already has."""

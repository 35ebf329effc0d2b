"""Runs ONNX models. Imported in a worker only."""

from collections.abc import Sequence
from pathlib import Path

import onnxruntime

from nbconvert_kit.core.specs import Array, Feeds


def run(path: Path, samples: Sequence[Feeds], names: Sequence[str]) -> list[dict[str, Array]]:
    options = onnxruntime.SessionOptions()
    # A reference must compute the graph as it is written.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return [dict(zip(names, session.run(list(names), dict(feeds)), strict=True)) for feeds in samples]

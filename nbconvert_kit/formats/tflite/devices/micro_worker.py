"""Runs TFLite models on a microcontroller's kernels. Imported in a worker only."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tflite_micro.python.tflite_micro.runtime import Interpreter

from nbconvert_kit.core import progress
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.formats.tflite.devices.native_log import native_log
from nbconvert_kit.formats.tflite.ports import Interface

_ARENA_USED = re.compile(r"Arena allocation total (\d+) bytes")


def arena_bytes(path: Path, arena_size: int) -> int:
    _, log = native_log(lambda: Interpreter.from_file(str(path), arena_size=arena_size).print_allocations())
    return int(_ARENA_USED.findall(log)[0])


def run(path: Path, arena_size: int, interface: Interface, calls: Sequence[Feeds]) -> list[Results]:
    interpreter = Interpreter.from_file(str(path), arena_size=arena_size)
    results = []
    for feeds in progress.each(calls):
        for position, port in enumerate(interface.inputs):
            interpreter.set_input(np.ascontiguousarray(feeds[port.spec.name]), position)
        native_log(interpreter.invoke)
        outputs = enumerate(interface.outputs)
        results.append(
            {port.spec.name: np.array(interpreter.get_output(position)) for position, port in outputs}
        )
    return results

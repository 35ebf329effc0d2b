"""The outputs of each TensorFlow operator, with their names and types, and the names of its attributes.

A GraphDef doesn't say, and asking TensorFlow means importing it, so signatures.txt holds the answers.
Run this module to write that file anew from the installed TensorFlow.
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from nbconvert_kit.core.limits import check_nodes
from nbconvert_kit.formats.tensorflow.dtypes import DTYPES, DType
from nbconvert_kit.formats.tensorflow.graph import Graph, Op

TABLE = Path(__file__).with_name("signatures.txt")


class _Argument(NamedTuple):
    name: str
    type_attribute: str
    default_type: str = ""
    count_attribute: str = ""


@functools.cache
def _lines() -> dict[str, str]:
    return {kind: rest for kind, _, rest in (line.partition(" ") for line in TABLE.read_text().splitlines())}


@functools.cache
def _arguments(kind: str) -> list[_Argument]:
    return [_Argument(*text.split(",")) for text in _lines().get(kind, "output,T").partition("|")[0].split()]


def attribute_names(kind: str) -> list[str]:
    return _lines().get(kind, "").partition("|")[2].split()


def is_known(kind: str) -> bool:
    return kind in _lines()


def outputs_of(op: Op) -> list[tuple[str, int, DType | None]]:
    """For each output: its argument's name, its place in that argument, and its type."""
    outputs: list[tuple[str, int, DType | None]] = []
    for argument in _arguments(op.kind):
        types = op.attrs.get(argument.type_attribute)
        if types is None and argument.default_type:
            types = DTYPES[int(argument.default_type)]
        if not isinstance(types, list):
            count = op.attrs.get(argument.count_attribute, 1)
            check_nodes(count)
            types = [types] * count
        outputs += [(argument.name, place, dtype) for place, dtype in enumerate(types)]
    return outputs


def output_index(op: Op, argument: str, place: int) -> int:
    """Which output a function's body means by "op:argument:place"."""
    found = (index for index, output in enumerate(outputs_of(op)) if output[:2] == (argument, place))
    return next(found, place)


def dtype_of(graph: Graph, tensor: str) -> DType | None:
    outputs, index = outputs_of(graph.source(tensor)), graph.locate(tensor)[1]
    return outputs[index][2] if index < len(outputs) else None


def describe(definition: Any) -> str:
    """An OpDef's line in the table."""
    defaults = {attribute.name: attribute.default_value.type for attribute in definition.attr}
    arguments = (
        f"{a.name},{a.type_attr or a.type_list_attr},"
        f"{a.type or defaults.get(a.type_attr) or ''},{a.number_attr}"
        for a in definition.output_arg
    )
    return " ".join([definition.name, *(argument.rstrip(",") for argument in arguments), "|", *defaults])


if __name__ == "__main__":
    import tensorflow as tf
    from tensorflow.python.framework import op_def_registry

    kinds = sorted(kind for kind in dir(tf.raw_ops) if kind[0].isupper())
    TABLE.write_text("".join(f"{describe(op)}\n" for op in map(op_def_registry.get, kinds) if op))

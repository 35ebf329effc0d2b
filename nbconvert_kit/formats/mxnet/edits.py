"""Pins and cuts an MXNet model by editing its JSON, so that `save` writes what MXNet would have."""

import json
from collections.abc import Sequence

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import InputChoice
from nbconvert_kit.core.names import resolve
from nbconvert_kit.core.specs import Size
from nbconvert_kit.formats.mxnet.model import MxnetFile
from nbconvert_kit.formats.mxnet.params import DTYPES
from nbconvert_kit.formats.mxnet.symbol import VARIABLE
from nbconvert_kit.hub.json_types import Json


def select(file: MxnetFile, inputs: InputChoice, outputs: Sequence[str] | None) -> MxnetFile:
    graph, symbol = json.loads(file.symbol_json), file.symbol
    chosen = {_tensor(file, name): shape for name, shape in inputs.items()}
    for name, shape in chosen.items():
        node = symbol.producer(name)
        if len(node.outputs) > 1:
            raise ModelError(
                f"{name!r} is one of several outputs of its layer. Cut before or after that layer."
            )
        if node.op == VARIABLE and shape is None:
            continue
        graph["nodes"][symbol.places[name][0]] = _variable(file, name, shape)
    if outputs:
        graph["heads"] = [[*symbol.places[_tensor(file, name)], 0] for name in outputs]
    graph["arg_nodes"] = [number for number, entry in enumerate(graph["nodes"]) if entry["op"] == VARIABLE]
    graph.pop("node_row_ptr", None)  # optional, and stale after a cut

    selected = MxnetFile(json.dumps(graph, indent=2).encode(), file.params_file)
    unused = sorted(chosen.keys() - {spec.name for spec in selected.inputs})
    if unused:
        raise ModelError(
            f"{unused[0]!r} is a weight, or the outputs don't depend on it, so it can't be an input."
        )
    return selected


def _variable(file: MxnetFile, name: str, shape: tuple[Size, ...] | None) -> Json:
    """An input that states its type and shape, with 0 for a free size."""
    known = file.outline.specs([name])[0]
    sizes = known.shape if shape is None else shape
    stated = {}
    if known.dtype is not None:
        codes = {dtype: code for code, dtype in DTYPES.items()}
        stated["__dtype__"] = str(codes.get(known.dtype, 0))
    if sizes:
        stated["__shape__"] = str(tuple(size if isinstance(size, int) else 0 for size in sizes))
    return {"op": VARIABLE, "name": name, "attrs": stated, "inputs": []}


def _tensor(file: MxnetFile, name: str) -> str:
    """MXNet's own API calls a layer's result `fc1_output`."""
    known = file.symbol.places
    return resolve(name if name in known else name.removesuffix("_output"), known, "tensor")

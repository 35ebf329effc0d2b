"""Puts a PyTorch script together, and writes its weights."""

import json
import re
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from nbconvert_kit.codegen import interface
from nbconvert_kit.codegen.expressions import Variable, formula, literal
from nbconvert_kit.codegen.files import SourceCode
from nbconvert_kit.codegen.formatting import lines_of
from nbconvert_kit.codegen.printing import Program
from nbconvert_kit.codegen.spelling import Facts
from nbconvert_kit.codegen.statements import Block
from nbconvert_kit.core import progress
from nbconvert_kit.core.blobs import Blob, release
from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.formats.torch.from_graph.helpers import HELPERS
from nbconvert_kit.formats.torch.from_graph.printer import NETWORK, ModulePrinter
from nbconvert_kit.formats.torch.from_graph.speller import TorchSpeller
from nbconvert_kit.lowering.graph import Graph

_GLOBALS = {"torch", "nn", "F", "abs", "bool", "float", "int", "max", "min", "range", "block", *HELPERS}
"""What `forward` may use, so that no variable has these names."""
MODULE_ATTRIBUTES = {
    *("add_module", "apply", "bfloat16", "buffers", "call_super_init", "children", "compile", "cpu", "cuda"),
    *("double", "dump_patches", "eval", "extra_repr", "float", "forward", "get_buffer", "get_extra_state"),
    *("get_parameter", "get_submodule", "half", "ipu", "load_state_dict", "modules", "mtia", "named_buffers"),
    *("named_children", "named_modules", "named_parameters", "parameters", "register_backward_hook"),
    *("register_buffer", "register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"),
    *("register_full_backward_pre_hook", "register_load_state_dict_post_hook", "register_module"),
    *("register_load_state_dict_pre_hook", "register_parameter", "register_state_dict_post_hook"),
    *("register_state_dict_pre_hook", "set_extra_state", "set_submodule", "share_memory", "state_dict"),
    *("requires_grad_", "to", "to_empty", "train", "training", "type", "xpu", "zero_grad"),
}
"""No layer has these names."""

_BUILD = f'''
def build():
    """The network with fresh weights."""
    return {NETWORK}()
'''
_BUILD_WITH_CONSTANTS = f'''
def build(path=None):
    """The network with fresh weights. Only its constants are read from the file."""
    model = {NETWORK}()
    saved = load_file(path or Path(__file__).with_suffix(".safetensors"))
    model.load_state_dict({{name: saved[name] for name in CONSTANTS}}, strict=False)
    return model
'''
_LOAD = f'''
def load(path=None):
    """The network with its saved weights, in eval mode."""
    model = {NETWORK}()
    model.load_state_dict(load_file(path or Path(__file__).with_suffix(".safetensors")))
    return model.eval()
'''


def source_code(graph: Graph, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> SourceCode:
    input_names = interface.identifiers(inputs, "input", _GLOBALS)
    output_names = interface.identifiers(outputs, "output", {*_GLOBALS, *input_names})
    program = Program(_network(graph, input_names, output_names), MODULE_ATTRIBUTES)

    sections = []
    for block in program.definitions:
        names = input_names if block is program.network else None
        sections.append("\n".join(ModulePrinter(program, block, _GLOBALS, names).definition()))
    for name, helper in reversed(HELPERS.items()):
        if re.search(rf"(?<![.\w]){name}\(", "\n".join(sections)):
            sections.insert(0, helper)

    weights: dict[str, Array] = {}
    constants: list[str] = []
    for path, member in program.members():
        own = {".".join(filter(None, (*path, kind))): array for kind, array in member.weights.items()}
        weights |= own
        constants += own if member.is_constant else ()
    if constants:
        sections.append("\n".join(lines_of(0, "CONSTANTS = ", literal(constants))))
    sections += [_BUILD_WITH_CONSTANTS if constants else _BUILD, _LOAD]

    body = "\n\n\n".join(section.strip("\n") for section in sections)
    docstring = interface.docstring("PyTorch", inputs, input_names, outputs, output_names)
    blob = Blob(".safetensors")
    _write_safetensors(weights, blob.path)
    return SourceCode(f"{docstring}\n\n{_imports(body)}\n\n\n{body}\n", blob)


def _network(graph: Graph, input_names: Sequence[str], output_names: Sequence[str]) -> Block:
    speller = TorchSpeller(Facts(graph), graph)
    inputs = [
        speller.bind(value, Variable(label=name))
        for value, name in zip(graph.inputs, input_names, strict=True)
    ]
    outputs = []
    for value, name in zip(graph.outputs, output_names, strict=True):
        variable = speller.assigned(formula("{}", speller.tensor(value)))
        if len(output_names) > 1:
            variable.role = name
        outputs.append(variable)
    return Block(inputs, speller.statements(outputs), outputs)


def _imports(body: str) -> str:
    lines = ["from pathlib import Path", ""]
    if re.search(r"(?<![.\w])torch\.", body):
        lines.append("import torch")
    if re.search(r"(?<![.\w])F\.", body):
        lines.append("import torch.nn.functional as F")
    return "\n".join([*lines, "from safetensors.torch import load_file", "from torch import nn"])


def _write_safetensors(weights: Mapping[str, Array], path: Path) -> None:
    """One array at a time. The library's own writer would first hold a copy of them all."""
    header, offset = {}, 0
    ordered = sorted(weights, key=lambda name: -weights[name].itemsize)  # which keeps each one aligned
    for name in ordered:
        array = weights[name]
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{array.itemsize * 8}"
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": (offset, offset + array.nbytes)}
        offset += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in progress.each(ordered):
            file.write(np.ascontiguousarray(weights[name]).data)
            release(weights[name])

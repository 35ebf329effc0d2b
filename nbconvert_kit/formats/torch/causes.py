"""Says where in the user's code something went wrong, and why."""

import linecache
import os
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.text import printable

WRAPPER = "wrapped"
"""The attribute under which the exporter meets the user's module."""
MAX_CAUSE_LENGTH = 300
_PACKAGES = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[2]))
_STACK_LINE = re.compile(r'File "(.+)", line (\d+)')
_DEPENDS_ON_VALUES = (
    "Python code depends on a tensor's values, so there is no one graph. For a branch use torch.where or "
    "torch.cond, or script the module and load that: nk.load(torch.jit.script(module), inputs=example)."
)


def is_users(filename: str) -> bool:
    """Whether this is the model's own code, and neither PyTorch's, ours nor generated."""
    is_generated = filename.startswith("<") and not filename.startswith(("<ipython", "<stdin", "<string"))
    return not filename.startswith(_PACKAGES) and not is_generated


def line_text(filename: str, number: int) -> str:
    """For example "net.py, line 12: `x = x + 1`"."""
    place = f"{Path(filename).name}, line {number}"
    code = linecache.getline(filename, number).strip()
    return printable(f"{place}: `{code}`" if code else place)


def of(error: BaseException, module: torch.nn.Module) -> str:
    """The cause and, on the next line, the submodule and the line of code."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode  # it imports SymPy

    if isinstance(error, GuardOnDataDependentSymNode):
        cause = _DEPENDS_ON_VALUES
    elif isinstance(error, ModelError):
        cause = str(error)
    else:
        lines = str(error).strip().splitlines() or [""]
        is_scripted = "TorchScript" in lines[0]  # its cause follows a traceback
        cause = lines[-1] if is_scripted else f"{type(error).__name__}: {lines[0]}"
        cause, _, _ = cause.partition("  [Caused by the value")  # and by a page of TorchScript's graph
        cause = printable(cause[:MAX_CAUSE_LENGTH])
    place = _place_of_error(error, module)
    return f"{cause}\n  {place}" if place else cause


def _place_of_error(error: BaseException, module: torch.nn.Module) -> str:
    names = {id(part): name for name, part in module.named_modules()}
    submodule, line = "", ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if id(owner) in names:
            submodule = _submodule_text(names[id(owner)], type(owner).__name__)
        if submodule and is_users(frame.f_code.co_filename):
            line = line_text(frame.f_code.co_filename, number)
    return ", at ".join(filter(None, [submodule, line]))


def submodule_of(node: torch.fx.Node) -> tuple[str, str]:
    """The path and the class of the innermost submodule that made this node."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    is_placeholder = bool(stack) and stack[-1][0].startswith("_empty_nn_module_stack")
    path, kind = stack[-1] if stack and not is_placeholder else ("", "")
    own_path = "" if path == WRAPPER else path.removeprefix(f"{WRAPPER}.")
    return own_path, str(kind).rpartition(".")[2]


def place_of_node(node: torch.fx.Node) -> str:
    frames = _STACK_LINE.findall(node.meta.get("stack_trace") or "")
    lines = [line_text(filename, int(number)) for filename, number in frames if is_users(filename)]
    return ", at ".join([_submodule_text(*submodule_of(node)), *lines[-1:]])


def _submodule_text(path: str, kind: str) -> str:
    return printable(f"in {path} ({kind})" if path else f"in {kind or 'the module'}")


def of_translation(error: BaseException, module: torch.nn.Module) -> str:
    """Every operator that the exporter lacks, or else the one that it failed on."""
    frames = list(_frames(error))
    held = [frame.f_locals for frame in frames]
    nodes = [names["node"] for names in held if isinstance(names.get("node"), torch.fx.Node)]
    registries = [names["registry"] for names in held if hasattr(names.get("registry"), "is_registered")]
    while error.__cause__:
        error = error.__cause__
    if not nodes:
        return of(error, module)
    missing: dict[object, str] = {}
    for node in nodes[-1].graph.nodes if registries else ():
        is_operator = isinstance(node.target, torch._ops.OpOverload)
        if is_operator and not registries[-1].is_registered(node.target):
            missing.setdefault(node.target, f"  {node.target}, {place_of_node(node)}")
    if missing:
        heading = "its exporter has no translation for these operators. Write them with other ones."
        return "\n".join([heading, *missing.values()])
    return f"its exporter fails on {nodes[-1].target}. {of(error, module)}\n  {place_of_node(nodes[-1])}"


def _frames(error: BaseException | None) -> Iterator[FrameType]:
    while error is not None:
        yield from (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        error = error.__cause__

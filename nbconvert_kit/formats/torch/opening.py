"""Gets a module out of each of the forms that PyTorch models come in."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils import _pytree as pytree

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.formats.torch import causes, nesting
from nbconvert_kit.formats.torch.arguments import signature_of
from nbconvert_kit.formats.torch.quiet import quietly
from nbconvert_kit.formats.torch.source import Example, Source


def live(source: torch.nn.Module | torch.export.ExportedProgram) -> Source:
    if isinstance(source, torch.export.ExportedProgram):
        module = source.module()
        return Source(module, partial(_example_of, source, module))
    module = unwrapped(source)
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling and isinstance(module, modeling.PreTrainedModel):
        from nbconvert_kit.formats.torch import hugging_face

        return hugging_face.live(module)
    return Source(module)


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Without torch.compile and data parallelism, which change how it runs but not what it computes."""
    while True:
        if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return module


def folder(path: Path, *, trust: bool) -> Source:
    from nbconvert_kit.formats.torch import hugging_face

    return hugging_face.saved(path, trust=trust)


def script_file(path: Path) -> Source:
    try:
        with quietly():
            return Source(torch.jit.load(path, map_location="cpu"))
    except Exception as error:
        raise _unreadable(path, error) from error


def program_file(path: Path) -> Source:
    try:
        with quietly(), path.open("rb") as file:  # by path, PyTorch insists on the suffix
            program = torch.export.load(file)
    except Exception as error:
        raise _unreadable(path, error) from error
    return live(program)


def _unreadable(path: Path, error: Exception) -> ModelError:
    return ModelError(
        f"PyTorch {torch.__version__} can't open {path.name}: {causes.of(error, torch.nn.Module())}\n"
        "Use the version that wrote it, and import any package whose operators it needs."
    )


def _example_of(program: torch.export.ExportedProgram, module: torch.nn.Module) -> Example:
    """The example that the program was exported on, with the same sizes free."""
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    traced = [values.get(name, name) for name in program.graph_signature.user_inputs]  # a constant is itself
    args, kwargs = program.example_inputs or pytree.tree_unflatten(
        map(_spec_of, traced), program.call_spec.in_spec
    )
    inputs = {**dict(zip(signature_of(module).parameters, args, strict=False)), **kwargs}
    paths = [path for path, leaf in nesting.leaves(inputs) if isinstance(leaf, torch.Tensor | TensorSpec)]
    tensors = [value for value in traced if isinstance(value, torch.Tensor)]
    axis_names: dict[str, str] = {}
    free = {}
    for path, tensor in zip(paths, tensors, strict=True):
        name = nesting.name_of(path, "input")
        free[name] = {
            axis: axis_names.setdefault(str(size), f"{name}_{axis}")
            for axis, size in enumerate(tensor.shape)
            if not str(size).isdecimal()
        }
    return Example(inputs, free)


def _spec_of(value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    dtype = (
        np.dtype("float32") if value.is_floating_point() else torch.empty(0, dtype=value.dtype).numpy().dtype
    )
    return TensorSpec("", dtype, tuple(size if type(size) is int else None for size in value.shape))

"""Exports a module of fixed sizes by running it once, and writing each operator down as it is called.

torch.export and its ONNX exporter follow a module three times on fake tensors, and take seconds to import.
This takes about as long as one call. It knows the operators of ordinary convolutional networks and
transformers, and leaves every other module to them.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.formats.torch import calling, causes
from nbconvert_kit.formats.torch.call import Call
from nbconvert_kit.formats.torch.direct.builder import TorchBuilder, is_followed, require
from nbconvert_kit.formats.torch.direct.tracer import NewTensors, Tracer
from nbconvert_kit.formats.torch.graph_modules import node_by_node
from nbconvert_kit.formats.torch.isolation import isolated
from nbconvert_kit.formats.torch.quiet import quietly
from nbconvert_kit.formats.torch.substitutes import substituted
from nbconvert_kit.hub.model import OnnxFile


def export(
    module: torch.nn.Module, call: Call, sharing: OnnxFile | None = None, *, are_sizes_final: bool = False
) -> OnnxFile | None:
    """None if the module does anything that isn't followed here.

    `sharing` is another export of the same module, whose weights are then not stored again.
    """
    if call.sizes:
        return None
    # Masks and positions are best left to PyTorch as constants, so new tensors are followed only if need be.
    for follows_new_tensors in (False, True):
        builder = TorchBuilder(calling.output_names(call), sharing, are_sizes_final=are_sizes_final)
        tracer = Tracer(builder, follows_new_tensors=follows_new_tensors)
        with isolated(module, copies_weights=call.changes_weights), quietly(), _as_an_export():
            try:
                _trace(module, call, builder, tracer)
            except (ModelError, MemoryError):
                raise
            except Exception:  # PyTorch's exporter either does better, or says what is wrong and where
                if tracer.has_written_constant:
                    continue
                return None
            return builder.finish()
    return None


def _trace(module: torch.nn.Module, call: Call, builder: TorchBuilder, tracer: Tracer) -> None:
    examples = calling.tensors_of(module, call, call.example)
    inputs = [tracer.input(spec, value) for spec, value in zip(call.inputs, examples, strict=True)]
    _trace_weights(module, tracer)
    _name_after_submodules(module, builder)
    random_state = torch.get_rng_state()

    def name_after(node: torch.fx.Node) -> None:
        builder.scope, _ = causes.submodule_of(node)

    with node_by_node(module, name_after), NewTensors(tracer), substituted():
        results = calling.results_of(module, call, inputs)
    require(not tracer.has_failed)
    # Random numbers that depend on no input have been taken for constants.
    require(torch.equal(random_state, torch.get_rng_state()))
    tracer.outputs(calling.output_names(call), list(results.values()))


def _trace_weights(module: torch.nn.Module, tracer: Tracer) -> None:
    """The module is isolated, so these tables are copies. A tied weight keeps its first name."""
    traced: dict[torch.Tensor, torch.Tensor] = {}
    for path, part in module.named_modules():
        for table in (part._parameters, part._buffers):
            for name, tensor in table.items():
                if tensor is None or (table is part._buffers and not is_followed(tensor)):
                    continue  # what is computed from such a buffer alone is a constant
                if tensor not in traced:
                    traced[tensor] = tracer.weight(f"{path}.{name}".lstrip("."), tensor)
                table[name] = traced[tensor]


def _name_after_submodules(module: torch.nn.Module, builder: TorchBuilder) -> None:
    outer_scopes: list[str] = []

    def enter(path: str, *hook_arguments: object) -> None:
        outer_scopes.append(builder.scope)
        builder.scope = path

    def leave(*hook_arguments: object) -> None:
        builder.scope = outer_scopes.pop()

    for path, part in module.named_modules():
        part.register_forward_pre_hook(partial(enter, path), prepend=True)
        part.register_forward_hook(leave, always_call=True)


@contextlib.contextmanager
def _as_an_export() -> Iterator[None]:
    """Libraries then skip the shortcuts that read a tensor's values.

    In inference mode a layer such as `linear` arrives whole, and not as the operators that it is made of.
    """
    flags = mock.patch.multiple(torch.compiler, create=True, _is_compiling_flag=True, _is_exporting_flag=True)
    with flags, torch.inference_mode():
        yield

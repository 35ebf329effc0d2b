"""PyTorch's own exporters to ONNX, set to keep what a later conversion needs, such as batch norms."""

import functools
from collections.abc import Iterable
from unittest import mock

import onnx_ir as ir
import torch
from onnxscript import optimizer
from torch.onnx._internal.exporter._registration import ONNXRegistry

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.formats.torch import calling, causes, naming
from nbconvert_kit.formats.torch.call import OPSET, Call
from nbconvert_kit.formats.torch.isolation import isolated, private_copy
from nbconvert_kit.formats.torch.quiet import quietly
from nbconvert_kit.formats.torch.tracing import Flat, Trace
from nbconvert_kit.formats.torch.translations import TRANSLATIONS
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.weights import WeightWriter

# The exporter parses the source of its 500 operators on each call, which is most of a small module's time.
_registry = functools.cache(ONNXRegistry.from_torchlib)


def export_trace(trace: Trace, module: torch.nn.Module, call: Call, scope: str = "") -> OnnxFile:
    """`scope` starts the name of every tensor but the inputs, the outputs and the module's weights."""
    cached_registry = mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(_registry))
    # To choose among these kernels, PyTorch tests the batch size, and the module would be run to break that.
    without_onednn = torch.backends.mkldnn.flags(enabled=False)
    without_nnpack = torch.backends.nnpack.flags(enabled=False)
    with quietly(), cached_registry, without_onednn, without_nnpack:
        try:
            # The optimizer would fold each batch norm into its convolution.
            model = torch.onnx.export(
                trace.program,
                opset_version=OPSET,
                optimize=False,
                verbose=False,
                custom_translation_table=TRANSLATIONS,
            ).model
        except Exception as error:
            cause = causes.of_translation(error, module)
            raise ModelError(f"PyTorch can't export this module: {cause}") from error
        optimizer.fold_constants(model, should_fold=_holds_no_weight)
        optimizer.remove_unused_nodes(model)
    naming.name_after_modules(model.graph, call, scope)
    naming.name_sizes(model.graph, call, trace.symbols)
    return _as_file(model)


def export_script(module: torch.jit.ScriptModule, call: Call) -> OnnxFile:
    """TorchScript holds its branches and loops, and only PyTorch's older exporter reads it."""
    free: dict[str, dict[int, str]] = {}
    for name, position, axis in call.free_axes():
        free.setdefault(name, {})[position] = axis
    copy, folder = private_copy(module), Blob.empty_folder()
    path = folder.path / "model.onnx"
    without_graph_dump = mock.patch.object(torch._C, "_jit_onnx_log", create=True)  # it prints from C++
    with isolated(copy), quietly(), without_graph_dump:
        tensors = calling.tensors_of(copy, call, call.example)
        try:
            torch.onnx.export(
                torch.jit.trace(Flat(copy, call), tensors, check_trace=False),
                tensors,
                str(path),
                input_names=[spec.name for spec in call.inputs],
                output_names=list(call.outputs),
                dynamic_axes=free,
                opset_version=OPSET,
                do_constant_folding=False,
                dynamo=False,
            )
        except Exception as error:
            raise ModelError(
                f"PyTorch can't export this TorchScript: {causes.of(error, copy)}\n"
                "If you have the module that it was made from, load that."
            ) from error
    model = ir.load(path)
    naming.name_after_script(model.graph)
    return _as_file(model)


def _holds_no_weight(node: ir.Node) -> bool | None:
    """None leaves the choice to the optimizer."""
    inputs: Iterable[ir.Value] = filter(None, node.inputs)
    return False if any(map(naming.is_weight, inputs)) else None


def _as_file(model: ir.Model) -> OnnxFile:
    """The weights go straight to a blob, and never into a protobuf message."""
    weights = list(model.graph.initializers.values())
    model.graph.initializers.clear()
    proto, writer = ir.to_proto(model), WeightWriter()
    proto.graph.initializer.extend(
        writer.tensor(weight.name, weight.const_value.numpy()) for weight in weights
    )
    return OnnxFile(proto, writer.blobs)

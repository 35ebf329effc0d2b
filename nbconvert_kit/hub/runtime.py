"""Runs a well-formed ONNX model in onnxruntime."""

from collections.abc import Callable, Sequence
from functools import partial

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError, attempt
from nbconvert_kit.core.model_file import cached
from nbconvert_kit.core.runtime import Call, Result, Runtime
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.hub import requirements
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.stages import CALLS_AT_ONCE
from nbconvert_kit.hub.workers import WORKER
from nbconvert_kit.hub.workers import onnxruntime_worker as worker

KEPT_SESSION_BYTES = 32 * 10**6
"""A smaller model's session is held for the next call."""
LONG_GRAPH_NODES = 4000
HEAVY_BYTES = 64 * 10**6
SAVED_NAME = "model.onnx"


class OnnxRuntime(Runtime):
    title = "onnxruntime"

    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        self._stands_in_for_tensorrt = requirements.tensorrt_version(file.proto) is not None
        if self._stands_in_for_tensorrt:
            self.kind = "third party"

    def start(self) -> None:
        WORKER.start()

    def run_saved(self, calls: Sequence[Feeds]) -> list[Results]:
        return self._open_saved(partial(worker.run_saved, calls=calls))

    def drive(self, driver: Callable[[Call], Result]) -> Result:
        return self._open_saved(partial(worker.drive, driver=driver))

    def _open_saved(self, work: Callable[..., Result]) -> Result:
        is_small = self.file.size < KEPT_SESSION_BYTES
        saved = self.file.original or (_kept_copy(self.file) if is_small else _saved_copy(self.file))
        return work(
            saved.path / SAVED_NAME if saved.path.is_dir() else saved.path,
            keep=is_small,
            # onnxruntime's integer kernels saturate on the signed weights that TensorRT needs.
            integer_kernels=not self._stands_in_for_tensorrt,
        )

    def run(self, calls: Sequence[Feeds], tensors: Sequence[str] | None = None) -> list[Results]:
        file = self.loadable()
        outputs = [spec.name for spec in file.outputs]
        inner = [name for name in dict.fromkeys(tensors or ()) if name not in outputs]
        graph = _exposing(file, inner) if inner else _graph_blob(file)
        weight_bytes = sum(blob.size for blob in file.blobs)
        is_long = len(file.proto.graph.node) > LONG_GRAPH_NODES
        is_heavy = weight_bytes > HEAVY_BYTES and len(calls) <= CALLS_AT_ONCE  # more would reopen its parts
        return worker.run(
            graph.path,
            calls,
            tensors or outputs,
            keep=not inner and weight_bytes < KEPT_SESSION_BYTES,
            in_stages=bool(calls) and (is_long or is_heavy),
        )

    def latency(self, feeds: Feeds) -> float:
        return worker.latency(_graph_blob(self.loadable()).path, feeds)

    def loadable(self) -> OnnxFile:
        """The model in a form that onnxruntime opens."""
        return self.file


@cached
def why_it_does_not_open(file: OnnxFile) -> str | None:
    """None if onnxruntime accepts the graph and has a kernel for each node. No weight is read."""
    failures: list[ModelError] = []
    with attempt(failures):
        worker.open_only(_graph_blob(file).path)
    return str(failures[0]) if failures else None


def _saved_copy(file: OnnxFile) -> Blob:
    folder = Blob.empty_folder()
    file.save(folder.path / SAVED_NAME)
    return folder


_kept_copy = cached(_saved_copy)


@cached
def _graph_blob(file: OnnxFile) -> Blob:
    return _exposing(file, ())


def _exposing(file: OnnxFile, inner: Sequence[str]) -> Blob:
    """The graph with these tensors as further outputs. Its weights stay in their own blobs."""
    model = file.draft()
    for name in inner:
        model.graph.output.add(name=name)
    return Blob.holding(model.SerializeToString(), ".onnx")

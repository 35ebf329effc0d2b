"""Runs a model in TensorFlow."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.findings import BlockedError
from nbconvert_kit.core.model_file import cached
from nbconvert_kit.core.runtime import Call, Result, Runtime
from nbconvert_kit.core.signatures import DEFAULT_SIGNATURE
from nbconvert_kit.core.specs import Array, Feeds, Results
from nbconvert_kit.formats.tensorflow import safety, saving
from nbconvert_kit.formats.tensorflow.findings import defects
from nbconvert_kit.formats.tensorflow.job import Job
from nbconvert_kit.formats.tensorflow.model import SavedSignature, SignatureEnd, TensorFlowGraph
from nbconvert_kit.formats.tensorflow.plan import Lifetime, NotLoadedError, Plan, Setup
from nbconvert_kit.formats.tensorflow.repair.variables import has_writers
from nbconvert_kit.formats.tensorflow.rewiring import table_fillers, trimmed
from nbconvert_kit.formats.tensorflow.saved_model import ops_run_by_loader
from nbconvert_kit.formats.tensorflow.saved_model_writer import CHECKPOINT, TAGS
from nbconvert_kit.formats.tensorflow.saver import path_array
from nbconvert_kit.formats.tensorflow.serializing import Spelling, fits_in_proto
from nbconvert_kit.formats.tensorflow.workers import PACKAGE_WORKER, SESSION_WORKER
from nbconvert_kit.hub.tensorflow.graph import Graph
from nbconvert_kit.hub.tensorflow.loading import KEPT_MODEL_BYTES

if TYPE_CHECKING:
    from nbconvert_kit.formats.tensorflow.worker import sessions, signatures
else:
    sessions = SESSION_WORKER.module("formats.tensorflow.worker.sessions")
    signatures = PACKAGE_WORKER.module("formats.tensorflow.worker.signatures")


def start() -> None:
    """Before a SavedModel is written: one worker writes its checkpoint, and the other opens it."""
    SESSION_WORKER.start()
    PACKAGE_WORKER.start()


def runtime_for(file: TensorFlowGraph) -> Runtime:
    return TensorFlowRuntime(file)


class TensorFlowRuntime(Runtime):
    title = "TensorFlow"

    def __init__(self, file: TensorFlowGraph) -> None:
        self._file = file

    def start(self) -> None:
        saved = self._file.source.saved_signature
        worker = PACKAGE_WORKER if saved and not saved.is_servable else SESSION_WORKER
        worker.start()

    def run_saved(self, calls: Sequence[Feeds]) -> list[Results]:
        """`save` writes either form, by the path's suffix. This opens the one that the model came in."""
        return self._run_saved(calls, resets=True)

    def run_steps(self, calls: Sequence[Feeds]) -> list[Results]:
        return self._run_saved(calls, resets=False)

    def drive(self, driver: Callable[[Call], Result]) -> Result:
        saved = _folder_as_saved(self._file)
        if saved is None or any(name != end.key for name, end in saved.outputs.items()):
            return super().drive(driver)
        safety.refuse(_risky_under_python_loader(self._file))
        return signatures.drive(saved.folder.path, saved.tags, saved.name, driver)

    def _run_saved(self, calls: Sequence[Feeds], *, resets: bool) -> list[Results]:
        file = self._file
        _refuse_defects(file)
        saved = _folder_as_saved(file)
        if saved:
            safety.refuse(_risky_under_python_loader(file))
            return _call_signature(file, saved, calls, optimizes=True, resets=resets)
        _refuse_untrusted(file, trimmed(file.fed, file.ends))
        if _is_saved_as_graph_file(file):
            return _run_graph_file(file, calls)
        return _call_signature(file, _newly_saved_signature(file), calls, optimizes=True, resets=resets)

    def run(self, calls: Sequence[Feeds], tensors: Sequence[str] | None = None) -> list[Results]:
        file = self._file
        _refuse_defects(file)
        wanted = [name for name in tensors or file.output_names if _can_fetch(file, name)]
        # A SavedModel's outputs come from TensorFlow's own loader, so that they don't rest on our reading.
        results: list[Results] = [{} for _ in calls]
        missing = wanted
        if not set(wanted).isdisjoint(file.output_names):
            outputs = _run_source_folder(file, calls)
            if outputs is not None:
                results = outputs
                missing = [name for name in wanted if name not in file.output_names]
        if missing:
            computed = _job(file, missing, optimizes=False).run([_with_flags(file, feeds) for feeds in calls])
            results = [known | more for known, more in zip(results, computed, strict=True)]
        return [{name: result[name] for name in wanted} for result in results]

    def latency(self, feeds: Feeds) -> float:
        file = self._file
        _refuse_defects(file)
        return _job(file, file.output_names, optimizes=True).latency(_with_flags(file, feeds))


def _folder_as_saved(file: TensorFlowGraph) -> SavedSignature | None:
    return file.source.saved_signature if file.source.is_part else file.unchanged_folder


def _refuse_defects(file: TensorFlowGraph) -> None:
    found = defects(file)
    if found:
        raise BlockedError(found, "Can't run this model")


def _refuse_untrusted(file: TensorFlowGraph, graph: Graph) -> None:
    if not file.source.is_trusted:
        safety.refuse(safety.risky(graph.all_ops()))


def _can_fetch(file: TensorFlowGraph, tensor: str) -> bool:
    return tensor in file.ends or (file.fed.has(tensor) and file.inference.always_has(tensor))


def _with_flags(file: TensorFlowGraph, feeds: Feeds) -> Feeds:
    """Each training flag that the caller has left out gets its value at inference."""
    flags = {flag.name: flag.value for flag in file.inference.flags}
    return {**flags, **feeds}


def _job(file: TensorFlowGraph, tensors: Sequence[str], *, optimizes: bool) -> Job:
    graph = trimmed(file.fed, [*file.input_names, *tensors])
    lacks_nodes = not graph.needed(tensors) <= graph.ops.keys()
    if lacks_nodes:  # where only the training side of a branch is damaged, the rest still runs
        graph = file.inference.graph
    _refuse_untrusted(file, graph)
    return Job(graph, tensors, optimizes=optimizes)


# The SavedModel that a model was read from


def _run_source_folder(file: TensorFlowGraph, calls: Sequence[Feeds]) -> list[Results] | None:
    """All outputs, with the optimizer off. None where TensorFlow's loaders can't give them."""
    saved = file.source.saved_signature
    if saved is None or set(saved.inputs) != set(file.input_names):
        return None
    has_hidden_flag = any(flag.name not in saved.inputs for flag in file.inference.flags)
    if has_hidden_flag:  # a signature has no way to set it
        return None
    with suppress(NotLoadedError):  # such as for an unknown operator in another part of the file
        if saved.is_servable and not _risky_under_session_loader(file):
            return _serve_signature(file, saved, calls)
        if not saved.is_servable and not _risky_under_python_loader(file):
            return _call_signature(file, saved, calls, optimizes=False)
    return None


@cached
def _risky_under_session_loader(file: TensorFlowGraph) -> list[str]:
    return _risky_under_loader(file, with_objects=False)


@cached
def _risky_under_python_loader(file: TensorFlowGraph) -> list[str]:
    return _risky_under_loader(file, with_objects=True)


def _risky_under_loader(file: TensorFlowGraph, *, with_objects: bool) -> list[str]:
    saved = file.source.saved_signature
    if saved is None or file.source.is_trusted:
        return []
    return safety.risky(ops_run_by_loader(saved, with_objects=with_objects))


def _serve_signature(file: TensorFlowGraph, saved: SavedSignature, calls: Sequence[Feeds]) -> list[Results]:
    """In a session from the loader that TensorFlow Serving uses."""
    reset = None
    if saved.restore_op and has_writers(file.graph):
        reset = Setup([saved.restore_op], {saved.filename_tensor: path_array(saved.folder.path / CHECKPOINT)})
    plan = Plan(saved.folder.path, optimizes=False, tags=saved.tags, reset=reset)
    inputs = {name: end.tensor for name, end in saved.inputs.items()}
    outputs = {name: saved.outputs[name].tensor for name in file.output_names}
    return _run_session(plan, inputs, outputs, [{**file.optional_inputs, **feeds} for feeds in calls])


def _call_signature(
    file: TensorFlowGraph,
    saved: SavedSignature,
    calls: Sequence[Feeds],
    *,
    optimizes: bool,
    resets: bool = True,
) -> list[Results]:
    """Through `tf.saved_model.load`."""
    keys = {name: end.key for name, end in saved.inputs.items()}
    keyed_calls = [_renamed({**file.optional_inputs, **feeds}, keys) for feeds in calls]
    results = signatures.call(
        saved.folder.path,
        saved.tags,
        saved.name,
        keyed_calls,
        optimizes=optimizes,
        lifetime=_lifetime(file, resets=resets),
    )
    names = {end.key: name for name, end in saved.outputs.items()}
    return [_renamed(result, names) for result in results]


def _lifetime(file: TensorFlowGraph, *, resets: bool) -> Lifetime:
    if has_writers(file.graph):
        return "one call" if resets else "these calls"
    # Other files may hold state that is no variable, such as a table or a seeded generator.
    is_converted = bool(file.source.needs)
    return "kept" if is_converted and file.size <= KEPT_MODEL_BYTES else "these calls"


def _renamed(arrays: Mapping[str, Array], names: Mapping[str, str]) -> dict[str, Array]:
    return {names.get(name, name): array for name, array in arrays.items()}


def _run_session(
    plan: Plan, inputs: Mapping[str, str], outputs: Mapping[str, str], calls: Sequence[Feeds]
) -> list[Results]:
    """`inputs` and `outputs` give the file's tensor for each of the model's names."""
    fed_calls = [{tensor: feeds[name] for name, tensor in inputs.items() if name in feeds} for feeds in calls]
    # A session can't fetch a tensor that it is fed.
    fetches = [tensor for tensor in outputs.values() if tensor not in inputs.values()]
    results = []
    for fed, arrays in zip(fed_calls, sessions.run(plan, fed_calls, fetches), strict=True):
        tensors = fed | dict(zip(fetches, arrays, strict=True))
        results.append({name: tensors[tensor] for name, tensor in outputs.items()})
    return results


# What `save` writes for any other model


@cached
def _graph_as_saved(file: TensorFlowGraph) -> Graph:
    return saving.as_saved(file.graph, file.inputs, file.outputs)


def _is_saved_as_graph_file(file: TensorFlowGraph) -> bool:
    """Whether it came without a signature, and a GraphDef can hold its weights, its tables and its names."""
    if file.source.kind == "SavedModel" or file.source.other_signatures or file.source.whole:
        return False
    graph = _graph_as_saved(file)
    needs_setup = saving.valued_variables(graph) or table_fillers(graph, graph.ops)
    spelling = Spelling(graph)
    keeps_names = all(spelling.input(name) == name for name in file.ends)
    return keeps_names and not needs_setup and fits_in_proto(graph)


@cached
def _saved_graph_file(file: TensorFlowGraph) -> Blob:
    blob = Blob(".pb")
    file.save(blob.path)
    return blob


def _run_graph_file(file: TensorFlowGraph, calls: Sequence[Feeds]) -> list[Results]:
    graph = _graph_as_saved(file)
    spelling = Spelling(graph)
    flags = [flag.name for flag in file.inference.flags if graph.has(flag.name)]
    inputs = {name: spelling.tensor(name) for name in (*file.input_names, *flags)}
    outputs = {name: spelling.tensor(name) for name in file.output_names}
    plan = Plan(_saved_graph_file(file).path, optimizes=True)
    return _run_session(plan, inputs, outputs, [_with_flags(file, feeds) for feeds in calls])


@cached
def _saved_folder(file: TensorFlowGraph) -> Blob:
    PACKAGE_WORKER.start()
    folder = Blob()
    file.save(folder.path)
    return folder


@cached
def _newly_saved_signature(file: TensorFlowGraph) -> SavedSignature:
    whole = file.source.whole or file
    folder = _saved_folder(whole)
    spelling = Spelling(_graph_as_saved(file))
    inputs = {name: SignatureEnd(name, spelling.tensor(name)) for name in file.input_names}
    outputs = {name: SignatureEnd(name, spelling.tensor(name)) for name in file.output_names}
    signature = file.source.signature_name if whole.source.other_signatures else DEFAULT_SIGNATURE
    return SavedSignature(folder, TAGS, signature, inputs, outputs)

"""Prepares a Graph for the session worker, and runs it there."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nbconvert_kit.core.blobs import Blob, append
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.formats.tensorflow import saver
from nbconvert_kit.formats.tensorflow.plan import MappedWeight, Plan, Setup
from nbconvert_kit.formats.tensorflow.repair.variables import has_writers, reading_values
from nbconvert_kit.formats.tensorflow.rewiring import fresh_scope, table_fillers
from nbconvert_kit.formats.tensorflow.serializing import Spelling, serialized, stored_bytes
from nbconvert_kit.formats.tensorflow.workers import SESSION_WORKER
from nbconvert_kit.hub.tensorflow.attributes import is_large
from nbconvert_kit.hub.tensorflow.graph import VARIABLES, Graph, Op, constant, identity, placeholder
from nbconvert_kit.hub.tensorflow.op_signatures import dtype_of
from nbconvert_kit.hub.tensorflow.stored import Shard, Stored, Weight

if TYPE_CHECKING:
    from nbconvert_kit.formats.tensorflow.worker import sessions
else:
    sessions = SESSION_WORKER.module("formats.tensorflow.worker.sessions")

_OPTIMIZED_BYTES = 5 * 10**8
"""Up to this much, the optimizer sees constants as constants. That takes several copies of them."""


class Job:
    """The graph with its weights left in their files, and with a setup that restores its variables."""

    def __init__(self, graph: Graph, fetches: Sequence[str], *, optimizes: bool) -> None:
        graph = reading_values(graph)
        scope = fresh_scope("run", graph)
        self._weights = weights = _WeightSources(scope)

        # A tensor can't be both fed and fetched, and a copy of it can.
        copies = {
            tensor: identity(f"{scope}/fetch_{index}", tensor, dtype_of(graph, tensor))
            for index, tensor in enumerate(fetches)
        }
        if not optimizes or stored_bytes(graph) > _OPTIMIZED_BYTES:
            for op in graph.of_kind({"Const"}):
                if not op.controls and not _stays_in_graph(op.weight):
                    weights.add(op.name, op.weight)
        assignments = []
        for index, variable in enumerate(graph.of_kind(VARIABLES)):
            if variable.weight is not None:
                name = f"{scope}/value_{index}"
                weights.add(name, variable.weight)
                assignments.append(saver.assignment(f"{name}/assign", variable, name))

        self._graph = graph.changed([*copies.values(), *weights.ops(), *assignments])
        self._spelling = spelling = Spelling(self._graph)
        self._file = Blob.holding(serialized(self._graph))
        self._fetches = {tensor: spelling.tensor(op.name) for tensor, op in copies.items()}
        variables = Setup([spelling.op(op.name) for op in assignments], {})
        tables = Setup([spelling.op(name) for name in table_fillers(graph, graph.ops)], {})
        self._plan = Plan(
            self._file.path,
            optimizes=optimizes,
            weights={spelling.tensor(name): weight for name, weight in weights.mapped.items()},
            setups=[setup for setup in (variables, tables) if setup.targets],
            reset=variables if assignments and has_writers(graph) else None,
        )

    def run(self, calls: Sequence[Feeds]) -> list[Results]:
        spelled = [self._spelled(feeds) for feeds in calls]
        results = sessions.run(self._plan, spelled, list(self._fetches.values()))
        return [dict(zip(self._fetches, arrays, strict=True)) for arrays in results]

    def latency(self, feeds: Feeds) -> float:
        return sessions.latency(self._plan, self._spelled(feeds), list(self._fetches.values()))

    def _spelled(self, feeds: Feeds) -> Feeds:
        return {self._spelling.tensor(name): feeds[name] for name in feeds if name in self._graph.ops}


class _WeightSources:
    """Gives each weight to TensorFlow in the cheapest way: in the graph, fed from its file, or restored."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self._ops: list[Op] = []
        self._checkpoints: dict[Shard, dict[str, Stored]] = defaultdict(dict)
        self._spill = Shard(Blob())
        self.mapped: dict[str, MappedWeight] = {}

    def add(self, name: str, value: Weight) -> None:
        """Make the tensor `name` hold the value."""
        if _stays_in_graph(value):
            self._ops.append(constant(name, value))
            return
        if not isinstance(value, Stored):
            with self._spill.path.open("ab") as file:
                value = Stored(self._spill, append(file, value), value.dtype, value.shape)
        if value.key is None:
            value.verify()
            self.mapped[name] = MappedWeight(value.shard.path, value.offset, value.dtype, value.shape)
            self._ops.append(placeholder(name, value.dtype, value.shape))
        else:  # TensorFlow reads a checkpoint itself, which also tests our reading
            self._checkpoints[value.shard][name] = value

    def ops(self) -> list[Op]:
        ops = list(self._ops)
        for number, (shard, tensors) in enumerate(self._checkpoints.items()):
            name = f"{self._scope}/restore_{number}"
            prefix = shard.path.with_name(shard.path.name.rpartition(".data-")[0])
            dtypes = {str(value.key): value.dtype for value in tensors.values()}
            ops.append(constant(f"{name}/prefix", saver.path_array(prefix)))
            ops += saver.restore_ops(name, f"{name}/prefix", dtypes)
            restored = {key: ops[-1].output(index) for index, key in enumerate(dtypes)}
            for tensor, value in tensors.items():
                ops.append(identity(tensor, restored[str(value.key)], value.dtype))
        return ops


def _stays_in_graph(value: Weight) -> bool:
    if isinstance(value, Stored):
        return value.nbytes == 0  # an empty range of a file can't be mapped
    return not is_large(value)


def write_checkpoint(values: Mapping[str, Weight], prefix: Path) -> None:
    """With TensorFlow's own writer. `values` are by key."""
    sources = {key: constant(f"value_{index}", value) for index, (key, value) in enumerate(values.items())}
    ops = [
        constant("prefix", saver.path_array(prefix)),
        *sources.values(),
        *saver.save_ops("saved", "prefix", sources),
    ]
    Job(Graph({op.name: op for op in ops}), ["saved"], optimizes=False).run([{}])

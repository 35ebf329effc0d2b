"""Prepares a graph for the TensorFlow worker."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nbconvert_kit.core.blob import Blob
from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.formats.tensorflow.dtypes import STRING
from nbconvert_kit.formats.tensorflow.graph import (
    SAVED_VALUE,
    VARIABLES,
    Graph,
    Op,
    Stored,
    constant,
    fresh,
    identity,
    placeholder,
)
from nbconvert_kit.formats.tensorflow.repair.variables import is_writer, reading_values
from nbconvert_kit.formats.tensorflow.serializing import Spelling, serialized
from nbconvert_kit.formats.tensorflow.signatures import dtype_of
from nbconvert_kit.formats.tensorflow.surgery import table_fillers
from nbconvert_kit.worker import Worker

WORKER = Worker(
    "TensorFlow",
    "formats.tensorflow.runtime",
    {"KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": "0", "TF_CPP_MIN_LOG_LEVEL": "2"},
)


class Job:
    """The graph with its weights left in their files, and with a setup that restores its variables."""

    def __init__(self, graph: Graph, fetches: Sequence[str], *, optimizes: bool) -> None:
        graph = reading_values(graph)
        self._prefix = fresh("run", {name.partition("/")[0] for name in graph.ops})
        self._mapped: dict[str, Stored] = {}
        self._restored: dict[str, list[tuple[str, Stored]]] = defaultdict(list)
        # A tensor can't be both fed and fetched, and a copy of it can.
        copies = [identity(f"{self._prefix}/fetch_{i}", t, dtype_of(graph, t)) for i, t in enumerate(fetches)]
        ops = [*copies, *self._weights(graph), *(setup := list(self._setup(graph)))]
        self._graph = whole = graph.changed([*ops, *self._restores()])
        self._spelling = spelling = Spelling(whole)
        self._file = Blob.holding(serialized(whole))
        self._fetches = [spelling.tensor(op.name) for op in copies]
        self._plan = {
            "graph": self._file.path,
            "weights": {
                spelling.tensor(n): (s.shard.path, s.offset, s.dtype, s.shape)
                for n, s in self._mapped.items()
            },
            "variables": [spelling.op(op.name) for op in setup if is_writer(op)],
            "tables": [spelling.op(name) for name in table_fillers(graph, set(graph.ops))],
            "optimizes": optimizes,
            "changes_state": any(map(is_writer, graph.all_ops())),
        }

    def run(self, samples: Sequence[Feeds]) -> list[list[Array]]:
        feeds = [self._feeds(sample) for sample in samples]
        return list(WORKER.call("formats.tensorflow.runtime:run", feeds, self._fetches, **self._plan))

    def latency(self, sample: Feeds) -> float:
        return float(
            WORKER.call(
                "formats.tensorflow.runtime:latency", self._feeds(sample), self._fetches, **self._plan
            )
        )

    def _feeds(self, sample: Feeds) -> Feeds:
        known = (name for name in sample if name in self._graph.ops)
        return {self._spelling.tensor(name): sample[name] for name in known}

    def _weights(self, graph: Graph) -> Iterator[Op]:
        for op in graph.of_kind({"Const"}):
            if isinstance(op.attrs["value"], Stored) and not op.controls:
                yield from self._source(op.name, op.attrs["value"])

    def _setup(self, graph: Graph) -> Iterator[Op]:
        for index, op in enumerate(op for op in graph.of_kind(VARIABLES) if SAVED_VALUE in op.attrs):
            name, value = f"{self._prefix}/value_{index}", op.attrs[SAVED_VALUE]
            yield from self._source(name, value)
            kind, key = ("AssignVariableOp", "dtype") if op.kind == "VarHandleOp" else ("Assign", "T")
            yield Op(f"{name}/assign", kind, (op.name, name), {key: value.dtype})

    def _source(self, name: str, value: Any) -> Iterator[Op]:
        if not isinstance(value, Stored) or not value.nbytes:
            yield constant(name, value)
        elif value.key is None:
            self._mapped[name] = value
            yield placeholder(name, value.dtype, value.shape)
        else:  # TensorFlow reads a checkpoint itself, which also tests our reading and the checksums
            self._restored[str(value.shard.path).rpartition(".data-")[0]].append((name, value))

    def _restores(self) -> Iterator[Op]:
        for number, (prefix, entries) in enumerate(self._restored.items()):
            name = f"{self._prefix}/restore_{number}"
            texts = (prefix.encode(), [str(value.key).encode() for _, value in entries], [b""] * len(entries))
            arguments = [
                constant(f"{name}/argument_{i}", np.array(text, STRING)) for i, text in enumerate(texts)
            ]
            dtypes = [value.dtype for _, value in entries]
            yield from arguments
            yield (restore := Op(name, "RestoreV2", tuple(op.name for op in arguments), {"dtypes": dtypes}))
            yield from (identity(t, restore.output(i), value.dtype) for i, (t, value) in enumerate(entries))

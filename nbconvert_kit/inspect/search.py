"""Finds nodes, with what feeds them and what they feed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from nbconvert_kit.core.arguments import as_list
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.shown import Shown
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.text import counted, listed, table

if TYPE_CHECKING:
    import pandas as pd

ROWS_SHOWN = 25
COLUMNS = ("name", "op", "outputs", "fed by", "feeds")


@dataclass(frozen=True)
class Match:
    node: Node
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    fed_by: tuple[Node, ...]
    feeds: tuple[Node, ...]

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self.node.attributes

    @property
    def row(self) -> tuple[str, ...]:
        """Text for `COLUMNS`. A model's input or weight, which no node makes, stands under its own name."""
        made = {name for node in self.fed_by for name in node.outputs}
        sources = [node.name for node in self.fed_by]
        sources += [spec.name for spec in self.inputs if spec.name not in made]
        types = listed((spec.type_text for spec in self.outputs), 3)
        return self.name, self.op, types, listed(sources, 3), listed((node.name for node in self.feeds), 3)

    def __repr__(self) -> str:
        return table(zip(COLUMNS, self.row, strict=True))


class Matches(tuple[Match, ...], Shown):
    """The nodes that `Model.find` found, in the graph's order."""

    def to_pandas(self) -> pd.DataFrame:
        import pandas as pd

        rows = []
        for match in self:
            output_types = match.row[COLUMNS.index("outputs")]
            fed_by = [node.name for node in match.fed_by]
            feeds = [node.name for node in match.feeds]
            rows.append((match.name, match.op, output_types, fed_by, feeds))
        return pd.DataFrame(rows, columns=[column.replace(" ", "_") for column in COLUMNS])

    def __repr__(self) -> str:
        if not self:
            return "No node matches."
        more = f", the first {ROWS_SHOWN} shown" if len(self) > ROWS_SHOWN else ""
        rows = table([COLUMNS, *(match.row for match in self[:ROWS_SHOWN])], indent=2)
        return f"{counted(len(self), 'node')}{more}\n{rows}"


def find(outline: Outline, op: str | Iterable[str] | None, name: str | None) -> Matches:
    """`op` is one operator or several. `name` is part of a node's or its output's name, or a `*` pattern."""
    kinds: list[object] = as_list(op)
    if not all(isinstance(text, str | None) for text in (*kinds, name)):
        raise ModelError("`find` takes text, as in find(op='Conv', name='block1'), or a list of operators.")
    nodes: Iterable[Node] = outline.nodes
    if op is not None:
        ops = {str(kind).lower() for kind in kinds}
        nodes = [node for node in nodes if node.op.lower() in ops]
    if name is not None:
        nodes = [node for node in nodes if is_named([node.name, *node.outputs], name)]
    return Matches(_match(node, outline) for node in nodes)


def is_named(names: Iterable[str], query: str) -> bool:
    """Whether one of the names holds the query or, if that has a `*`, matches it. Case doesn't count."""
    part = query.lower().removesuffix(":0")
    return any(part in name or ("*" in part and fnmatchcase(name, part)) for name in map(str.lower, names))


def _match(node: Node, outline: Outline) -> Match:
    fed_by = (outline.producers[name] for name in node.inputs if name and name in outline.producers)
    feeds = (reader for name in node.outputs if name for reader in outline.consumers.get(name, ()))
    return Match(
        node, outline.specs(node.inputs), outline.specs(node.outputs), _distinct(fed_by), _distinct(feeds)
    )


def _distinct(nodes: Iterable[Node]) -> tuple[Node, ...]:
    return tuple({id(node): node for node in nodes}.values())

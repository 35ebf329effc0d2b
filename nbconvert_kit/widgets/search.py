"""The workbench's search, which keeps operators, names, inputs and weights apart."""

from dataclasses import dataclass

from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.text import counted
from nbconvert_kit.inspect.search import is_named


@dataclass(frozen=True)
class Hits:
    """One kind of result. `kinds` has, for each name, its operator or its type."""

    title: str
    kinds: dict[str, str]


def search(file: ModelFile, query: str) -> list[Hits]:
    outline = file.outline
    of_operator = {node.name: node.op for node in outline.nodes if node.op.lower() == query.lower()}
    ends = {spec.name: spec.type_text for spec in file.inputs + file.outputs if is_named([spec.name], query)}
    stored = outline.specs(sorted(name for name in outline.weights if is_named([name], query)))
    weights = {spec.name: spec.type_text for spec in stored}
    others = [node for node in outline.nodes if node.name not in weights]
    named = {node.name: node.op for node in others if is_named([node.name, *node.outputs], query)}
    found = (
        Hits(f"{counted(len(of_operator), 'node')} of this operator", of_operator),
        Hits(counted(len(ends), "input or output", "inputs and outputs"), ends),
        Hits(f"{counted(len(named), 'node')} with this in the name", named),
        Hits(counted(len(weights), "weight"), weights),
    )
    return [hits for hits in found if hits.kinds]

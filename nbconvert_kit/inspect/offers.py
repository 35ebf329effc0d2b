"""The hand edits that apply to a part of a model, as forms to fill in."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nbconvert_kit.core import edits
from nbconvert_kit.core.arguments import check_type
from nbconvert_kit.core.code import literal
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.findings import Fix
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.names import resolve
from nbconvert_kit.core.outline import Node
from nbconvert_kit.core.softmax import AddSoftmax
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.formats import registry
from nbconvert_kit.inspect.literals import NOT_A_LITERAL, parse_literal

if TYPE_CHECKING:
    from nbconvert_kit.api.model import Model

DTYPES = ("float32", "float16", "float64", "uint8", "int8", "int32", "int64", "bool")


@dataclass(frozen=True)
class Field:
    """One argument of an edit, as text in a form. `read` turns that into its value."""

    name: str
    default: str = ""
    choices: tuple[str, ...] = ()
    read: Callable[[str], object] = parse_literal
    hint: str = ""
    """What an empty field shows."""

    def parse(self, text: str) -> object:
        try:
            return self.read(text)
        except NOT_A_LITERAL:
            raise ModelError(
                f"{self.name}: {text!r} is no Python literal. Write it like 0.5, True, 'text' or [1, None]."
            ) from None


@dataclass(frozen=True)
class Offer:
    """An edit with the arguments that are `known` already, and `fields` for the rest."""

    title: str
    edit: type[edits.Edit]
    known: Mapping[str, object] = field(default_factory=dict)
    fields: tuple[Field, ...] = ()

    def make(self, **texts: str) -> Fix:
        """The fix for what was typed into the fields."""
        values = {entry.name: entry.parse(texts.get(entry.name, entry.default)) for entry in self.fields}
        return self.edit(**self.known, **values)


def offers(model: "Model", name: str | None = None) -> list[Offer]:
    """For the node, input, output or weight of this name or, with none, for the whole model."""
    file = getattr(model, "file", None)
    if not isinstance(file, ModelFile):
        raise ModelError(f"`offers` takes a Model, not a {type(model).__name__}. Use `nk.load` first.")
    check_type("name", name, str | None)
    if registry.FORMATS[file.format].editor is None:
        return []
    found = _for_model(file) if name is None else _for_name(file, name)
    return [offer for offer in found if _is_possible(offer, file)]


def _is_possible(offer: Offer, file: ModelFile) -> bool:
    if offer.edit in (edits.Cut, edits.SetShape):
        return True
    return hasattr(registry.editor(file), offer.edit.public_name())


def _for_model(file: ModelFile) -> Iterator[Offer]:
    ends = {"inputs": file.inputs, "outputs": file.outputs}
    fields = tuple(Field(side, literal([spec.name for spec in specs])) for side, specs in ends.items())
    yield Offer("Cut", edits.Cut, {}, fields)
    yield Offer("Reorder", edits.Reorder, {}, fields)
    names = tuple(_user_functions())
    if names:
        yield Offer("Apply a function", edits.Apply, {}, (Field("function", names[-1], names, _function),))


def _user_functions() -> dict[str, object]:
    """Those that the notebook defines."""
    functions: dict[str, object] = {}
    for name, value in list(vars(sys.modules["__main__"]).items()):
        if inspect.isfunction(value) and value.__module__ == "__main__" and not name.startswith("_"):
            functions[name] = value
    return functions


def _function(name: str) -> object:
    functions = _user_functions()
    return functions[resolve(name, functions, "function")]


def _literal_or_file(text: str) -> object:
    return text.strip() if text.strip().lower().endswith(".npy") else parse_literal(text)


def _for_name(file: ModelFile, name: str) -> Iterator[Offer]:
    outline = file.outline
    node = next((node for node in outline.nodes if node.name == name), outline.producers.get(name))
    tensors = {name, *(node.outputs if node else ())}
    inputs = [spec for spec in file.inputs if spec.name in tensors]
    for spec in inputs:
        yield from _for_input(spec)
    for spec in file.inputs + file.outputs:
        if spec.name in tensors:
            yield from _for_input_or_output(spec)
    for spec in file.outputs:
        if spec.name in tensors and spec.dtype is not None and spec.dtype.kind == "f":
            yield Offer("Add a softmax", AddSoftmax, {"name": spec.name})
    if node and not inputs:
        yield from _for_node(node)
    nearby = (*sorted(tensors), *(node.inputs if node else ()))
    weights = tuple(tensor for tensor in nearby if tensor in outline.weights)
    if weights:
        fields = Field("name", weights[0], weights, read=str), Field("value", "0.0", read=_literal_or_file)
        yield Offer("Set a weight", edits.SetWeight, {}, fields)


def _for_input_or_output(spec: TensorSpec) -> Iterator[Offer]:
    yield Offer("Rename", edits.Rename, {"old": spec.name}, (Field("new", spec.name, read=str),))
    choices = tuple(dict.fromkeys((*DTYPES, str(spec.dtype))))
    dtype = Field("dtype", str(spec.dtype), choices, read=str)
    yield Offer("Change the dtype", edits.SetDtype, {"name": spec.name}, (dtype,))


def _for_input(spec: TensorSpec) -> Iterator[Offer]:
    known = {"name": spec.name}
    yield Offer("Set the shape", edits.SetShape, known, (Field("shape", literal(list(spec.shape or ()))),))
    yield Offer(
        "Bind to a value", edits.Bind, known, (Field("value", "False" if spec.dtype == bool else "0"),)
    )
    if spec.dtype is not None and spec.dtype.kind == "f":
        fields = (
            Field("mean", "0.0"),
            Field("scale", "1.0"),
            Field("reverse_channels", "False", ("False", "True")),
            Field("dtype", spec.dtype.name, DTYPES[:4], read=str),
            Field("channel_axis", "None"),
        )
        yield Offer("Build preprocessing in", edits.Preprocess, known, fields)


def _for_node(node: Node) -> Iterator[Offer]:
    if node.inside is None and node.outputs:
        yield Offer("End the graph here", edits.Cut, {"outputs": [node.outputs[0]]})
        yield Offer("Start the graph here", edits.Cut, {"inputs": [node.outputs[0]]})
    known = {"node": node.name}
    yield Offer("Remove", edits.RemoveNode, known)
    yield Offer(
        "Replace", edits.ReplaceNode, known, (Field("op", node.op, read=str), Field("attributes", "{}"))
    )
    key, value = next(iter(node.attributes.items()), ("", None))
    fields = Field("name", key, read=str), Field("value", literal(value))
    yield Offer("Set an attribute", edits.SetAttribute, known, fields)

"""Adds nodes and constants to one graph of a model that is being rewritten."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from nbconvert_kit.core.specs import Array
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.hub.proto import GraphProto, NodeProto
from nbconvert_kit.hub.topology import prune, refill
from nbconvert_kit.hub.values import AttributeValue, attribute_of
from nbconvert_kit.hub.weights import WeightWriter
from nbconvert_kit.quantize.choices import Choices, Operand
from nbconvert_kit.quantize.onnx.facts import Facts, layer_name
from nbconvert_kit.quantize.plans import Plan
from nbconvert_kit.quantize.ports import IntegerPort
from nbconvert_kit.quantize.weight import Weight


@dataclass
class Job:
    """What the rewriters of a model's graphs share."""

    facts: Facts
    plan: Plan
    choices: Choices
    ports: Mapping[str, IntegerPort]
    for_tensorrt: bool
    names: Names
    weights: WeightWriter = field(default_factory=WeightWriter)
    held_tensors: dict[str, str] = field(default_factory=dict)
    """The source's tensor that each new tensor holds, where their names differ."""


class Emitter:
    def __init__(self, graph: GraphProto, job: Job, outer: Emitter | None) -> None:
        self.graph = graph
        self.job = job
        self.nodes: list[NodeProto] = []
        self._constants = job.facts.weights(graph)
        own = dict.fromkeys(self._constants, self)
        self._owners: ChainMap[str, Emitter] = outer._owners.new_child(own) if outer else ChainMap(own)
        """The graph that defines each constant: its other forms go there too, to be stored once."""
        self._made: dict[Hashable, str] = {}
        self._stored_arrays: list[Array] = []  # they are told apart by identity, so they must stay alive
        self._chosen: dict[int, str] = {}
        """The name of each array among `choices.values`, by its identity."""

    def finish(self) -> None:
        refill(self.graph.node, self.nodes)
        used = prune(self.graph)
        for name in self._chosen.values():
            if name in used:
                self.graph.initializer.append(self.job.weights.tensor(name, self.weight(name).values))

    def take_chosen_values(self, node: NodeProto) -> None:
        for position, name in enumerate(node.input):
            values = self.job.choices.values.get(Operand(layer_name(node), position))
            if values is None:
                continue
            if id(values) not in self._chosen:
                chosen = self._chosen[id(values)] = self.job.names.claim(f"{name}/chosen")
                self._constants[chosen] = Weight(values)
                self._owners[chosen] = self
            node.input[position] = self._chosen[id(values)]

    def is_weight(self, name: str) -> bool:
        return name in self._owners

    def is_float(self, name: str) -> bool:
        return self.is_weight(name) or self.job.facts.is_float(name)

    def weight(self, name: str) -> Weight:
        return self._owners[name]._constants[name]

    def owner(self, name: str) -> Emitter:
        return self._owners[name]

    def add(
        self,
        op: str,
        *inputs: str | Array,
        outputs: Sequence[str] = (),
        domain: str | None = None,
        **attributes: AttributeValue,
    ) -> str:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        title = self.job.names.fresh(f"{(outputs or names)[0]}/{op}")
        node = NodeProto(op_type=op, domain=domain, name=title, input=names, output=outputs or [title])
        node.attribute.extend(attribute_of(key, value) for key, value in attributes.items())
        self.nodes.append(node)
        return node.output[0]

    def constant(self, value: Array, name: str = "constant") -> str:
        name = self.job.names.claim(name)
        self.graph.initializer.append(self.job.weights.tensor(name, value))
        return name

    def once(self, key: Hashable, make: Callable[[], str]) -> str:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def stored_form(self, name: str, content: Array, convert: Callable[[Array], Array] | None = None) -> str:
        """Store `content`, which is the weight `name` in fewer bytes, or what `convert` makes of it."""
        owner = self._owners[name]
        owner._stored_arrays.append(content)

        def store() -> str:
            value = convert(content) if convert else content
            return owner.constant(value, f"{name}/{value.dtype}")

        return owner.once((id(content), convert), store)

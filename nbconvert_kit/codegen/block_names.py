"""Names blocks and what they hold: after the source's scopes where it has any, or else after what they do."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from nbconvert_kit.codegen.expressions import Member
from nbconvert_kit.codegen.names import (
    Namespace,
    Path,
    common_scope,
    identifier,
    relative,
    shared_by,
    short_names,
)
from nbconvert_kit.codegen.statements import (
    Alias,
    Assignment,
    Block,
    Call,
    Child,
    Repeat,
    is_sum,
    members_among,
)
from nbconvert_kit.codegen.structure import Definition, Instance

_VAGUE = re.compile(r".{0,2}|(layer|block|stage|model|net|module|feature|unit|sequential|encoder|decoder)s?")
_LAYER_KIND = re.compile(r"(conv|dense|linear|fc)(\dd)?(_?\d+)?")
_ACTIVATIONS = {"Clip": "relu", "LeakyRelu": "relu", "SiLU": "silu", "Gelu": "gelu", "HardSwish": "hardswish"}
_SHORTEST_BLOCK = 4
"""A block with fewer statements is named by listing them."""


def titles(network: Block, definitions: Mapping[Block, Definition]) -> dict[Block, str]:
    """In snake case, and each of at least two words, so that none is the name of a module or a helper."""
    namespace = Namespace()
    blocks = (block for block in definitions if block is not network)
    return {
        block: namespace.claim(_by_scope(block, definitions[block]) or _by_content(block)) for block in blocks
    }


def _scope_of(block: Block, instance: Instance) -> Path:
    return common_scope(_source_paths(members_among(block.leaves), instance))


def _source_paths(members: Sequence[Member], instance: Instance) -> list[Path]:
    return [member.path for member in members_among([instance[member] for member in members])]


def _by_scope(block: Block, definition: Definition) -> str | None:
    """If the repeats are called `fire_2`, `fire_3` and so on, it is a "fire_block"."""
    scopes = {_scope_of(block, instance) for instance in definition.instances}
    if len(scopes) < 2:
        return None
    words = {re.sub(r"[\d_]+$", "", scope[-1]) if scope else "" for scope in scopes}
    word, *others = words
    says_little = _VAGUE.fullmatch(word) or _LAYER_KIND.fullmatch(word)
    if others or says_little or not re.fullmatch(r"[a-z_]{,24}", word):
        return None
    return f"{word.removesuffix('s').removesuffix('_block')}_block"


def _by_content(block: Block) -> str:
    steps = [statement for statement in block.walk() if isinstance(statement, Assignment)]
    ops = [step.op for step in steps]
    members = members_among(block.leaves)
    kinds = [member.kind for member in members]
    variants = [member.variant for member in members if member.kind == "conv"]
    is_residual = any(is_sum(step) and len(step.reads) == 2 for step in steps)
    if any(isinstance(statement, Repeat) for statement in block.body):
        return "network_stage"
    if ops[:1] == ["ReduceMean"] and "Mul" in ops and len(members) == 2:
        return "squeeze_excitation"
    if "Attention" in ops:
        return "transformer_layer"
    ends_in_activation = bool(ops) and ops[-1] in _ACTIVATIONS
    if len(block.body) < _SHORTEST_BLOCK and kinds and ends_in_activation:
        return "_".join([*dict.fromkeys(kinds), _ACTIVATIONS[ops[-1]]])
    if is_residual and variants[:2] == ["pointwise", "depthwise"]:
        return "inverted_residual"
    if is_residual and variants[:3] == ["pointwise", "full", "pointwise"]:
        return "bottleneck_block"
    if is_residual and kinds:
        return "residual_block"
    if "depthwise" in variants:
        return "separable_block"
    return f"{kinds[0]}_block" if kinds else "repeated_step"


def child_names(block: Block, definition: Definition, titles: Mapping[Block, str]) -> dict[Child, str]:
    """The name of each member, call and loop."""
    children = _children(block)
    scopes = [_scope_of(block, instance) for instance in definition.instances]
    if block not in titles and sum(bool(member.path) for member in members_among(block.leaves)) < 2:
        scopes = [()]  # the only layer that has a name in a network keeps it
    repeats = list(zip(definition.instances, scopes, strict=True))
    paths = [shared_by([_path_of(child, *repeat) for repeat in repeats]) for child in children]
    names = short_names(paths, [_kind_of(child, titles) for child in children])

    pairs = zip(children, names, strict=True)
    found = _numbered({child: _plural(name) if isinstance(child, Repeat) else name for child, name in pairs})

    # Keras joins the names of nested layers with `_`, so no name may begin with that of a block.
    stems: set[str] = set()
    for name in found.values():
        stems.update(name[: joint.start()] for joint in re.finditer("_", name))
    for child, name in found.items():
        is_stem = not isinstance(child, Member) and name in stems
        found[child] = definition.namespace.claim(f"{name}_main" if is_stem else name)
    return found


def _children(block: Block) -> list[Child]:
    children: list[Child] = []
    for statement in block.walk():
        if isinstance(statement, Call | Repeat):
            children.append(statement)
        elif isinstance(statement, Assignment | Alias):
            children += members_among(statement.leaves)
    return list(dict.fromkeys(children))


def _path_of(child: Child, instance: Instance, scope: Path) -> Path:
    """What the source calls it within one repeat."""
    members = [child] if isinstance(child, Member) else members_among(child.leaves)
    paths = [relative(path, scope) for path in _source_paths(members, instance)]
    if isinstance(child, Member):
        return paths[0]
    path = common_scope(paths)
    # Where exporters number layers by their kind, as in `conv2d_7`, what those share names no scope.
    return () if path and _LAYER_KIND.fullmatch(path[-1]) else path


def _kind_of(child: Child, titles: Mapping[Block, str]) -> str:
    return child.kind if isinstance(child, Member) else titles[child.block]


def _plural(name: str) -> str:
    if re.search(r"(layer|block|stage|unit|residual)$", name):
        return f"{name}s"
    return name if name.endswith("s") else identifier(f"{name}_blocks", "blocks")


def _numbered(names: Mapping[Child, str]) -> dict[Child, str]:
    """Those that share a name become `conv1`, `conv2` and so on."""
    totals, seen = Counter(names.values()), Counter[str]()
    numbered = {}
    for child, name in names.items():
        seen[name] += 1
        separator = "_" if name[-1].isdecimal() else ""
        numbered[child] = f"{name}{separator}{seen[name]}" if totals[name] > 1 else name
    return numbered

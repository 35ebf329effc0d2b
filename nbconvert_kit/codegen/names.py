"""Identifiers, from whatever a model calls its layers. They hold ASCII letters, digits and `_` only."""

import itertools
import keyword
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from nbconvert_kit.lowering.graph import Node, Value

Path = tuple[str, ...]
"""A name, scope by scope: ("encoder", "layer_0", "query")."""

_LONGEST = 32
_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z0-9]+(?:D(?![a-z]))?")
_SHORTER = {"convolution": "conv", "normalization": "norm"}
_AUTOMATIC = re.compile(
    r"(onnx::|folded).*|(const|node_|val_)\w*|[A-Z][A-Za-z]+[_.]+\d+|[\d\W]*|\w\d*|.*__\d+", re.DOTALL
)
"""What exporters call a node or a weight when they don't keep its layer's name."""
_OPERATOR_ENDING = re.compile(
    r"(?<=.)(/(Tensordot|einsum|batchnorm|read|resource|folded(_bias)?|Transpose|convolution|depthwise|truediv|mul|add|ReadVariableOp"
    r"|Conv(2D|3D|Transpose)?|DepthwiseConv2dNative|Conv2DBackpropInput|MatMul|Gemm|BiasAdd|Relu6?|Reshape|Div"
    r"|Mul|Add(V2)?|FusedBatchNorm(V\d)?|(Batch|Layer)Normalization|LSTM|GRU|RNN|Const|Constant|Gather)"
    r"(_?\d+)?(_output_\d+)?)+(:0)?$|:0$"
)
_WEIGHT_ENDING = re.compile(r"[./_](\w*weights?|bias(es)?|\w*kernel|gamma|beta|embeddings|[wb]_?\d*)$", re.I)
_CONFUSING = ("l", "self", "super")


def snake_case(text: str) -> str:
    words = [word.lower() for word in _WORD.findall(text)]
    return "_".join(_SHORTER.get(word, word) for word in words)


def identifier(text: str, fallback: str) -> str:
    """Words that start with a digit move from its front to its end. `fallback` stands in if none is left."""
    name = snake_case(text)
    if len(name) > _LONGEST:
        name = name[-_LONGEST:].partition("_")[2]
    words = name.split("_")
    numbers = list(itertools.takewhile(lambda word: not word[:1].isalpha(), words))
    return "_".join([*(words[len(numbers) :] or [fallback]), *filter(None, numbers)])


class Namespace:
    """Hands out identifiers that are not yet in use."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*keyword.kwlist, *_CONFUSING, *taken}
        self._counts: Counter[str] = Counter()

    def claim(self, wanted: str, separator: str = "_") -> str:
        assert wanted.isascii() and wanted.isidentifier(), wanted
        name = wanted
        while name in self.taken:
            self._counts[wanted] += 1
            name = f"{wanted}{separator}{self._counts[wanted] + 1}"
        self.taken.add(name)
        return name


def _path(name: str) -> Path:
    scopes: list[str] = []
    for scope in filter(None, map(snake_case, re.split(r"[./]", name))):
        if scope.isdecimal() and scopes:
            scopes[-1] += f"_{scope}"
        else:
            scopes.append(scope)
    return tuple(scopes)


def _without_operator(name: str | None) -> str:
    """Empty for an automatic name. TFLite lists all the layers that it has fused, with the main one last."""
    name = _OPERATOR_ENDING.sub("", (name or "").rpartition(";")[2])
    return "" if _AUTOMATIC.fullmatch(name) else name


def weight_path(constant: Value) -> Path:
    """Empty if the source has no name for it."""
    return _path(re.sub(r"(\.weight|\.[wb]_\d+|/embeddings)$", "", _without_operator(constant.weight)))


def layer_path(node: Node) -> Path:
    """The name that a layer's weights share, or else its own. Empty if the source has none."""
    for value in node.inputs:
        name = _without_operator(None if value is None else value.weight)
        if _WEIGHT_ENDING.search(name):
            return _path(_WEIGHT_ENDING.sub("", name))
    return _path(_without_operator(node.name))


def common_start(sequences: Sequence[Sequence[str]]) -> Path:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))
    return tuple(column[0] for column in columns)


def common_scope(paths: Iterable[Path]) -> Path:
    """What all these names start with, down to the word. Empty paths don't count."""
    named = [path for path in paths if path]
    if len(named) == 1:
        return named[0][:-1] or named[0]
    scopes = common_start(named)
    following = [path[len(scopes)].split("_") if path[len(scopes) :] else [] for path in named]
    words = common_start(following)
    return (*scopes, "_".join(words)) if words else scopes


def relative(path: Path, scope: Path) -> Path:
    """A path without the scope that `common_scope` has found in it."""
    if not scope or len(path) < len(scope):
        return path
    rest = path[len(scope) - 1].removeprefix(scope[-1]).lstrip("_")
    return tuple(filter(None, (rest, *path[len(scope) :])))


def shared_by(paths: Sequence[Path]) -> Path:
    """What all the repeats of one layer are called, without what differs. Empty paths don't count."""
    shared = []
    for scopes in zip(*(reversed(path) for path in paths if path), strict=False):
        words = zip(*(scope.split("_") for scope in scopes), strict=False)
        shared.append("_".join(filter(None, map(_shared_word, words))))
    return tuple(filter(None, reversed(shared)))


def _shared_word(words: Sequence[str]) -> str:
    for forms in (set(words), {word.rstrip("0123456789") for word in words}):
        if len(forms) == 1:
            return forms.pop()
    return ""


def short_names(paths: Sequence[Path], fallbacks: Sequence[str]) -> list[str]:
    """For each path, the fewest scopes at its end that tell it from the others. They may still clash."""
    scopes: Counter[Path] = Counter()
    for path in paths:
        scopes.update(path[:length] for length in range(len(path)))
    options = [
        _shortenings(path, fallback, is_alone=scopes[path[:-1]] == 1)
        for path, fallback in zip(paths, fallbacks, strict=True)
    ]
    counts = Counter(itertools.chain(*map(set, options)))
    found = []
    for path, names in zip(paths, options, strict=True):
        # A path that others end in is told from them by having no more in front.
        fallback = names[-1] if len(path) <= 2 else names[1]
        found.append(next((name for name in names if counts[name] == 1), fallback))
    return found


def _shortenings(path: Path, fallback: str, *, is_alone: bool) -> list[str]:
    """What is alone in its scope may be called after that."""
    unnumbered = tuple(re.sub(r"_\d+$", "", scope) for scope in path[-1:])
    runs = [unnumbered, path[-1:], *([path[-2:-1]] if is_alone and path[1:] else [])]
    runs += [path[-count:] for count in range(2, len(path) + 1)]
    return [identifier("_".join(run), fallback) for run in runs]

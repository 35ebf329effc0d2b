"""What kind of work a node does, whatever its format calls it."""

import functools
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from nbconvert_kit.core.outline import Node, Outline

PRECISIONS = ("float32", "float16", "int8", "int4")
"""From fine to coarse."""

MOVES_VALUES = frozenset(
    {
        *("identity", "identityn", "cast", "reshape", "squeeze", "unsqueeze", "expanddims", "flatten"),
        *("transpose", "permute", "slice", "stridedslice", "slicebyindex", "split", "unpack", "expand"),
        *("tile", "concat", "concatenate", "concatenation", "pad", "readvariableop", "inputlayer"),
    }
)
ARITHMETIC = frozenset(
    {
        *("add", "biasadd", "sub", "subtract", "mul", "multiply", "div", "realdiv"),
        *("max", "maximum", "min", "minimum"),
    }
)
READS_SIZES_ONLY = frozenset({"shape", "size", "rank", "shapen"})
LOOKUPS = frozenset(
    {"gather", "resourcegather", "embedding", "embeddinglookup", "gatherelements", "gatheralongaxis"}
)
LOOPS = frozenset({"loop", "while", "statelesswhile", "whileloop", "loopcond"})
BRANCHES = frozenset({"if", "statelessif", "cond", "case", "statelesscase", "switch", "branch"})
CALLS_BODY = (
    LOOPS | BRANCHES - {"switch", "loopcond"} | {"scan", "partitionedcall", "statefulpartitionedcall"}
)
RECURRENT = frozenset({"lstm", "gru", "rnn", "simplernn", "bidirectional", "unidirectionalsequencelstm"})

SOFTMAXES = frozenset({"softmax", "logsoftmax"})
APPROXIMATED = (
    frozenset({"sigmoid", "logistic", "tanh", "erf", "gelu", "softplus", "silu", "swish"})
    | RECURRENT
    | {"yolo", "region"}  # Darknet's heads, which have sigmoids inside
)
"""Runtimes compute these to an absolute error, however small the result."""
SQUASHES = frozenset({"sigmoid", "logistic", "softmax", "tanh", "erf"})
SATURATES = SQUASHES | {"clip", "clipbyvalue", "relu6", "hardsigmoid", "sigmoidhard", "thresholdedrelu"}

EXACT_TESTS = frozenset({"equal", "notequal", "greaterorequal", "greaterequal", "lessorequal", "lessequal"})
COMPARES = EXACT_TESTS | {"greater", "less"}
ROUNDS_VALUES = frozenset({"floor", "ceil", "round", "rint", "sign", "quantizelinear", "quantize"})
PICKS = frozenset({"argmax", "argmin", "reduceargmax", "reduceargmin", "hardmax", "topk", "argsort"})
RANKS = PICKS | {"nonmaxsuppression", "nonmaximumsuppression", "combinednonmaxsuppression", "detectionoutput"}
DECIDES = COMPARES | ROUNDS_VALUES | RANKS | {"nonzero"}
"""A rounding error in what these read can change their result by any amount."""
ALWAYS_PASSES = PICKS | SQUASHES
"""Gates that do their whole work on any input, unlike a threshold that no sample may reach."""


@functools.cache
def _plain(op: str) -> str:
    return re.sub(r"v\d$", "", op.rpartition(".")[2].replace("_", "").lower())


def kind(node: Node) -> str:
    """`GatherV2`, `GATHER` and `gather` are all "gather"."""
    return _plain(node.op)


_FAMILIES = {
    "window": ("conv", "pool"),
    "product": ("matmul", "gemm", "dense", "fullyconnected", "linear", "innerproduct", "einsum"),
    "norm": ("norm",),
    "resize": ("resize", "upsampl"),
    "activation": (
        *("elu", "sigmoid", "logistic", "tanh", "swish", "silu", "mish", "clip", "softplus"),
        "activation",
    ),
    "softmax": ("softmax",),
    "mean": ("mean",),
}


def family(node: Node) -> str:
    """A coarse class of work, which converters keep even when they choose another operator."""
    return _family(kind(node))


@functools.cache
def _family(name: str) -> str:
    if name in MOVES_VALUES:
        return "move"
    if "bilinear" in name:  # which holds "linear"
        return "resize"
    for title, words in _FAMILIES.items():
        if any(word in name for word in words):
            return title
    return "arithmetic" if name in ARITHMETIC else name


def activates(node: Node) -> bool:
    """Whether the node is an activation, or has one fused into it."""
    fused = (str(value).lower() for key, value in node.attributes.items() if "activation" in key)
    return family(node) == "activation" or any(name not in ("none", "linear", "0") for name in fused)


def is_any(node: Node, kinds: frozenset[str]) -> bool:
    """Keras keeps an activation as an attribute of the layer before it."""
    return kind(node) in kinds or str(node.attributes.get("activation")) in kinds


def has_any(outline: Outline, kinds: frozenset[str]) -> bool:
    return any(is_any(node, kinds) for node in outline.nodes)


def readers(
    outline: Outline, tensors: str | Sequence[str], through: Callable[[Node], bool]
) -> Iterator[tuple[Node, str]]:
    """Each node that reads these tensors, or what `through` nodes make of them, and the name it reads."""
    pending = deque([tensors] if isinstance(tensors, str) else tensors)
    seen = set(pending)
    while pending:
        name = pending.popleft()
        for node in outline.consumers.get(name, ()):
            yield node, name
            if through(node):
                fresh = [output for output in node.outputs if output and output not in seen]
                pending.extend(fresh)
                seen.update(fresh)


def source_of(outline: Outline, tensor: str, through: frozenset[str] = MOVES_VALUES) -> str:
    """The tensor whose values `tensor` merely passes on."""
    seen = set()
    while tensor not in outline.weights and tensor not in seen:
        seen.add(tensor)
        node = outline.producers.get(tensor)
        if node is None or not node.inputs or kind(node) not in through:
            break
        tensor = node.inputs[0]
    return tensor


def coarsest(*precisions: str) -> str:
    """A name such as "int8-weights" counts as its type, and any other narrow type as int8."""
    types = [name.partition("-")[0] for name in precisions]
    return max((name if name in PRECISIONS else "int8" for name in types), key=PRECISIONS.index)

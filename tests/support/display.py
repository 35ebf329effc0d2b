"""Small models and readers for the tests of what users see."""

import base64
import gzip
import json
import re
from html.parser import HTMLParser

import numpy as np
from onnx import TensorProto, helper, numpy_helper

HOSTILE = (
    "<img src=x onerror=alert(1)>",
    'it\'s "quoted"',
    "$x^{ and $y",
    "two\nlines",
    "</script><script>alert(2)</script>",
)


def onnx_model(nodes, weights=None, source="x", result="y", width=8):
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, width])] for name in (source, result)]
    stored = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "graph", *ends, stored)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])


def dense(width=8):
    weights = {"kernel": np.random.default_rng(0).normal(size=(width, width)).astype("f4")}
    nodes = [
        helper.make_node("MatMul", ["x", "kernel"], ["product"], "dense"),
        helper.make_node("LeakyRelu", ["product"], ["active"], "leaky", alpha=0.25),
        helper.make_node("Neg", ["active"], ["y"], "negate"),
    ]
    return onnx_model(nodes, weights, width=width)


def chain(names, source="x", result="y"):
    """A node of each name, one after another."""
    tensors = [source, *(f"{name}:out" for name in names[:-1]), result]
    nodes = [helper.make_node("Sin", [tensors[i]], [tensors[i + 1]], name) for i, name in enumerate(names)]
    return onnx_model(nodes, source=source, result=result)


def hostile():
    """Its names are markup, and its nodes are out of order, so that a finding names them too."""
    model = chain(HOSTILE, source=HOSTILE[0] + HOSTILE[2], result=HOSTILE[1] + HOSTILE[3])
    model.graph.node.reverse()
    return model


def unpack(text):
    return json.loads(gzip.decompress(base64.b64decode(text)))


def drawing(view):
    """The nodes in a view's page, and the names under each mark."""
    scene, marks = map(unpack, re.search(r"scene: '(.*?)', marks: '(.*?)'", view.page).groups())
    return scene["nodes"], marked(scene, marks)


def marked(scene, marks):
    return {m["label"]: [scene["nodes"][index]["name"] for index in m["nodes"]] for m in marks["marks"]}


class Page(HTMLParser):
    """The tags and the visible text of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(re.sub(r"(?s)<style>.*?</style>", "", html))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    @property
    def is_inert(self):
        handlers = [name for _, attributes in self.tags for name in attributes if name.startswith("on")]
        addresses = [a[key] for _, a in self.tags for key in ("src", "href") if key in a]
        scripts = [tag for tag, _ in self.tags if tag == "script"]
        return not (handlers or scripts) and all(
            address.startswith("data:image/png") for address in addresses
        )

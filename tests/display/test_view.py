import json
import random

import numpy as np
import pytest
from onnx import helper
from onnx.numpy_helper import from_array
from support.display import chain, dense, drawing, onnx_model

import nbconvert_kit as nk


def saved_size(view):
    return len(json.dumps([view._repr_html_(), repr(view)]))


def test_weights_are_left_out_but_their_shapes_are_not():
    view = nk.load(dense(1500)).view()
    nodes, _ = drawing(view)
    assert nodes[0]["inputs"] == ["x", ["kernel", "float32", ["1500", "1500"]]]
    assert saved_size(view) < 160_000


def test_a_huge_graph_stays_under_300_kB_and_keeps_what_is_highlighted():
    names = [random.Random(index).randbytes(12).hex() for index in range(12_000)]
    view = nk.load(chain(names)).view(highlight=names[9000])
    nodes, marks = drawing(view)
    assert saved_size(view) < 300_000
    assert marks == {"marked": [names[9000]]}
    assert f"{len(nodes):,} of 12,000 nodes, too many to show their attributes" in view.caption


def test_a_broken_graph_is_drawn():
    nodes = [
        helper.make_node("Add", ["y", "missing"], ["t"], "a"),
        helper.make_node("Odd", ["t"], ["y"], "b"),
    ]
    assert [node["op"] for node in drawing(nk.load(onnx_model(nodes)).view())[0]] == ["Add", "Odd"]


def test_highlight_takes_matches_nodes_tensors_and_weights():
    model = nk.load(dense())
    for chosen in (model.find(op="MatMul"), model.find(op="MatMul")[0], "dense", ["product"], "kernel"):
        assert drawing(model.view(highlight=chosen))[1] == {"marked": ["dense"]}


def test_an_unknown_name_is_refused():
    with pytest.raises(nk.ModelError, match="No node or tensor is named 'dens'"):
        nk.load(dense()).view(around="dens")


def test_a_neighbourhood_holds_the_nearest_nodes():
    nodes, _ = drawing(nk.load(chain([f"n{index}" for index in range(500)])).view(around="n250"))
    numbers = [int(node["name"][1:]) for node in nodes]
    assert numbers == list(range(numbers[0], numbers[0] + 60))
    assert numbers[0] in (220, 221)


def test_a_step_marks_what_it_removed_added_and_changed():
    model = nk.load(dense())
    shorter = model.patch(nk.fixes.remove_node("leaky"), check=False)
    assert drawing(shorter.view(step="before"))[1] == {"removed": ["leaky"], "changed": ["negate"]}
    wider = model.patch(nk.fixes.set_dtype("y", "float64"), check=False)
    assert drawing(wider.view(step="after"))[1]["added"] == [wider.find(op="Cast")[0].name]
    zeroed = model.patch(nk.fixes.set_weight("kernel", np.zeros((8, 8))), check=False)
    assert drawing(zeroed.view(step="after"))[1] == {"changed": ["dense"]}


def test_errors_fall_into_bands_and_nan_is_the_worst():
    _, marks = drawing(nk.load(dense()).view(errors={"product": 0.0, "active": 0.002, "y": float("nan")}))
    assert marks == {
        "error over 10%": ["negate"],
        "error over 0.1%": ["leaky"],
        "error up to 0.01%": ["dense"],
    }


def test_a_constant_is_drawn_inside_its_reader_also_through_an_identity():
    nodes = [
        helper.make_node("Constant", [], ["half"], "constant", value=from_array(np.float32(0.5))),
        helper.make_node("Identity", ["half"], ["read"], "identity"),
        helper.make_node("Mul", ["x", "read"], ["y"], "scale"),
    ]
    [node], marks = drawing(nk.load(onnx_model(nodes)).view(highlight="constant"))
    assert node["inputs"] == ["x", ["half", "float32", [], "0.5"]]
    assert marks == {"marked": ["scale"]}


def test_a_removed_constant_is_marked_itself_and_its_readers_are_not():
    nodes = [
        helper.make_node("Identity", ["kernel"], ["read"], "read"),
        helper.make_node("MatMul", ["x", "read"], ["half"], "first"),
        helper.make_node("MatMul", ["half", "read"], ["y"], "second"),
    ]
    model = nk.load(onnx_model(nodes, {"kernel": np.eye(8, dtype="f4")}))

    def read_directly(proto):
        del proto.graph.node[0]
        for node in proto.graph.node:
            node.input[1] = "kernel"

    direct = model.patch(nk.fixes.apply(read_directly), check=False)
    assert drawing(direct.view(step="before"))[1] == {"removed": ["read"]}


@pytest.mark.parametrize(
    ("fix", "changed"),
    [
        (nk.fixes.cut(outputs=["active"]), ["leaky"]),
        (nk.fixes.cut(inputs=["product"]), ["leaky"]),
        (nk.fixes.set_shape("x", [None, 8]), ["dense"]),
        (nk.fixes.bind("x", 1.0), ["dense"]),
        (nk.fixes.rename("y", "z"), ["negate"]),
    ],
    ids=repr,
)
def test_every_edit_marks_something_after_it(fix, changed):
    marks = drawing(nk.load(dense()).patch(fix, check=False).view(step="after"))[1]
    assert marks["changed"][:1] == changed


def test_times_fall_into_bands_by_their_share():
    _, marks = drawing(nk.load(dense()).view(times={"dense": 90.0, "leaky": 9.5, "negate": 0.5}))
    assert marks == {"time over 20%": ["dense"], "time over 5%": ["leaky"], "time up to 1%": ["negate"]}

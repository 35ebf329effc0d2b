import pickle
import sys

import numpy as np
import onnx
import pytest
from support.onnx_text import convnet, normal, parsed, run

import nbconvert_kit as nk
from nbconvert_kit import fixes

IMAGE = normal(2, 3, 8, 8)
[SCORES] = run(convnet(), image=IMAGE)
PAIR = "g (float[2] a, float[2] b) => (float[2] sum, float[2] gap) { sum = Add (a, b) gap = Sub (a, b) }"


@pytest.fixture(scope="module")
def model():
    return nk.load(convnet())


def scores(edited, image=IMAGE):
    return run(edited.native, **{edited.inputs[0].name: image})[0]


def variant(change):
    change(proto := convnet())
    return run(proto, image=IMAGE)[0]


def test_pinning_reaches_the_outputs_and_accepts_a_colon_zero():
    pinned = nk.load(convnet(), inputs={"image:0": [5, 3, 8, 8]}, outputs=["scores:0"])
    assert [spec.shape for spec in pinned.inputs + pinned.outputs] == [(5, 3, 8, 8), (5, 10)]


def test_two_halves_make_the_whole(model):
    head, tail = model.patch(fixes.cut(outputs="active")), nk.load(convnet(), inputs=["act"])
    assert str(tail.inputs[0]) == "active: float32[batch, 4, 8, 8]"
    assert list(head.summary().op_counts) == ["Conv", "LeakyRelu"]
    np.testing.assert_allclose(scores(tail, scores(head)), SCORES, 1e-5)


def test_a_batch_size_that_was_exported_as_one_can_be_freed():
    freed = nk.load(convnet(batch=1)).patch(fixes.set_shape("image", ["n", 3, 8, 8]))
    assert freed.outputs[0].shape == ("n", 10)
    np.testing.assert_allclose(scores(freed), SCORES, 1e-5)


def test_rename_reorder_and_bind_keep_results():
    edits = fixes.rename("a", "left"), fixes.rename("gap", "a"), fixes.reorder(["b"], ["a"])
    edited = nk.load(parsed(PAIR)).patch(*edits)
    assert [spec.name for spec in edited.inputs + edited.outputs] == ["b", "left", "a", "sum"]
    bound = edited.patch(fixes.bind("b", 1))
    assert edited.comparison.verdict == bound.comparison.verdict == "agrees"
    np.testing.assert_array_equal(run(bound.native, left=np.float32([5, 7])), [[4, 6], [6, 8]])


def test_dtypes_change_at_the_edges():
    edited = nk.load(parsed(PAIR)).patch(fixes.set_dtype("a", "int32"), fixes.set_dtype("sum", np.float64))
    total, gap = run(edited.native, a=np.int32([1, 2]), b=np.float32([0.5, 0.5]))
    assert (total.dtype, total.tolist(), gap.dtype) == (np.float64, [1.5, 2.5], np.float32)


def test_removing_the_last_node_keeps_the_output_name(model):
    edited = model.patch(fixes.remove_node("softmax"))
    odds = np.exp(scores(edited))
    np.testing.assert_allclose(odds / odds.sum(1, keepdims=True), SCORES, 1e-5)
    assert (edited.outputs, edited.comparison.verdict) == (model.outputs, "differs")


@pytest.mark.parametrize(
    ("fix", "alpha"),
    [
        (fixes.remove_node("act"), 1),
        (fixes.replace_node("act", "Relu"), 0),
        (fixes.set_attribute("act", "alpha", 2), 2),
    ],
)
def test_node_edits(model, fix, alpha):
    expected = variant(lambda m: setattr(m.graph.node[1].attribute[0], "f", alpha))
    np.testing.assert_allclose(scores(model.patch(fix)), expected, 1e-5)


def test_set_weight(model, tmp_path):
    np.save(tmp_path / "w.npy", weight := normal(256, 10, seed=3) / 64)
    expected = variant(lambda m: setattr(m.graph.initializer[3], "raw_data", weight.tobytes()))
    for value in (weight, tmp_path / "w.npy"):
        np.testing.assert_array_equal(scores(model.patch(fixes.set_weight("dense_weight", value))), expected)
    np.testing.assert_array_equal(scores(model), SCORES)


def test_preprocessing_is_built_in(model):
    pixels, mean = np.random.default_rng(0).integers(0, 256, IMAGE.shape, np.uint8), [100, 120, 140]
    edited = model.patch(fixes.preprocess("image", mean, 1 / 64, reverse_channels=True, dtype="uint8"))
    prepared = (pixels[:, ::-1] - np.float32(mean)[:, None, None]) / 64
    np.testing.assert_allclose(scores(edited, pixels), scores(model, prepared), 1e-4)


def test_a_function_edits_a_copy_and_the_model_still_pickles(model):
    edited = model.patch(fixes.apply(lambda native: setattr(native.graph.node[4], "op_type", "LogSoftmax")))
    np.testing.assert_allclose(np.exp(scores(pickle.loads(pickle.dumps(edited)))), SCORES, 1e-4)
    assert model.native == convnet()


@pytest.mark.parametrize(
    ("fix", "words"),
    [
        (fixes.remove_node("softmx"), "Did you mean 'softmax'"),
        (fixes.remove_node("flatten"), "no longer runs"),
        (fixes.set_shape("image", [None, 3, 5, 5]), "no longer runs"),
        (fixes.set_shape("image", [3, 8, 8]), "has 3 axes"),
        (fixes.set_attribute("act", "beta", 1), "It has alpha"),
        (fixes.set_attribute("conv", "strides", "two"), "must be of type ints"),
        (fixes.replace_node("act", "Add"), "needs 2 inputs"),
        (fixes.set_weight("bias", [1, 2]), "doesn't fit bias"),
        (fixes.set_dtype("image", "complex"), "no numeric dtype"),
        (fixes.rename("image", "scores"), "already has"),
        (fixes.preprocess("image", mean=[1, 2]), "channel_axis"),
        (fixes.cut(inputs=["logits"], outputs=["features"]), "don't depend on 'logits'"),
        (fixes.apply(lambda native: 3), "must return an ONNX model"),
        (fixes.cut, "Call it"),
    ],
)
def test_a_wrong_edit_is_refused_by_cause(model, fix, words):
    with pytest.raises(nk.ModelError, match=words):
        model.patch(fix)


def test_the_history_repeats_the_model_whatever_its_names(tmp_path):
    hostile, proto = "a'\"\\\n$(x) <b>", convnet()
    proto.graph.node[1].name = hostile
    onnx.save(proto, path := tmp_path / "it's here.onnx")
    edited = nk.load(path, inputs={"image": (2, 3, 8, 8)}).patch(
        fixes.replace_node(hostile, "Concat"),  # runs only together with the next
        fixes.set_attribute(hostile, "axis", 1),
        fixes.rename("image", hostile),
        fixes.set_weight("bias", np.float32([0.1, -1e-9, 3, 4])),
    )
    exec(edited.history.code, replayed := {})
    assert replayed["model"].native == edited.native


def test_every_offer_makes_a_fix_from_its_defaults(model, monkeypatch):
    exec("def unchanged(native): pass", functions := {"__name__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "unchanged", functions["unchanged"], raising=False)
    offers = [
        offer for name in (None, "image", "act", "dense", "scores") for offer in fixes.offers(model, name)
    ]
    assert len({offer.edit for offer in offers}) == 13
    for offer in offers:
        assert eval(offer.make().code, {"nk": nk, **functions}).code == offer.make().code
    [shape] = (offer for offer in offers if offer.edit is fixes.set_shape)
    assert model.patch(shape.make(shape="[4, 3, 8, 8]")).outputs[0].shape == (4, 10)
    with pytest.raises(nk.ModelError, match="no Python literal"):
        shape.make(shape="open('x')")


def test_pinning_reaches_an_output_whose_shape_the_graph_computes():
    text = """g (float[n, t, 4] x) => (float[n, t, 2, 2] y) <int64[2] heads = {2, 2}, int64[2] one = {1, 1}> {
        lead = Shape <end = 2> (x)  same = Div (lead, one)  shape = Concat <axis = 0> (same, heads)
        y = Reshape (x, shape)
    }"""
    assert nk.load(parsed(text), inputs={"x": (3, 5, 4)}).outputs[0].shape == (3, 5, 2, 2)


@pytest.mark.parametrize(
    ("fix", "words"),
    [
        (nk.fixes.set_opset("17"), "whole number"),
        (nk.fixes.assume_opset(None), "whole number"),
        (nk.fixes.expand_operator(["Swish"]), "as text"),
        (nk.fixes.replace_node("act", 3), "takes a string"),
        (nk.fixes.set_attribute("act", None, 1), "takes a string"),
        (nk.fixes.set_shape("image", [10**30, 3, 8, 8]), "is no shape"),
    ],
    ids=lambda value: getattr(value, "code", ""),
)
def test_arguments_of_the_wrong_kind_are_named(fix, words):
    with pytest.raises(nk.ModelError, match=words):
        nk.load(convnet()).patch(fix)


def test_a_weight_that_declares_more_than_it_holds_is_refused():
    model = convnet()
    model.graph.initializer.add(name="huge", data_type=2, dims=[10**6, 10**6], int32_data=[1])
    with pytest.raises(nk.ModelError, match="'huge' is damaged"):
        nk.load(model)

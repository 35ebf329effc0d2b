"""Operator versions, held against those that TensorFlow's own converter gives the same operators."""

import numpy as np
import pytest
import tensorflow as tf
from support.lowered import normal, parsed
from support.tflite_files import exported

import nbconvert_kit as nk
from nbconvert_kit.formats.tflite.graph import unpack
from nbconvert_kit.formats.tflite.schema import operator_name
from nbconvert_kit.formats.tflite.versions import stamp_versions, stated_release


def versions(model):
    """The highest for each operator, which is all that TensorFlow keeps."""
    found = {}
    for code in sorted(model.operatorCodes, key=lambda code: code.version):
        found[operator_name(code)] = code.version
    return found


def image_layers(x):
    features = tf.nn.relu6(tf.nn.conv2d(x, normal(3, 3, 4, 4), 1, "SAME"))
    features = tf.nn.depthwise_conv2d(features, normal(3, 3, 4, 1), [1] * 4, "SAME", dilations=[2, 2])
    features = tf.nn.conv2d_transpose(features, normal(3, 3, 4, 4), [1, 16, 16, 4], 2) + normal(4)
    small = tf.nn.avg_pool2d(tf.pad(features, [[0, 0], [1, 1], [1, 1], [0, 0]]), 2, 3, "VALID")
    joined = tf.concat([tf.image.resize(small, [8, 8]), tf.sigmoid(x) * x], 3)
    return tf.nn.softmax(tf.reduce_mean(joined, [1, 2]) @ normal(8, 5))


def other_types_and_ranks(x):
    whole, wide = tf.cast(x * 9, tf.int64), tf.reshape(x, [2, 4, 4, 2, 4])
    return {
        "grouped": tf.nn.conv2d(x, normal(3, 3, 2, 6), 1, "SAME"),
        "integers": (whole + whole[:, :1]) * whole - whole[:, :, :1],
        "narrow": tf.cast(whole, tf.int8),
        "mask": tf.transpose(x > 0, [0, 2, 1, 3]),
        "five": tf.maximum(tf.transpose(wide, [0, 2, 1, 3, 4]), wide[:1]) / wide[:, :1],
        "nearest": tf.image.resize(x, [5, 5], "nearest"),
    }


INT8 = {
    "optimizations": [tf.lite.Optimize.DEFAULT],
    "representative_dataset": lambda: [[normal(1, 8, 8, 4)]],
}


@pytest.mark.parametrize(
    ("function", "settings"), [(image_layers, {}), (image_layers, INT8), (other_types_and_ranks, {})]
)
def test_versions_are_those_of_tensorflows_converter(tmp_path, function, settings):
    path = exported(tmp_path / "model.tflite", function, (1, 8, 8, 4), **settings)
    model = unpack(memoryview(path.read_bytes()))
    expected, release = versions(model), stated_release(model)
    stamp_versions(model)
    assert versions(model) == expected
    # TensorFlow doesn't count that an int8 dense layer has a scale for each channel.
    assert stated_release(model) == ("2.10" if settings else release)


@pytest.mark.parametrize(
    ("precision", "version", "release"),
    [("float32", 1, "1.14"), ("float16", 1, "1.15"), ("int8", 4, "2.10"), ("int8-weights", 12, "2.17")],
)
def test_the_step_and_the_card_name_the_oldest_runtime(tmp_path, precision, version, release):
    source = nk.load(parsed("g (float[2,64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 32)))
    result = source.convert("tflite", precision=precision, samples={"x": normal(2, 64)})
    [note] = [note for note in result.history[-1].notes if note.startswith("Needs")]
    assert f"TFLite {release} or later" in note
    reloaded = nk.load(result.save(tmp_path / "model.tflite"))
    assert reloaded.summary().facts["needs"] == f"TFLite {release} or later"
    assert versions(reloaded.file.tables)["FULLY_CONNECTED"] == version


def test_an_int8_mean_needs_no_fraction_of_a_step_for_its_offset():
    model = parsed(
        "g (float[1,4,7,7] x) => (y) { c = Conv(x, w)  r = Relu(c)  y = GlobalAveragePool(r) }",
        w=normal(8, 4, 1, 1),
    )
    result = nk.load(model).convert("tflite", precision="int8", tune=False, samples={"x": normal(1, 4, 7, 7)})
    [mean] = [operator for operator in result.file.main.operators if operator.op == "MEAN"]
    before, after = mean.inputs[0].quantization, mean.outputs[0].quantization
    assert np.abs(before.zero_point * before.scale / after.scale) % 1 < 0.02

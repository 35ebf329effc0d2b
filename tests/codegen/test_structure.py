"""Blocks that repeat are written once, for both frameworks. onnxruntime gives the expected values."""

import ast

import numpy as np
import pytest
from support.compared import model_of, spec, weights
from support.random_graphs import RandomGraph, assert_agree
from support.source_code import assert_passes_ruff, assert_same_results, run_module, saved

import nbconvert_kit as nk
from nbconvert_kit.formats.keras.code_file import as_code

torch = pytest.importorskip("torch")


class Network:
    """Writes layers that have no names, so that only their wiring shows the blocks."""

    def __init__(self, graph):
        self.graph, self.add, self.count = graph, graph.add, 0

    def weight(self, *shape):
        self.count += 1
        return self.graph.constant(weights(*shape, seed=self.count, scale=0.2), f"onnx::Conv_{self.count}")

    def conv(self, x, channels, kernel, stride=1):
        parameters = self.weight(channels[1], channels[0], kernel, kernel), self.weight(channels[1])
        return self.add("Conv", x, *parameters, pads=[kernel // 2] * 4, strides=[stride] * 2)

    def residual(self, x, before, after, skip):
        y = self.add("Relu", self.conv(x, (before, 2 * before), 1))
        y = self.conv(self.add("Relu", self.conv(y, (2 * before, 2 * before), 3)), (2 * before, after), 1)
        if skip:
            y = self.add("Add", y, x if before == after else self.conv(x, (before, after), 1))
        return self.add("Relu", y)

    def dense(self, x, before, after):
        return self.add("Add", self.add("MatMul", x, self.weight(before, after)), self.weight(after))

    def transformer(self, x, mask):
        add = self.add

        def heads(perm):
            return add("Transpose", add("Reshape", self.dense(normalised, 8, 8), [0, 0, 2, 4]), perm=perm)

        normalised = add("LayerNormalization", x, self.weight(8), self.weight(8))
        scores = add("Div", add("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), np.float32(2))
        mixed = add("MatMul", add("Softmax", add("Add", scores, mask), axis=-1), heads([0, 2, 1, 3]))
        x = add(
            "Add", x, self.dense(add("Reshape", add("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, 8]), 8, 8)
        )
        y = self.dense(x, 8, 16)
        gate = add("Add", add("Erf", add("Div", y, np.float32(2**0.5))), np.float32(1))
        return add("Add", x, self.dense(add("Mul", add("Mul", y, gate), np.float32(0.5)), 16, 8))


def residual_network():
    def body(graph, x):
        network = Network(graph)
        for block in [(3, 4, True), (4, 4, True), (4, 4, True), (4, 6, False), (6, 6, True), (6, 5, True)]:
            x = network.residual(x, *block)
        return x

    return model_of(body, [spec("x", (1, 3, 6, 6))], [spec("y", (1, 5, 6, 6))])


def transformer():
    def body(graph, x, keep):
        network = Network(graph)
        mask = graph.add("Unsqueeze", graph.add("Where", keep, np.float32(0), np.float32(-1e4)), [1, 2])
        for _ in range(3):
            x = network.transformer(x, mask)
        return x

    return model_of(body, [spec("x", (1, 5, 8)), spec("keep", (1, 5), "bool")], [spec("y", (1, 5, 8))])


def batch_of_three(source):
    """Its inputs, and the source's results for each sample alone."""
    arrays = [weights(3, *each.shape[1:]) for each in source.inputs]
    arrays = [x > -0.5 if each.dtype == bool else x for x, each in zip(arrays, source.inputs, strict=True)]
    names = [each.name for each in source.inputs]
    rows = [
        source.run({name: x[[row]] for name, x in zip(names, arrays, strict=True)})["y"] for row in range(3)
    ]
    return arrays, [np.concatenate(rows)]


def count_of(kind, code):
    return sum(isinstance(node, kind) for node in ast.walk(ast.parse(code)))


@pytest.mark.parametrize(
    ("make", "layer", "count"), [(residual_network, "Conv2", 4), (transformer, "attention(", 1)]
)
def test_repeats_are_one_class_and_one_loop(make, layer, count, tmp_path):
    source = make()
    script, code = saved(source.convert("torch"), tmp_path)
    assert (count_of(ast.ClassDef, code), count_of(ast.For, code), code.count(layer)) == (2, 1, count)
    assert "erf" not in code and "permute" not in code
    arrays, expected = batch_of_three(source)
    assert_same_results(run_module(script["load"](), *arrays), expected)
    assert_passes_ruff(tmp_path / "net.py")


@pytest.mark.parametrize(
    ("make", "layer", "count"), [(residual_network, "Conv2", 7), (transformer, "attention(", 1)]
)
def test_keras_gets_the_same_structure(make, layer, count, tmp_path):
    """The block without a sum has its last activation inside a layer, and so stays apart."""
    source = make()
    file = as_code(source.file)
    file.save(tmp_path / "net.py")
    assert (
        file.code.text.count("for index, row") + file.code.text.count("in range"),
        file.code.text.count(layer),
    ) == (1, count)
    arrays, expected = batch_of_three(source)
    (results,) = file.runtime.run([{each.name: x for each, x in zip(file.inputs, arrays, strict=True)}])
    assert_same_results(results.values(), expected)
    assert_passes_ruff(tmp_path / "net.py")


def test_a_block_compiles_as_one_graph():
    source = transformer()
    arrays, expected = batch_of_three(source)
    module = torch.compile(source.convert("torch", check=False).native, backend="eager", fullgraph=True)
    assert_same_results(run_module(module, *arrays), expected)


def test_transposes_that_served_channels_last_are_gone(tmp_path):
    source = nk.load(nk.examples.facenet(tmp_path), inputs=["input"], outputs=["embeddings"]).patch()
    converted = source.convert("torch")
    assert converted.comparison.verdict == "agrees"
    assert saved(converted, tmp_path)[1].count(".permute(") == 1  # the input stays channels last


def test_random_graphs_agree():
    for seed in range(60, 120):
        graph = RandomGraph(seed, 12, free_sizes=seed % 2 == 1)
        results = nk.load(graph.model).convert("torch", check=False).run(graph.feeds)
        assert_agree(list(results.values()), graph.expected)


def repeated_at_random(seed):
    """A random block over and over, with some repeats changed, and skip connections from anywhere."""
    random = np.random.default_rng(seed)

    def step():
        return random.choice(["dense", "dense", "Tanh", "Add", "Sub", "scale"]), random.integers(1, 4)

    def body(graph, x):
        network, values, steps = Network(graph), [x] * 4, [step() for _ in range(random.integers(3, 9))]
        for _ in range(random.integers(3, 8)):
            for kind, back in [step() if random.random() < 0.05 else each for each in steps]:
                if kind == "dense":
                    values.append(network.dense(values[-1 if back < 3 else -2], 4, 4))
                elif kind == "scale":
                    values.append(graph.add("Mul", values[-1], np.float32(random.choice([0.5, 0.75]))))
                else:
                    values.append(
                        graph.add(kind, *[values[-1], values[-back - 1]][: 1 if kind == "Tanh" else 2])
                    )
        return graph.add("Add", values[-1], values[random.integers(len(values))])

    return model_of(body, [spec("x", (2, 4))], [spec("y", (2, 4))])


def test_finding_blocks_never_changes_results():
    with_blocks = 0
    for seed in range(60):
        source = repeated_at_random(seed)
        converted, feeds = source.convert("torch", check=False), {"x": weights(2, 4)}
        assert_same_results(run_module(converted.native, feeds["x"]), source.run(feeds).values())
        with_blocks += converted.file.code.text.count("(nn.Module)") > 1
    assert with_blocks > 15

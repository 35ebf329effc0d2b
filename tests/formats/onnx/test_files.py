import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.onnx_text import convnet, normal, parsed, run

import nbconvert_kit as nk
from nbconvert_kit.formats import registry
from nbconvert_kit.hub import operators, storage

IMAGE = normal(2, 3, 8, 8)


def save_external(model, path, location="weights.bin"):
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    path.write_bytes(model.SerializeToString())


def test_a_file_is_saved_as_it_was_read(tmp_path):
    onnx.save(convnet(), tmp_path / "in.onnx")
    model = nk.load(tmp_path / "in.onnx")
    saved = model.save(tmp_path / "out.onnx")
    assert onnx.load(saved) == model.native == convnet()
    assert model.summary().size == saved.stat().st_size


@pytest.mark.parametrize("live", [True, False])
def test_weights_stay_out_of_the_graph_wherever_they_are_kept(live):
    weight = normal(64, 64)
    model = parsed("""g (float[1, 64] x, bool c) => (float[1, 64] y) {
        w = Constant <value = float {0}> ()
        a = MatMul (x, w)
        b = MatMul (a, listed)
        y = If (c) <then_branch = t () => (float[1, 64] p) { p = MatMul (b, inner) },
                    else_branch = e () => (float[1, 64] q) { q = Identity (b) }>
    }""")
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(weight))
    model.graph.initializer.append(helper.make_tensor("listed", 1, (64, 64), weight.ravel().tolist()))
    model.graph.node[3].attribute[0].g.initializer.append(numpy_helper.from_array(weight, "inner"))
    loaded = nk.load(model if live else model.SerializeToString())
    feeds = {"x": normal(1, 64), "c": np.array(True)}
    assert loaded.file.proto.ByteSize() < 2000
    assert loaded.summary().parameters == 3 * weight.size
    np.testing.assert_allclose(loaded.run(feeds)["y"], run(model, **feeds)[0], rtol=1e-4, atol=1e-3)
    np.testing.assert_array_equal(run(loaded.native, **feeds), run(model, **feeds))


def test_sparse_weights_survive_saving(tmp_path):
    model = parsed("g (float[4096] x) => (float[4096] y) { w = Constant () y = Add (x, w) }")
    values, places = numpy_helper.from_array(normal(2048)), numpy_helper.from_array(np.arange(0, 4096, 2))
    sparse = helper.make_sparse_tensor(values, places, [4096])
    model.graph.node[0].attribute.append(helper.make_attribute("sparse_value", sparse))
    for source in (model, model.SerializeToString()):
        assert onnx.load(nk.load(source).save(tmp_path / "m.onnx")) == model
        np.testing.assert_array_equal(nk.load(source).run(np.zeros(4096))["y"][::2], normal(2048))


def test_another_opset_keeps_large_weights():
    model = convnet()
    model.opset_import[0].version = 9
    upgraded = nk.load(model).patch(nk.fixes.set_opset(21)).native
    assert upgraded.opset_import[0].version == 21
    np.testing.assert_allclose(run(upgraded, image=IMAGE), run(model, image=IMAGE), 1e-5)


def test_external_data_is_read_and_outlives_its_file(tmp_path):
    save_external(convnet(), tmp_path / "m.onnx")
    model = nk.load(tmp_path / "m.onnx")
    (tmp_path / "weights.bin").write_bytes(b"")
    (tmp_path / "m.onnx").unlink()
    for copy in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(copy.run({"image": IMAGE})["scores"], run(convnet(), image=IMAGE)[0], 1e-4)


def test_a_download_cache_of_links_is_followed(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    save_external(convnet(), blobs / "m.onnx")
    for name, stored in (("m.onnx", "a1"), ("weights.bin", "b2")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / stored))
    assert nk.load(snapshot / "m.onnx").summary().parameters == 2672


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_cannot_leave_the_folder(tmp_path, way):
    (folder := tmp_path / "model").mkdir()
    save_external(convnet(), folder / "m.onnx")
    outside = (folder / "weights.bin").rename(tmp_path / "outside.bin")
    (folder / "link.bin").symlink_to(outside)
    relocate(
        folder / "m.onnx", {"parent": "../outside.bin", "absolute": str(outside), "link": "link.bin"}[way]
    )
    with pytest.raises(nk.ModelError, match="outside its own folder"):
        nk.load(folder / "m.onnx")


def test_missing_or_short_external_data_is_named(tmp_path):
    save_external(convnet(), tmp_path / "m.onnx")
    with pytest.raises(nk.ModelError, match=r"Pass nk\.load its path"):
        nk.load(onnx.load(tmp_path / "m.onnx", load_external_data=False))
    (tmp_path / "weights.bin").write_bytes(bytes(1000))
    with pytest.raises(nk.ModelError, match=r"'weights\.bin' is truncated"):
        nk.load(tmp_path / "m.onnx")
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(nk.ModelError, match=r"'weights\.bin', missing"):
        nk.load(tmp_path / "m.onnx")


def test_a_model_over_protobufs_limit_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "SINGLE_FILE_BYTES", 5000)
    saved = nk.load(convnet()).save(tmp_path / "big.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["big.onnx", "big.onnx.data"]
    np.testing.assert_array_equal(run(onnx.load(saved), image=IMAGE), run(convnet(), image=IMAGE))
    with pytest.raises(nk.ModelError, match="never replaced"):
        nk.load(saved.rename(tmp_path / "moved.onnx")).save(tmp_path / "big.onnx")


def test_nesting_has_a_limit():
    body = "r0 = Identity (x)"
    for n in range(1, 28):
        body = (
            f"r{n} = If (c) <then_branch = t () => (float r{n - 1}) {{ {body} }},"
            f"else_branch = e () => (float e{n}) {{ e{n} = Neg (x) }}>"
        )
    with pytest.raises(nk.ModelError, match="24 deep"):
        nk.load(parsed(f"g (float x, bool c) => (float r27) {{ {body} }}"))


def test_the_list_of_operators_is_onnxs_own():
    schemas = onnx.defs.get_all_schemas_with_history()
    known = {schema.name for schema in schemas if not schema.domain and schema.since_version <= 29}
    assert known <= operators.STANDARD
    assert known == operators.STANDARD or onnx.defs.onnx_opset_version() < 29


def test_looking_and_converting_import_no_framework(tmp_path):
    onnx.save(convnet(), tmp_path / "m.onnx")
    program = """import sys, nbconvert_kit as nk
model = nk.load("m.onnx", inputs={"image": [1, 3, 8, 8]})
repr(model), repr(model.summary()), model.diagnose("tensorrt")
model.convert("onnx").save("out.onnx")
print(*{"onnx", "onnxruntime", "tensorflow", "pandas", "matplotlib", "fsspec"} & sys.modules.keys())"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == ("", "")


def test_a_runtime_error_names_the_node_and_not_its_source_code():
    text = "g (float[n] x) => (float[2, 2] y) { [square] y = Reshape (x, shape) }"
    model = nk.load(parsed(text, shape=np.array([2, 2])))
    with pytest.raises(nk.ModelError, match="Reshape node square: The input tensor cannot be") as caught:
        model.run({"x": normal(3)})
    assert ".h:" not in str(caught.value)
    assert 0 < registry.runtime(model.file).latency({"x": normal(4)}) < 1


@pytest.mark.parametrize("through", ["Identity (x)", "SequenceConstruct (x)"])
def test_a_long_graph_gives_the_same_results_in_stages(through):
    steps = "\n".join(f"a{n + 1} = Add (a{n}, {'w' if n % 2 else 'x'})" for n in range(10_100))
    back = "SequenceAt (far, first)" if "Sequence" in through else "Identity (far)"
    text = f"""g (float[n, 1024] x) => (y, a7) {{
        far = {through} a0 = Neg (x) {steps} near = {back} y = Mul (a10100, near)
    }}"""
    weight = np.arange(1024, dtype=np.float32)
    model = nk.load(parsed(text, w=weight, first=np.array(0)))
    samples = [{"x": np.full((rows, 1024), rows, np.float32)} for rows in (1, 2)]
    twice = registry.runtime(model.file).run(samples) + registry.runtime(model.file).run(
        samples
    )  # the second time in kept sessions
    for sample, results in zip(samples * 2, twice, strict=True):
        x = sample["x"]
        np.testing.assert_array_equal(results["y"], (5049 * x + 5050 * weight) * x)
        np.testing.assert_array_equal(results["a7"], 3 * x + 3 * weight)


def test_a_heavy_graph_gives_the_same_results_in_stages():
    steps = " ".join(f"m{n} = MatMul (a{n}, w{n}) a{n + 1} = Add (m{n}, a0)" for n in range(5))
    random = np.random.default_rng(0)
    weights = {f"w{n}": random.random((2100, 2100), np.float32) / 2100 for n in range(5)}
    x = expected = random.random((3, 1, 2100), np.float32)
    for weight in weights.values():
        expected = expected @ weight + x
    model = nk.load(parsed(f"g (float[1, 2100] a0) => (a5) {{ {steps} }}", **weights))
    results = registry.runtime(model.file).run([{"a0": row} for row in x])
    np.testing.assert_allclose([result["a5"] for result in results], expected, rtol=1e-5)

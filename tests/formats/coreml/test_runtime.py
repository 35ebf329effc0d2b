"""Running a package: on a stand-in for a Mac that enforces what Core ML does, and in the simulation."""

import platform
import subprocess
import sys
from pathlib import Path

import coremltools as ct
import numpy as np
import pytest
from support.apple import computed_by_apple, open_package
from support.coreml import from_text

import nbconvert_kit as nk
from nbconvert_kit.core.errors import UnavailableError
from nbconvert_kit.formats import registry
from nbconvert_kit.formats.coreml import package as package_files
from nbconvert_kit.formats.coreml import runtime, systems, worker

ARRAY = ct.proto.FeatureTypes_pb2.ArrayFeatureType


class FakeCoreML:
    """Takes the place of coremltools' binding to Core ML on macOS 14, and computes by value inference."""

    def __init__(self, path, compute_units, *others):
        spec, self.program = open_package(path)
        self.inputs = {feature.name: feature.type.multiArrayType for feature in spec.description.input}

    @staticmethod
    def maximum_supported_specification_version():
        return 8

    def predict(self, feeds, state):
        self.fed.append({name: value.shape for name, value in feeds.items()})
        if feeds.keys() != self.inputs.keys() or not all(map(self.takes, feeds, feeds.values())):
            self.refused.append(self.fed[-1])
            raise RuntimeError("The inputs don't match the model's description.")
        return {name: np.atleast_1d(y) for name, y in computed_by_apple(self.program, feeds).items()}

    def takes(self, name, value):
        array, shape = self.inputs[name], list(value.shape)
        if value.dtype != {ARRAY.FLOAT32: np.float32, ARRAY.INT32: np.int32}[array.dataType]:
            return False
        if array.shapeRange.sizeRanges:
            pairs = zip(array.shapeRange.sizeRanges, shape, strict=True)
            return all(bounds.lowerBound <= size <= bounds.upperBound for bounds, size in pairs)
        return shape in [array.shape, *(listed.shape for listed in array.enumeratedShapes.shapes)]


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(FakeCoreML, "fed", [], raising=False)
    monkeypatch.setattr(FakeCoreML, "refused", [], raising=False)
    monkeypatch.setattr(ct.models.model, "_MLModelProxy", FakeCoreML)
    monkeypatch.setattr(platform, "mac_ver", lambda: ("14.6.1", ("", "", ""), "arm64"))
    monkeypatch.setattr(systems, "has_compiled_part", lambda name: True)
    monkeypatch.setattr(runtime, "worker", worker)  # in this process, where the stand-in is
    monkeypatch.setattr(runtime.WORKER, "start", lambda: None)
    return FakeCoreML


@pytest.fixture(scope="module")
def source():
    return from_text("(float[n,m] x) => (y) { y = Tanh(x) }")


@pytest.fixture(scope="module")
def two_inputs():
    return from_text("(float[n] a, float[m] b) => (y) { y = Concat<axis=0>(a, b) }")


PAIRED = {"shapes": {"a": [(2,), (2,), (3,)], "b": [(4,), (5,), (5,)]}, "minimum_deployment_target": "iOS18"}


@pytest.mark.parametrize(
    "shapes", [[(3, 11), (6, 200)], (range(5, 7), range(300, 302)), (2, range(1, 4)), None]
)
def test_a_mac_is_fed_only_shapes_that_the_package_allows(mac, source, shapes):
    comparison = source.convert("coreml", shapes=shapes and {"x": shapes}).comparison
    assert (comparison.verdict, comparison.simulated) == ("agrees", False)
    assert len({feeds["x"] for feeds in mac.fed}) > 1
    assert not mac.refused


def test_a_mac_is_fed_the_types_and_ranks_of_the_package(mac):
    source = from_text(
        "(int64 n, bool[3] flags) => (y) { a = Cast<to=7>(flags) b = Mul(a, n) y = ReduceMax<keepdims=0>(b) }"
    )
    package = source.convert("coreml")
    assert (package.comparison.verdict, package.comparison.simulated) == ("agrees", False)
    assert package.run({"n": np.array(7), "flags": np.array([True, False, False])}) == {"y": 7}
    assert not mac.refused


@pytest.mark.parametrize(("target", "simulated"), [("macOS14", False), ("macOS15", True), ("iOS26", True)])
def test_a_package_too_new_for_the_mac_is_simulated(mac, source, target, simulated):
    package = source.convert("coreml", minimum_deployment_target=target)
    assert (package.comparison.verdict, package.comparison.simulated) == ("agrees", simulated)
    x = np.float32([[0.5, -2]])
    np.testing.assert_allclose(package.run(x)["y"], np.tanh(x), rtol=1e-6)
    assert bool(mac.fed) != simulated


def test_a_mac_without_the_binding_simulates(mac, source, monkeypatch):
    monkeypatch.setattr(systems, "has_compiled_part", lambda name: False)
    package = source.convert("coreml")
    assert package.comparison.simulated
    with pytest.raises(UnavailableError, match="without its compiled parts"):
        package.native  # noqa: B018


def test_a_mac_simulates_inner_tensors_and_refuses_other_shapes_by_name(mac):
    source = from_text("(float[n] x) => (y) { inner = Exp(x) y = Tanh(inner) }")
    package = source.convert("coreml", shapes={"x": [(2,), (4,)]}, check=False)
    x = np.float32([0.5, -2])
    (results,) = registry.runtime(package.file).run([{"x": x}], ["inner"])
    np.testing.assert_allclose(results["inner"], np.exp(x), rtol=1e-6)
    with pytest.raises(nk.ModelError, match=r"\[2\] or \[4\], not \[3\]"):
        package.run(np.zeros(3, np.float32))
    assert not mac.fed


def test_examples_of_the_allowed_shapes(source):
    ranged = source.convert("coreml", shapes={"x": (range(2, 4), range(64, 1000))}, check=False).file
    assert ranged.allowed_shapes == {"x": [(2, 128), (2, 64), (3, 160)]}
    assert [ranged.accepts("x", shape) for shape in [(3, 999), (3, 1000), (1, 64), (2,)]] == [
        True,
        *[False] * 3,
    ]
    image = from_text("(float[1,h,w,3] x) => (y) { y = Tanh(x) }")
    listed = image.convert("coreml", images="x", shapes={"x": [(1, 4, 6, 3), (1, 8, 2, 3)]}, check=False).file
    assert listed.allowed_shapes == {"x": [(1, 3, 4, 6), (1, 3, 8, 2)]}
    assert not listed.accepts("x", (1, 3, 4, 2))


def test_the_saved_package_takes_only_listed_shapes_that_are_a_pair(two_inputs):
    package = two_inputs.convert("coreml", **PAIRED)
    assert package.comparison.verdict == "agrees"
    assert not package.file.accepts_together({"a": (3,), "b": (4,)})
    run_saved = registry.runtime(package.file).run_saved
    assert run_saved([{"a": np.ones(3, "f"), "b": np.ones(5, "f")}])[0]["y"].shape == (8,)
    with pytest.raises(nk.ModelError, match=r"no position has \[3\], \[4\]"):
        run_saved([{"a": np.ones(3, "f"), "b": np.ones(4, "f")}])


def test_the_check_feeds_listed_shapes_only_in_their_pairs(two_inputs):
    shapes = {"a": [(1,), (128,), (7,)], "b": [(128,), (7,), (1,)]}
    package = two_inputs.convert("coreml", shapes=shapes, minimum_deployment_target="iOS18")
    assert package.comparison.verdict == "agrees"


def test_the_check_runs_the_saved_bytes(monkeypatch):
    def write_other_weights(path, specification, weight_files, *, link):
        write(path, specification, weight_files)  # a copy, so that the model's own weights stay right
        (weights,) = Path(path).rglob("weight.bin")
        weights.write_bytes(weights.read_bytes()[:-4] + np.float32(9).tobytes())

    write = package_files.write
    monkeypatch.setattr(package_files, "write", write_other_weights)
    source = from_text("(float[16] x) => (y) { y = Add(x, w) }", w=np.linspace(0, 1, 16, dtype=np.float32))
    with pytest.raises(nk.MismatchError):
        source.convert("coreml")


def test_the_simulation_overflows_where_int32_does():
    package = from_text("(int64[2] x) => (y) { y = Add(x, x) }").convert("coreml")
    assert "computes integers in 32 bits" in " ".join(package.history[-1].notes)
    x = np.int32([2**30 - 1, 2**30])
    np.testing.assert_array_equal(package.run(x.astype(np.int64))["y"], x + x)


def test_without_coremltools_the_error_says_so_and_other_targets_work(source, tmp_path):
    code = """import sys, nbconvert_kit as nk
sys.modules["coremltools"] = None
model = nk.load(sys.argv[1])
model.convert("onnx", check=False)
try:
    model.convert("coreml")
except nk.ModelError as error:
    print(error)"""
    path = source.save(tmp_path / "model.onnx")
    assert "pip install coremltools" in subprocess.check_output([sys.executable, "-c", code, path], text=True)

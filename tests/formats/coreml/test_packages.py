"""Opening, cutting and saving Core ML models, whole or damaged."""

import json
import pickle
import shutil
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types
from support.apple import accepted_operators, apple_convert, built_by_apple
from support.coreml import small_cnn

import nbconvert_kit as nk

FEEDS = {"image": np.random.default_rng(0).normal(size=(1, 3, 8, 8)).astype(np.float32)}
SPECIFICATION = "Data/com.apple.CoreML/model.mlmodel"
WEIGHTS = "Data/com.apple.CoreML/weights/weight.bin"


@pytest.fixture(scope="module")
def source():
    return small_cnn("n,3,8,8")


@pytest.fixture(scope="module")
def package(source):
    return source.convert("coreml")


@pytest.fixture(scope="module")
def network():
    def build(image):
        maps = mb.conv(
            x=image, weight=np.linspace(-1, 1, 54, dtype=np.float32).reshape(2, 3, 3, 3), name="maps"
        )
        return mb.reduce_mean(x=mb.tanh(x=maps, name="active"), axes=[2, 3], name="scores")

    return built_by_apple(build, FEEDS, kind="neuralnetwork")


@pytest.fixture
def folder(package, tmp_path):
    return package.save(tmp_path / "my model.mlpackage")


def same_results(model, other):
    return np.allclose(model.run(FEEDS)["scores"], other.run(FEEDS)["scores"], atol=1e-6)


@pytest.mark.parametrize("part", ["", "Manifest.json", "Data", SPECIFICATION, WEIGHTS, ".."])
def test_any_part_of_a_package_opens_it(folder, part, source):
    assert same_results(nk.load(folder / part), source)


def test_a_model_outlives_its_files(folder, source):
    renamed = folder.rename(folder.with_name("download"))
    archive = shutil.make_archive(str(folder), "zip", renamed.parent, renamed.name)
    models = [nk.load(renamed), nk.load(archive), nk.load(nk.load(renamed).native)]
    shutil.rmtree(renamed)
    assert all(same_results(pickle.loads(pickle.dumps(model)), source) for model in models)


def test_a_saved_package_shares_no_file_with_its_model(folder, package, source):
    (folder / WEIGHTS).write_bytes(b"overwritten")
    assert same_results(package, source)


def test_summary_needs_no_coremltools(folder):
    code = """import sys, nbconvert_kit as nk
print(nk.load(sys.argv[1]).summary().op_counts["conv"], "coremltools" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True).split() == ["2", "False"]


def test_the_outline_has_weights_and_work(source, network):
    pinned = source.convert("coreml", inputs={"image": (1, 3, 8, 8)})
    assert pinned.summary().multiply_adds == 16 * 27 * 64 + 16 * 144 * 9 + 48
    np.testing.assert_array_equal(pinned.file.weight("v"), source.file.weight("v"))
    assert (network.summary().parameters, network.summary().multiply_adds) == (54, 54 * 36)
    assert network.file.weight("maps/weights")[0] == -1


def test_saving_goes_by_the_suffix(package, network, tmp_path):
    assert network.save(tmp_path / "a.mlmodel").is_file()
    assert same_results(nk.load(network.save(tmp_path / "a.mlpackage")), network)
    with pytest.raises(nk.ModelError, match=r"b\.mlpackage"):
        package.save(tmp_path / "b.mlmodel")


def test_cutting_and_pinning(folder, source, network):
    head = nk.load(folder, inputs={"image": (1, 3, 8, 8)}, outputs=["active"])
    tail = nk.load(folder, inputs={"active": (1, 16, 8, 8)})
    assert (accepted_operators(head), [spec.name for spec in tail.inputs]) == (["conv", "relu"], ["active"])
    np.testing.assert_allclose(tail.run(head.run(FEEDS))["scores"], source.run(FEEDS)["scores"], atol=1e-6)
    head, tail = nk.load(network.native, outputs=["maps"]), nk.load(network.native, inputs=["maps"])
    np.testing.assert_allclose(tail.run(head.run(FEEDS))["scores"], network.run(FEEDS)["scores"])
    with pytest.raises(nk.ModelError, match="only its free sizes"):
        nk.load(folder, inputs={"image": (1, 3, 9, 9)})


def test_a_pipeline_runs_its_models_in_turn_and_can_be_cut_before_one_that_is_no_network(network):
    scores = network.run(FEEDS)
    second = built_by_apple(
        lambda scores: mb.linear(x=scores, weight=np.eye(16, 2, dtype="f"), name="y"), scores
    )
    pipeline = ct.utils.make_pipeline(network.native, second.native)
    converted = nk.load(pipeline).convert("tflite")
    np.testing.assert_allclose(converted.run(FEEDS)["y"][:, :2], scores["scores"], atol=1e-6)
    spec = pipeline.get_spec()
    spec.pipeline.models[1].nonMaximumSuppression.SetInParent()
    with pytest.raises(nk.ModelError, match="nonMaximumSuppression"):
        nk.load(spec).convert("onnx")
    assert same_results(nk.load(spec, outputs=["scores"]), network)


def test_one_refusal_lists_every_operator_that_cannot_be_read():
    def build(image):
        noise = mb.random_normal(shape=mb.shape(x=image), name="noise")
        return mb.add(x=noise, y=mb.random_uniform(shape=mb.shape(x=noise), name="jitter"))

    model = built_by_apple(build, FEEDS)
    assert model.summary().op_counts["random_normal"] == 1
    with pytest.raises(nk.ModelError, match=r"(?s)random_normal.*noise.*random_uniform.*jitter"):
        model.convert("onnx")


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        (WEIGHTS, None, "weight.bin, which is missing"),
        (WEIGHTS, lambda content: content[:-100], "cut short"),
        (WEIGHTS, lambda content: bytes(len(content)), "damaged"),
        (WEIGHTS, lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (SPECIFICATION, None, "lacks its specification"),
        (SPECIFICATION, lambda content: content[:-100], "cut short"),
        (SPECIFICATION, lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("Manifest.json", lambda content: content[:40], "Manifest.json"),
    ],
)
def test_an_incomplete_package_names_the_cause(folder, part, change, message):
    if change:
        (folder / part).write_bytes(change((folder / part).read_bytes()))
    else:
        (folder / part).unlink()
    with pytest.raises(nk.ModelError, match=message):
        nk.load(folder)


def test_a_compiled_model_points_to_its_source(tmp_path):
    (tmp_path / "m.mlmodelc").mkdir()
    (tmp_path / "m.mlmodelc/coremldata.bin").write_bytes(b"\0")
    with pytest.raises(nk.ModelError, match="compiled"):
        nk.load(tmp_path / "m.mlmodelc")


@pytest.mark.parametrize("way", ["name", "link", "manifest"])
def test_nothing_outside_the_package_is_read(folder, way):
    outside = shutil.copy(folder / WEIGHTS, folder.parent / "outer.bin")
    if way == "name":
        content = (folder / SPECIFICATION).read_bytes()
        (folder / SPECIFICATION).write_bytes(content.replace(b"weights/weight.bin", b"../../../outer.bin"))
    elif way == "link":
        (folder / WEIGHTS).unlink()
        (folder / WEIGHTS).symlink_to(outside)
    else:
        manifest = json.loads((folder / "Manifest.json").read_text())
        manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"] = "../../outer.bin"
        (folder / "Manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(nk.ModelError, match="outside"):
        nk.load(folder)


@pytest.mark.parametrize("kind", ["program", "network"])
def test_changed_bytes_give_a_model_or_a_model_error(kind, folder, network):
    path = folder / SPECIFICATION if kind == "program" else network.save(folder.parent / "n.mlmodel")
    content, random, converted = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(150):
        changed = bytearray(content)
        changed[random.integers(len(content))] = random.integers(256)
        path.write_bytes(changed)
        with suppress(nk.ModelError):
            model = nk.load(path)
            model.summary()
            converted += bool(model.convert("onnx", check=False))
    assert 0 < converted < 150


def test_a_link_to_another_models_weights_is_not_followed(folder, package):
    private = package.save(folder.with_name("private.mlpackage")) / WEIGHTS
    for name, target in ((WEIGHTS, private), ("Manifest.json", private.with_name("absent"))):
        (folder / name).unlink()
        (folder / name).symlink_to(target)
    with pytest.raises(nk.ModelError, match="is a link to"):
        nk.load(folder)


def test_a_live_model_does_not_follow_a_linked_weights_folder(folder):
    weights = (folder / WEIGHTS).parent
    live = ct.models.MLModel(str(folder), skip_model_load=True)
    weights.symlink_to(weights.rename(folder.with_name("weights")))
    with pytest.raises(nk.ModelError, match="outside"):
        nk.load(live)


def test_other_files_in_a_package_are_never_saved(folder, tmp_path):
    (folder / WEIGHTS).with_name("notes.txt").write_text("private")
    saved = nk.load(folder).save(tmp_path / "copy.mlpackage")
    assert {path.name for path in saved.rglob("*") if path.is_file()} == {
        "Manifest.json",
        "model.mlmodel",
        "weight.bin",
    }


def with_an_unreadable_step(image):
    pooled = mb.reduce_mean(x=mb.tanh(x=image), axes=[2, 3], name="pooled")
    return mb.cast(x=mb.random_categorical(x=pooled, size=3), dtype="fp32", name="scores")


@pytest.mark.parametrize("kind", ["mlprogram", "neuralnetwork"])
@pytest.mark.parametrize("labels", [None, ["a", "b", "c"]])
def test_the_cut_that_a_refusal_advises_works(kind, labels, tmp_path):
    config = labels and ct.ClassifierConfig(labels)
    model = built_by_apple(with_an_unreadable_step, FEEDS, kind=kind, classifier_config=config)
    with pytest.raises(nk.ModelError, match=r"nk.load\(\.\.\., outputs=\['pooled'\]\)"):
        model.convert("onnx")
    converted = nk.load(model.save(tmp_path / "m.mlpackage"), outputs=["pooled"]).convert("onnx")
    np.testing.assert_allclose(
        converted.run(FEEDS)["pooled"], np.tanh(FEEDS["image"]).mean((2, 3)), atol=1e-6
    )


def test_a_classifier_stays_one_when_it_is_cut_at_an_input(source, tmp_path):
    path = source.convert("coreml", labels=["a", "b", "c"]).save(tmp_path / "m.mlpackage")
    tail = nk.load(path, inputs=["logits"])
    assert accepted_operators(tail) == ["softmax", "classify"]
    np.testing.assert_allclose(
        tail.run(np.log(np.float32([[1, 1, 2]])))["scores"], [[0.25, 0.25, 0.5]], rtol=1e-6
    )


def test_state_is_shown_and_what_comes_before_it_can_be_cut_out():
    specs = [mb.TensorSpec((2,), types.fp16), mb.StateTensorSpec((2,), types.fp16)]

    @mb.program(specs, opset_version=ct.target.iOS18)
    def accumulate(x, total):
        step = mb.relu(x=x, name="step")
        new_total = mb.add(x=mb.read_state(input=total), y=step)
        return mb.coreml_update_state(state=total, value=new_total)

    live = apple_convert(
        accumulate, minimum_deployment_target=ct.target.iOS18, pass_pipeline=ct.PassPipeline.EMPTY
    )
    assert [str(spec) for spec in nk.load(live).file.state] == ["total: float16[2]"]
    with pytest.raises(nk.ModelError, match="expose_state"):
        nk.load(live).convert("onnx")
    head = nk.load(live, outputs=["step"])
    assert not head.file.state
    assert head.run(np.float16([-1, 2]))["step"].tolist() == [0, 2]


def test_each_function_is_a_signature_that_can_be_chosen(tmp_path):
    functions = ct.utils.MultiFunctionDescriptor()
    for name, build in {
        "tanh": lambda image: mb.tanh(x=image, name="y"),
        "exp": lambda image: mb.exp(x=image, name="y"),
    }.items():
        model = built_by_apple(build, FEEDS, target=ct.target.iOS18)
        functions.add_function(str(model.save(tmp_path / f"{name}.mlpackage")), "main", name)
    functions.default_function_name = "tanh"
    path = str(tmp_path / "both.mlpackage")
    with mock.patch("gc.collect"):
        ct.utils.save_multifunction(functions, path)
    assert list(nk.load(path).file.signatures) == ["tanh", "exp"]
    chosen = nk.load(path, signature="exp")
    assert list(chosen.file.signatures) == ["exp"]
    np.testing.assert_allclose(chosen.run(FEEDS)["y"], np.exp(FEEDS["image"]), rtol=1e-6)
    with pytest.raises(nk.ModelError, match="Choose from 'tanh', 'exp'"):
        nk.load(path, signature="main")

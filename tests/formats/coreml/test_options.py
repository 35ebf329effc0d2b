"""Images, labels, metadata and flexible shapes, as Apple's tools see them in the saved package."""

import coremltools as ct
import numpy as np
import pytest
from support.apple import accepted_operators
from support.coreml import from_text, small_cnn

import nbconvert_kit as nk
from nbconvert_kit.formats.coreml import worker

PIXELS = np.random.default_rng(0).integers(0, 256, (1, 3, 8, 8)).astype(np.float32)
COLOURS = ct.proto.FeatureTypes_pb2.ImageFeatureType


def description(package):
    assert package.comparison.verdict == "agrees"
    assert accepted_operators(package)
    return package.native.get_spec().description


@pytest.mark.parametrize("channels_last", [False, True])
def test_an_image_input_takes_pixels(channels_last, tmp_path):
    model = small_cnn("n,8,8,3" if channels_last else "n,3,8,8", channels_last=channels_last)
    scale, bias = np.float32([0.01, 0.02, 0.005]), np.float32([-1, -2, 0.5])
    package = model.convert("coreml", images={"image": {"scale": scale, "bias": bias, "color": "BGR"}})
    image = description(package).input[0].type.imageType
    assert (image.colorSpace, image.height, image.width) == (COLOURS.BGR, 8, 8)
    scaled = PIXELS.transpose(0, 2, 3, 1) * scale + bias
    expected = model.run({"image": scaled if channels_last else scaled.transpose(0, 3, 1, 2)})
    reloaded = nk.load(package.save(tmp_path / "m.mlpackage"))
    np.testing.assert_allclose(reloaded.run({"image": PIXELS})["scores"], expected["scores"], atol=1e-6)
    assert nk.compare(model, reloaded).verdict == "agrees"
    picture = worker.as_features(package.file.proto, {"image": PIXELS})["image"]
    assert picture.getpixel((2, 1)) == tuple(PIXELS[0, ::-1, 1, 2])


@pytest.mark.parametrize("labels", [["cat", "żubr", "owl"], [7, 8, 9]])
def test_a_classifier_has_the_form_that_apple_writes(labels):
    package = small_cnn("n,3,8,8").convert("coreml", labels=labels, precision="float16")
    found = description(package)
    assert (found.predictedFeatureName, found.predictedProbabilitiesName) == ("classLabel", "scores")
    assert [feature.type.WhichOneof("Type") for feature in found.output] == [
        "stringType" if labels[0] == "cat" else "int64Type",
        "dictionaryType",
    ]
    (spec,) = package.outputs
    assert str(spec) == "scores: float32[1, 3]"
    as_returned = dict(zip(labels[::-1], (0.5, 0.25, 0.125), strict=True))
    assert worker.as_tensor(package.file.proto, spec, as_returned).tolist() == [[0.125, 0.25, 0.5]]


def test_labels_from_a_file_and_metadata(tmp_path):
    (path := tmp_path / "labels.txt").write_bytes(b"\xef\xbb\xbfcat\r\ndog\r\nowl\r\n\r\n")
    metadata = {"author": "Ada", "description": "Pets", "version": 2, "license": "MIT", "run": "a1"}
    package = small_cnn().convert("coreml", labels=path, metadata=metadata)
    assert worker.labels_of(package.file.proto) == ["cat", "dog", "owl"]
    native = package.native
    assert (native.author, native.short_description, native.version, native.license) == (
        "Ada",
        "Pets",
        "2",
        "MIT",
    )
    assert native.user_defined_metadata["run"] == "a1"


@pytest.mark.parametrize("labels", [{2: "owl", 0: "cat", 1: "dog"}, {"1": "dog", "0": "cat", "2": "owl"}])
def test_labels_by_class_number_keep_their_names(labels):
    assert worker.labels_of(small_cnn().convert("coreml", labels=labels, check=False).file.proto) == [
        "cat",
        "dog",
        "owl",
    ]


def test_the_line_that_frees_a_size_works():
    model, shapes = small_cnn(), {"image": (1, 3, range(4, 9), 8)}
    with pytest.raises(nk.ModelError, match="only a free size can vary") as refusal:
        model.convert("coreml", shapes=shapes)
    freed = eval(str(refusal.value).partition("model = ")[2], {"model": model, "nk": nk})
    assert description(freed.convert("coreml", shapes=shapes))


def test_free_sizes_survive_with_stated_bounds(tmp_path):
    model = small_cnn("batch,3,height,width")
    assert [finding.code for finding in model.diagnose("coreml")] == ["unbounded_sizes"]
    package = model.convert("coreml", samples={"image": np.ones((2, 3, 9, 3000), np.float32)})
    array = package.native.get_spec().description.input[0].type.multiArrayType
    assert [(r.lowerBound, r.upperBound) for r in array.shapeRange.sizeRanges] == [
        (1, 64),
        (3, 3),
        (1, 2048),
        (1, 6000),
    ]
    assert array.shape == [1, 3, 9, 3000]
    reloaded = nk.load(package.save(tmp_path / "m.mlpackage"))
    assert (reloaded.inputs, reloaded.outputs) == (model.inputs, model.outputs)


def test_ranges_and_listed_shapes():
    model = small_cnn("n,3,h,w")
    ranged = description(model.convert("coreml", shapes={"image": (1, 3, range(4, 65), 16)})).input[0]
    assert [(r.lowerBound, r.upperBound) for r in ranged.type.multiArrayType.shapeRange.sizeRanges] == [
        (1, 1),
        (3, 3),
        (4, 64),
        (16, 16),
    ]
    choices = [[1, 3, 8, 8], [1, 3, 16, 12]]
    listed = description(model.convert("coreml", shapes={"image": choices})).input[0].type.multiArrayType
    assert [shape.shape for shape in listed.enumeratedShapes.shapes] == choices
    image = (
        description(model.convert("coreml", shapes={"image": choices}, images="image"))
        .input[0]
        .type.imageType
    )
    assert [(size.height, size.width) for size in image.enumeratedSizes.sizes] == [(8, 8), (16, 12)]


def test_several_lists_of_shapes_need_ios_18():
    model = from_text("(float[n] a, float[n] b) => (y) { y = Add(a, b) }")
    shapes = dict.fromkeys("ab", ((2,), (3,)))
    with pytest.raises(nk.ModelError, match="iOS 18"):
        model.convert("coreml", shapes=shapes)
    assert description(model.convert("coreml", shapes=shapes, minimum_deployment_target=ct.target.iOS18))


def test_lists_of_shapes_are_paired_by_position():
    model = from_text("(float[n] a, float[m] b) => (y) { y = Concat<axis=0>(a, b) }")
    shapes = {"a": [(2,), (2,), (3,)], "b": [(4,), (5,), (5,)]}
    inputs = description(model.convert("coreml", shapes=shapes, minimum_deployment_target="iOS18")).input
    lists = {f.name: [tuple(s.shape) for s in f.type.multiArrayType.enumeratedShapes.shapes] for f in inputs}
    assert lists == shapes
    with pytest.raises(nk.ModelError, match="equally long"):
        model.convert("coreml", shapes=shapes | {"b": [(4,), (5,)]}, minimum_deployment_target="iOS18")


def test_sizes_of_one_name_have_one_default_without_a_check():
    model = from_text("(float[n,2] a, float[2,n] b) => (y) { c = Transpose(a) y = Concat<axis=0>(c, b) }")
    a, b = model.convert("coreml", check=False).file.proto.description.input
    assert a.type.multiArrayType.shape[0] == b.type.multiArrayType.shape[1]


def test_a_classifier_keeps_its_other_outputs():
    model = from_text("(float[1,2] x) => (scores, sign) { scores = Softmax(x) sign = Less(x, scores) }")
    package = model.convert("coreml", labels=["no", "yes"])
    assert [feature.name for feature in description(package).output] == ["classLabel", "scores", "sign"]
    assert package.file.outline.nodes[-1].op == "classify"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minimum_deployment_target": "iOS13"}, "Choose from iOS15"),
        ({"minimum_deployment_target": "macOS12", "precision": "int8-weights"}, "needs iOS 16"),
        ({"images": "photo"}, "no input"),
        ({"images": {"image": {"mean": 1}}}, "scale, bias"),
        ({"images": {"image": {"bias": [1, 2]}}}, "lists of 3"),
        ({"images": {"image": {"color": "GRAYSCALE"}}}, "Three channels"),
        ({"shapes": {"image": (3, 8, 8)}}, "Give it 4 sizes"),
        ({"labels": {1: "cat", 2: "dog", 3: "owl"}}, "each class number, 0 to 2"),
        ({"labels": {"cat", "dog", "owl"}}, "is a list"),
        ({"shapes": {"image": "any"}}, "with ranges"),
        ({"labels": ["cat", "dog"]}, r"2 labels .* float32\[1, 3\]"),
        ({"labels": ["crane", "owl", "crane"]}, "'crane' twice"),
        ({"labels": "no such file"}, "can't be read"),
        ({"metadata": "mine"}, "dict"),
    ],
)
def test_a_wrong_option_says_what_is_expected(options, message):
    with pytest.raises(nk.ModelError, match=message):
        small_cnn().convert("coreml", **options)

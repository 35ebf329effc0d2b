import pytest
from support.lowered import converted, normal, parsed

import nbconvert_kit as nk


def test_one_error_lists_every_unsupported_operator_and_no_file_is_written(tmp_path):
    model = parsed(
        """g (float[6,6] x) => (float[6,6] y, float d, int32[6,6] bits) {
            [first] a = acme.Warp(x)  [second] b = acme.Warp(a)  [third] y = acme.Fold(b)
            [volume] d = Det(x)
            whole = Cast <to = 6> (x)  [mask] bits = BitwiseXor(whole, whole)
        }"""
    )
    with pytest.raises(nk.ModelError) as refusal:
        nk.load(model).convert("tflite").save(tmp_path / "model.tflite")
    for word in "Warp first second Fold third Det volume BitwiseXor mask nk.rewrite".split():  # noqa: SIM905
        assert word in str(refusal.value)
    assert not list(tmp_path.iterdir())
    errors = [finding for finding in nk.load(model).diagnose("tflite") if finding.severity == "error"]
    assert {node for finding in errors for node in finding.nodes} == {
        "first",
        "second",
        "third",
        "volume",
        "mask",
    }


def test_a_size_that_must_be_fixed_shows_the_inputs_to_pass():
    source = nk.load(parsed("g (float[1,n,1] x) => (float[1,?,2] y) { y = DFT(x) }"))
    with pytest.raises(nk.ModelError, match=r"inputs=\{'x': \(1, 1, 1\)\}"):
        source.convert("tflite")
    assert source.convert("tflite", inputs={"x": (1, 8, 1)}).comparison.verdict == "agrees"


def test_sizes_that_do_not_fit_the_weights_are_named():
    model = parsed("g (float[2,5] x) => (float[2,3] y) { [head] y = MatMul(x, w) }", w=normal(4, 3))
    with pytest.raises(nk.ModelError, match=r"5 columns by 4 rows.*head"):
        nk.load(model).convert("tflite")


def test_a_huge_constant_is_left_for_run_time():
    model = parsed(
        """g (float[1] x) => (float[1] y) <int64[2] shape = {2000, 2000}> {
            ones = ConstantOfShape <value = float[1] {1}> (shape)
            peak = ReduceMax <keepdims = 0> (ones)  y = Add(x, peak)
        }"""
    )
    assert converted(model).summary().size < 10_000

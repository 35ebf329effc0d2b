from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

import nbconvert_kit as nk
from nbconvert_kit.formats.tensorrt import devices, findings
from nbconvert_kit.formats.tensorrt.outcome import Outcome

pytest.importorskip("tensorrt_rtx")


def loaded(text):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')
    for node in proto.graph.node:
        node.name = f"block/{node.output[0]}"
    return nk.load(proto)


RELU = "g (float[n,4] x) => (float[n,4] y) { y = Relu(x) }"


def test_the_verdict_says_who_built_the_file_and_who_ran_it(monkeypatch):
    result = loaded(RELU).convert("tensorrt")
    assert result.comparison.verdict == "agrees"
    assert "built an engine" in result.comparison.reason
    assert result.history[-1].notes[-1].startswith("trtexec")
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    reason = loaded(RELU).convert("tensorrt").comparison.reason
    assert "onnxruntime ran it" in reason
    assert "built" not in reason


def test_what_the_rules_miss_and_the_parser_refuses_is_a_finding_by_layer(monkeypatch):
    monkeypatch.setattr(findings, "violations", lambda subject: [])
    model = loaded("g (float[1,4,4] x) => (float[1] y) { r = Relu(x) y = Det(r) }")
    [finding] = model.diagnose("tensorrt")
    assert (finding.severity, finding.nodes) == ("error", ("block/y",))
    with pytest.raises(nk.ModelError, match=r"refuses Det \(block/y\)"):
        model.convert("tensorrt")
    assert model.convert("tensorrt", check=False).comparison.verdict == "unchecked"


def test_diagnosing_and_then_converting_builds_once(monkeypatch):
    profiles, worker = [], devices.worker

    def build(model, profile, engine):
        profiles.append(profile)
        return worker.build(model, profile, engine)

    monkeypatch.setattr(devices, "worker", SimpleNamespace(version=worker.version, build=build))
    model = loaded(RELU)
    model.diagnose("tensorrt")
    assert "built an engine" in model.convert("tensorrt").comparison.reason
    assert profiles == [{"x": ((1, 4), (1, 4), (8, 4))}]


def test_ranges_that_the_model_doesnt_take_get_a_command_that_builds():
    model = loaded("g (float[n,4] x) => (float[2,2] y) { s = Constant<value_ints=[2,2]>() y = Reshape(x,s) }")
    notes = model.convert("tensorrt").history[-1].notes
    assert "--maxShapes=x:1x4" in notes[0]


def test_a_plugin_that_only_the_full_tensorrt_has_is_no_blocker():
    model = loaded("g (float[1,4] x) => (int64[2,?] y) { y = NonZero(x) }")
    assert {finding.severity for finding in model.diagnose("tensorrt")} == {"info"}


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "agrees"), (1.01, "differs")])
def test_an_engine_that_can_run_has_a_say_in_the_verdict(monkeypatch, factor, verdict):
    class WithGpu:
        def version(self):
            return "10.3.0", False

        def build(self, model, profile, engine):
            self.session = onnxruntime.InferenceSession(model)
            return Outcome("building", can_run=True)

        def run(self, engine, calls):
            return [{"y": self.session.run(None, feeds)[0] * np.float32(factor)} for feeds in calls]

    monkeypatch.setattr(devices, "worker", WithGpu())
    try:
        comparison = loaded(RELU).convert("tensorrt").comparison
    except nk.MismatchError as error:
        comparison = error.comparison
    assert comparison.verdict == verdict
    assert "the engine of TensorRT 10.3" in comparison.reason

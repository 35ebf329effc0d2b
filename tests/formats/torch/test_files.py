"""Exported programs and TorchScript, live and saved."""

from collections import OrderedDict

import numpy as np
import pytest

import nbconvert_kit as nk

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(3, 2)

    def forward(self, x):
        if x.sum() > 0:
            return self.dense(x)
        return -self.dense(x)


def test_a_saved_program_needs_trust_and_keeps_its_free_sizes(tmp_path):
    module = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    program = torch.export.export(module, (torch.rand(2, 3),), dynamic_shapes=[{0: torch.export.Dim("n")}])
    torch.export.save(program, tmp_path / "net.pt2")
    with pytest.raises(nk.ModelError, match="pass trust=True"):
        nk.load(tmp_path / "net.pt2")
    model = nk.load(tmp_path / "net.pt2", trust=True)
    x = torch.rand(5, 3)
    np.testing.assert_allclose(model.run(x.numpy())["output"], module(x).detach(), atol=1e-6)
    assert [match.name for match in model.find(op="Tanh")] == ["1/Tanh"]


def test_a_program_of_fixed_sizes_is_exported_directly_under_its_own_names():
    module = nn.Sequential(OrderedDict(wrapped_dense=nn.Linear(3, 2), last=nn.Tanh()))
    model = nk.load(torch.export.export(module, (torch.rand(2, 3),)))
    x = torch.rand(2, 3)
    np.testing.assert_allclose(model.run(x.numpy())["output"], module(x).detach(), atol=1e-6)
    assert [match.name for match in model.find(op="Gemm")] == ["wrapped_dense/Gemm"]
    assert model.change.source.export.is_direct


def test_a_branch_on_values_is_refused_at_its_line_and_converts_once_scripted(tmp_path):
    module = nn.Sequential(Gated())
    place = r"in 0 \(Gated\), at test_files.py, line \d+: `if x.sum\(\) > 0:`"
    with pytest.raises(nk.ModelError, match=rf"(?s)depends on a tensor's values.*torch.jit.script.*{place}"):
        nk.load(module, inputs=torch.rand(1, 3))
    torch.jit.script(module).save(tmp_path / "net.pt")
    with pytest.raises(nk.ModelError, match="pass trust=True"):
        nk.load(tmp_path / "net.pt", inputs=torch.rand(1, 3))
    model = nk.load(tmp_path / "net.pt", inputs=torch.rand(1, 3), free={"input": 0}, trust=True)
    for x in (torch.rand(4, 3), -torch.rand(2, 3)):
        np.testing.assert_allclose(model.run(x.numpy())["output"], module(x).detach(), atol=1e-6)

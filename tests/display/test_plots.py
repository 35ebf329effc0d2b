import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from support.compared import model_of, spec, unary
from support.planted import planted

import nbconvert_kit as nk
from nbconvert_kit.display.plots.comparison import plot

KINDS = ["overview", "layers", "scatter", "histogram", "maps", "top_k"]


@pytest.fixture(scope="module")
def faulty():
    clean, wrong, _, _ = planted(2)
    return nk.compare(clean, wrong.convert("tflite"), layers=True)


def texts(figure):
    return " ".join(text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text")))


@pytest.mark.parametrize("kind", KINDS)
def test_each_plot_is_a_figure_that_shows_itself(faulty, kind):
    figure = faulty.plot(kind)
    assert isinstance(figure, Figure)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_the_depth_plot_draws_each_layers_error_and_names_the_first(faulty):
    figure = faulty.plot("layers")
    np.testing.assert_allclose(
        figure.axes[0].lines[0].get_ydata(), [max(k.error, 1e-8) for k in faulty.layers]
    )
    assert faulty.first_divergence.name in texts(figure)


def test_nan_and_odd_names_are_drawn_as_they_are():
    name = "$\\nope{$ <b>"

    def rooted(op):
        return model_of(
            lambda g, x: g.add(op, x, name=name), [spec("x", (1, 2, 4, 4))], [spec(name, (1, 2, 4, 4))]
        )

    comparison = nk.compare(rooted("Abs"), rooted("Sqrt"), layers=True)
    for kind in ("overview", "maps"):
        figure = comparison.plot(kind)
        assert figure._repr_png_()
        assert name in texts(figure)


def test_a_plot_that_can_not_be_made_says_why():
    model = unary(lambda g, x: g.add("Relu", x), (1, 2, 4, 4))
    comparison = nk.compare(model, model)
    for kind, words in (("layers", "layers=True"), ("top_k", "scores"), ("pie", "Choose from")):
        with pytest.raises(nk.ModelError, match=words):
            comparison.plot(kind)
    assert "check=False" in texts(model.convert("onnx", check=False).comparison.plot())


def test_the_view_is_coloured_by_error(faulty, monkeypatch):
    monkeypatch.setattr(nk.Model, "view", lambda self, **options: (self, options))
    model, options = faulty.view()
    assert model is faulty.reference
    assert options["highlight"] == [faulty.first_divergence.name]
    assert options["errors"][faulty.layers[3].tensor] == faulty.layers[3].error


@pytest.mark.parametrize("kind", ["layers", "histogram", "maps"])
def test_a_long_name_stays_inside_a_narrow_plot(kind):
    name = "W" * 80

    def rooted(op):
        return model_of(
            lambda g, x: g.add(op, x, name=name), [spec("x", (1, 4, 5, 5))], [spec(name, (1, 4, 5, 5))]
        )

    figure = plot(nk.compare(rooted("Abs"), rooted("Relu"), layers=True), kind, None, width=4.2)
    figure.draw_without_rendering()
    named = [text for text in figure.findobj(Text) if "WW" in text.get_text()]
    assert named
    assert figure.get_figwidth() <= 4.2
    for text in named:
        assert 0 <= text.get_window_extent().x0 < text.get_window_extent().x1 <= figure.bbox.width


def test_a_layer_that_was_fused_has_one_name(tmp_path):
    source = nk.load(nk.examples.digits(tmp_path))
    wrong = source.patch(nk.fixes.set_attribute("conv2", "pads", [0, 0, 1, 1]), check=False)
    comparison = nk.compare(source, wrong.convert("tflite", check=False), layers=True)
    assert comparison.first_divergence.name == comparison.first_divergence.layer.name == "conv2"
    assert "relu2" not in [layer.name for layer in comparison.layers]
    assert comparison.layers[-1].error == pytest.approx(comparison.outputs[0].error)

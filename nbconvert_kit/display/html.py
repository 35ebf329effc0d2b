"""Results as plain HTML: no scripts, every text escaped, readable in any theme and with no kernel."""

import io
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.text import byte_size, counted, listed
from nbconvert_kit.display import descriptions
from nbconvert_kit.display.pictures import png_address
from nbconvert_kit.display.scene import MOST_VALUES_SHOWN, attribute_text
from nbconvert_kit.formats import registry
from nbconvert_kit.inspect.interfaces import abridged, scaling_text
from nbconvert_kit.verify.verdict import percent

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RESULT = "display/templates/result.html"
TEMPLATES = Path(__file__).with_name("templates")


def render(result: object) -> str:
    """Draw a result with the macro named after its class, from a file of that name or `results.html`."""
    kind = type(result).__name__
    own = TEMPLATES / f"{kind.lower()}.html"
    template = own.name if own.exists() else "results.html"
    try:
        return fill(RESULT, result=result, template=template, kind=kind)
    except ModelError:  # too damaged to summarise; its text says why
        return fill(RESULT, result=result, template=template, kind="")


def fill(template: str, /, **values: object) -> str:
    """`template` is a path inside the package."""
    return _environment().get_template(template).render(values)


def picture(figure: "Figure") -> str:
    """A matplotlib figure as the address of an image that holds it."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    return png_address(png.getvalue())


def _highlighted(code: str) -> Markup:
    """Pygments escapes the text. `results.css` has the colours."""
    import pygments
    from pygments.formatters.html import HtmlFormatter
    from pygments.lexers.python import PythonLexer

    spans = pygments.highlight(code, PythonLexer(), HtmlFormatter(nowrap=True, classprefix="nk-py-"))
    return Markup(f'<pre class="nk-source" tabindex="0">{spans}</pre>')


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["TITLES"] = registry.TITLES
    environment.globals["TARGETS"] = registry.TARGETS
    environment.globals["runtime"] = registry.runtime
    environment.filters.update(
        abridged=abridged,
        attribute_text=attribute_text,
        bytes=byte_size,
        counted=counted,
        described=descriptions.described,
        effect=descriptions.effect,
        highlighted=_highlighted,
        listed=listed,
        number="{:,}".format,
        percent=percent,
        scaling=scaling_text,
        statistics=_statistics,
        tone=descriptions.tone,
    )
    return environment


def _statistics(array: Array) -> str:
    if array.size <= MOST_VALUES_SHOWN or array.dtype.kind in "OSUc":
        return attribute_text(", ".join(map(str, array.flat[:MOST_VALUES_SHOWN])))
    values = array.astype(np.float32, copy=False)
    finite = values[np.isfinite(values)]
    facts = [f"{array.size - finite.size:,} NaN or infinite"] if finite.size < array.size else []
    if finite.size:
        facts.append(f"{finite.min():.3g} to {finite.max():.3g}")
        facts.append(f"mean {finite.mean(dtype=np.float64):.3g}, std {finite.std(dtype=np.float64):.3g}")
        facts.append(f"{np.mean(finite == 0):.0%} zeros")
    return ", ".join(facts)

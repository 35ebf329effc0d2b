"""The `nbconvert-kit` command: the same calls as in a notebook."""

import argparse
import ast
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TextIO, TypeVar

import nbconvert_kit as nk
from nbconvert_kit.core.text import printable
from nbconvert_kit.formats import registry

UNCHECKED = 3

Result = TypeVar("Result")
AddOption = Callable[..., object]


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status is 1 for a refusal, a blocker or a difference, 2 for wrong usage, and 3 for a
    conversion that was saved but is unchecked.
    """
    options = _parser().parse_args(arguments)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as in a worker
    try:
        return options.run(options)
    except nk.ModelError as error:
        _show(error, sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _show(result: object, file: TextIO | None = None) -> None:
    """A model's names could hold a terminal's control codes."""
    print(*map(printable, str(result).split("\n")), sep="\n", file=file, flush=True)


def _summary(options: argparse.Namespace) -> int:
    summary = _load(options).summary()
    _show(summary)
    if options.layers:
        _show(summary.to_pandas().to_string(index=False))
    return 0


def _diagnose(options: argparse.Namespace) -> int:
    findings = _load(options).diagnose(options.to, device=options.device)
    _show(findings)
    return int(any(finding.severity == "error" for finding in findings))


def _convert(options: argparse.Namespace) -> int:
    target = options.to or registry.SUFFIXES.get(Path(options.output).suffix.lower())
    if target is None:
        raise nk.ModelError(f"The name {options.output} doesn't tell the target. Pass --to.")
    model = _load(options)
    if options.expose_state:
        model = model.patch(nk.fixes.expose_state())
    if options.patch:
        model = model.patch()
    names = ("precision", "layout", "check", "max_error", "min_agreement", "io", "device", "tune")
    settings = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    converted = _call(
        model.convert, target, {"samples": _samples(options), **settings, **dict(options.settings)}
    )
    _save(converted, options.output)
    check = converted.conversion_check
    assert check
    if check.verdict == "unchecked" and options.check:
        return UNCHECKED
    return int(check.verdict == "differs")


def _combine(options: argparse.Namespace) -> int:
    models = {name: nk.load(source, trust=options.trust) for name, source in options.signatures}
    if len(models) < len(options.signatures):
        raise nk.ModelError("Two signatures have one name. Give each its own.")
    _save(nk.combine(**models), options.output)
    return 0


def _save(model: "nk.Model", output: str) -> None:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the verdict is printed below
        path = model.save(output)
    for step in model.history[1:-1]:
        _show(step.title)
    _show(f"{model}\nSaved {path}")


def _compare(options: argparse.Namespace) -> int:
    reference, candidate = _load(options), nk.load(options.candidate, trust=options.trust)
    scoring = {"truth": options.truth, "metric": options.metric}
    comparison = nk.compare(reference, candidate, _samples(options), layers=options.layers, **scoring)
    _show(comparison)
    return int(comparison.verdict != "agrees")


def _profile(options: argparse.Namespace) -> int:
    _show(_load(options).profile(_samples(options)))
    return 0


def _tradeoffs(options: argparse.Namespace) -> int:
    names = ("targets", "precisions", "max_error", "min_agreement")
    settings = {name: getattr(options, name) for name in names if getattr(options, name)}
    _show(nk.tradeoffs(_load(options), samples=_samples(options), **settings))
    return 0


def _load(options: argparse.Namespace) -> "nk.Model":
    names = ("outputs", "trust", "member", "signature", "cache_length")
    settings = {name: getattr(options, name) for name in names}
    inputs = dict(options.inputs) if options.inputs else None
    return _call(nk.load, options.model, {"inputs": inputs, **settings, **dict(options.load_settings)})


def _samples(options: argparse.Namespace) -> object:
    if not options.photo_settings:
        return options.samples
    if options.samples is None:
        raise nk.ModelError("--photos says how to prepare the photos of --samples FOLDER. Pass that too.")
    return _call(nk.photos, options.samples, dict(options.photo_settings))


def _call(function: Callable[..., Result], first: str, settings: Mapping[str, object]) -> Result:
    """The user has typed some of the names in `settings`."""
    try:
        inspect.signature(function).bind(first, **settings)
    except TypeError as error:
        raise nk.ModelError(f"A NAME=VALUE doesn't suit `{function.__name__}`: {error}.") from None
    return function(first, **settings)


def _input(text: str) -> tuple[str, list[int | None] | None]:
    name, equals, sizes = text.rpartition("=")
    if not equals:
        return text, None
    try:
        words = filter(None, sizes.replace("x", ",").split(","))
        return name, [None if word == "?" else int(word) for word in words]
    except ValueError:
        raise argparse.ArgumentTypeError(f"write a shape as in {name}=1,3,224,224") from None


def _named(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    return name, value


def _setting(text: str) -> tuple[str, object]:
    """The value is a Python literal, or else text."""
    name, value = _named(text)
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return name, value


def _add_settings(add: AddOption, flag: str, destination: str, purpose: str) -> None:
    add(
        flag, dest=destination, action="append", default=[], type=_setting, metavar="NAME=VALUE", help=purpose
    )


def _add_source(add: AddOption) -> None:
    add("model", help="a file, folder, archive, URL or Hugging Face id")
    add("--input", dest="inputs", action="append", type=_input, metavar="NAME[=1,3,?,?]", help="pin or cut")
    add("--output", dest="outputs", action="append", metavar="NAME", help="end the graph at this tensor")
    add("--member", help="which of several models in a folder or an archive")
    add("--signature", help="only this one of several")
    add("--cache-length", type=int, help="load a language model for generating, with a cache of this length")
    _add_settings(add, "--load", "load_settings", "another option of nk.load")


def _add_samples(add: AddOption) -> None:
    add("--samples", help="a folder of images, .npy or .npz files")
    _add_settings(add, "--photos", "photo_settings", "an option of nk.photos, such as mean=0.5")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nbconvert-kit", description=nk.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        run: Callable[[argparse.Namespace], int], purpose: str, *groups: Callable[[AddOption], None]
    ) -> AddOption:
        made = commands.add_parser(run.__name__[1:], help=purpose, description=purpose)
        made.set_defaults(run=run)
        made.add_argument("--trust", action="store_true", help="let the file's own code run")
        for add_group in groups:
            add_group(made.add_argument)
        return made.add_argument

    device = "for TFLite: gpu, npu or micro"
    add = command(_summary, "show inputs, outputs, operators and size", _add_source)
    add("--layers", action="store_true", help="also list every layer")

    add = command(_diagnose, "list what is wrong, and what blocks a target", _add_source)
    add("--to", choices=registry.TARGETS)
    add("--device", help=device)

    add = command(_convert, "convert, check and save", _add_source, _add_samples)
    add("output", help="where to save it")
    add("--to", choices=registry.TARGETS, help="by default, what the output's suffix says")
    add("--device", help=device)
    add("--precision", help="float32, float16, int8, int8-weights, int8-weights-only or int4-weights")
    add("--io", choices=("int8", "uint8"), help="integer inputs and outputs")
    add("--max-error", type=float, help="keep layers in a higher precision until the error is below this")
    add("--min-agreement", type=float, help="likewise, until this share of the answers is the same")
    add("--layout", choices=("channels_first", "channels_last"))
    add("--patch", action="store_true", help="also apply the recommended fixes that change results")
    add("--expose-state", action="store_true", help="make the model's state inputs and outputs")
    add("--no-tune", dest="tune", action="store_false", default=None, help="TFLite: plain layers")
    add("--no-check", dest="check", action="store_false")
    _add_settings(add, "--set", "settings", "one of the target's own options, such as opset=17")

    add = command(_compare, "run two models on the same inputs", _add_source, _add_samples)
    add("candidate", help="the model to judge against the first")
    add("--layers", action="store_true", help="find the first layer that differs")
    add("--truth", help="a .npy or text file with the right answer for each sample")
    add("--metric", help="accuracy, top5, iou, perplexity, mae or rmse")

    command(_profile, "time each layer, and measure the peak memory", _add_source, _add_samples)

    add = command(_tradeoffs, "measure size, latency and error at each precision", _add_source, _add_samples)
    add("--to", dest="targets", action="append", choices=registry.TARGETS)
    add("--precision", dest="precisions", action="append")
    add("--max-error", type=float, action="append")
    add("--min-agreement", type=float, action="append")

    add = command(_combine, "make one model with a signature for each of several")
    add("signatures", nargs="+", type=_named, metavar="NAME=MODEL")
    add("output", help="where to save it")
    return parser

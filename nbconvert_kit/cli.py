"""The `nbconvert-kit` command: the same calls as in a notebook."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

import nbconvert_kit as nk
from nbconvert_kit.core.text import printable
from nbconvert_kit.formats import registry

UNCHECKED = 3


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
    summary = _load(options.model, options).summary()
    _show(summary)
    if options.layers:
        _show(summary.to_pandas().to_string(index=False))
    return 0


def _diagnose(options: argparse.Namespace) -> int:
    findings = _load(options.model, options).diagnose(options.to)
    _show(findings)
    return int(any(finding.severity == "error" for finding in findings))


def _convert(options: argparse.Namespace) -> int:
    target = options.to or registry.SUFFIXES.get(Path(options.output).suffix.lower())
    if target is None:
        raise nk.ModelError(f"The name {options.output} doesn't tell the target. Pass --to.")
    model = _load(options.model, options)
    tuning: dict[str, Any] = {} if options.tune else {"tune": False}
    converted = (model.patch() if options.patch else model).convert(
        target,
        precision=options.precision,
        samples=options.samples,
        layout=options.layout,
        check=options.check,
        max_error=options.max_error,
        **tuning,
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the verdict is printed below
        path = converted.save(options.output)
    for step in converted.history[1:-1]:
        _show(step.title)
    _show(f"{converted}\nSaved {path}")
    check = converted.conversion_check
    assert check
    if check.verdict == "unchecked" and options.check:
        return UNCHECKED
    return int(check.verdict == "differs")


def _compare(options: argparse.Namespace) -> int:
    reference, candidate = _load(options.model, options), nk.load(options.candidate, trust=options.trust)
    comparison = nk.compare(reference, candidate, options.samples, layers=options.layers)
    _show(comparison)
    return int(comparison.verdict != "agrees")


def _load(source: str, options: argparse.Namespace) -> "nk.Model":
    inputs = dict(options.inputs) if options.inputs else None
    return nk.load(source, inputs=inputs, outputs=options.outputs, trust=options.trust, member=options.member)


def _input(text: str) -> tuple[str, list[int | None] | None]:
    name, equals, sizes = text.rpartition("=")
    if not equals:
        return text, None
    try:
        words = filter(None, sizes.replace("x", ",").split(","))
        return name, [None if word == "?" else int(word) for word in words]
    except ValueError:
        raise argparse.ArgumentTypeError(f"write a shape as in {name}=1,3,224,224") from None


def _parser() -> argparse.ArgumentParser:
    source = argparse.ArgumentParser(add_help=False)
    add: Callable[..., object] = source.add_argument
    add("model", help="a file, folder, archive or URL")
    add("--input", dest="inputs", action="append", type=_input, metavar="NAME[=1,3,?,?]", help="pin or cut")
    add("--output", dest="outputs", action="append", metavar="NAME", help="end the graph at this tensor")
    add("--member", help="which of several models in a folder or an archive")
    add("--trust", action="store_true", help="let the file's own code run")

    parser = argparse.ArgumentParser(prog="nbconvert-kit", description=nk.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], int], purpose: str) -> Callable[..., object]:
        made = commands.add_parser(run.__name__[1:], parents=[source], help=purpose, description=purpose)
        made.set_defaults(run=run)
        return made.add_argument

    samples = "a folder of images, .npy or .npz files"
    add = command(_summary, "show inputs, outputs, operators and size")
    add("--layers", action="store_true", help="also list every layer")

    add = command(_diagnose, "list what is wrong, and what blocks a target")
    add("--to", choices=registry.TARGETS)

    add = command(_convert, "convert, check and save")
    add("output", help="where to save it")
    add("--to", choices=registry.TARGETS, help="by default, what the output's suffix says")
    add("--precision", help="float32, float16, int8-weights or int8")
    add("--max-error", type=float, help="keep layers in float32 until the error is below this")
    add("--samples", help=samples)
    add("--layout", choices=("channels_first", "channels_last"))
    add("--patch", action="store_true", help="also apply the recommended fixes that change results")
    add("--no-tune", dest="tune", action="store_false", help="TFLite: plain layers, for a GPU or an NPU")
    add("--no-check", dest="check", action="store_false")

    add = command(_compare, "run two models on the same inputs")
    add("candidate", help="the model to judge against the first")
    add("--samples", help=samples)
    add("--layers", action="store_true", help="find the first layer that differs")
    return parser

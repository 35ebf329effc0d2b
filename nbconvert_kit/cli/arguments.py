"""The commands and their options."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import NoReturn

import nbconvert_kit as nk
from nbconvert_kit.cli import commands, values
from nbconvert_kit.formats import registry

AddOption = Callable[..., object]
"""The `add_argument` of a command, or of a section of its help."""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Without the usage, whose many lines would bury the message."""
        self.exit(2, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


def parser() -> ArgumentParser:
    """Its result has `run`, the command's function, and `usage`, which gives that command's options."""
    main = _Parser(prog="nbconvert-kit", description=nk.__doc__)
    subparsers = main.add_subparsers(required=True, metavar="COMMAND")

    def command(
        run: Callable[[Namespace], commands.Outcome], *sections: Callable[[ArgumentParser], None]
    ) -> AddOption:
        subparser = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run, usage=subparser.format_usage)
        for add_section in sections:
            add_section(subparser)
        return subparser.add_argument

    add = command(commands.summary, _loading)
    add("--layers", action="store_true", help="also list every layer")
    _report(add)

    add = command(commands.find, _loading)
    add("--op", dest="ops", action="append", metavar="OP", help="an operator, such as Conv")
    add("--name", help="a part of a node's or its output's name, or a pattern with *")

    add = command(commands.diagnose, _loading)
    _target(add, "what would block this target")

    add = command(commands.patch, _loading)
    add("output", help="where to save it")
    _report(add)

    add = command(commands.convert, _loading, _samples, _shrinking)
    add("output", help="where to save it; a name that ends in .py gives source code")
    _target(add, "by default, what the output's suffix says")
    add("--layout", choices=("channels_first", "channels_last"), help="of the inputs and outputs")
    add("--labels", metavar="FILE", help="for TFLite and Core ML: a class's name on each line")
    add("--no-tune", dest="tune", action="store_false", default=None, help="for TFLite: plain layers")
    add("--no-check", dest="check", action="store_false", help="save it without running it")
    _target_settings(add)
    _recording(add, required=False)
    _report(add)

    add = command(commands.compare, _loading, _samples)
    add("candidate", help="the model to judge against the first")
    add("--layers", action="store_true", help="find the first layer that differs")
    add("--truth", metavar="FILE", help="a .npy or text file with the right answer for each sample")
    add("--metric", help="accuracy, top5, iou, perplexity, mae or rmse")
    _report(add)
    _plot(add)

    add = command(commands.check, _loading)
    _recording(add, required=True)
    _report(add)

    add = command(commands.generate, _loading)
    add("--prompt", dest="prompts", action="append", metavar="TEXT", help="repeat it for several")
    add("--samples", metavar="FILE", help="in place of --prompt: token ids (.npy), or inputs by name (.npz)")
    add("--tokenizer", metavar="SOURCE", help="its folder or hf:// address; by default the model's")
    add("--max-new-tokens", type=int, default=20, metavar="COUNT", help="20 by default")

    add = command(commands.profile, _loading, _samples)
    profiled = [name for name in registry.TARGETS if registry.FORMATS[name].profiler]
    add("--to", choices=profiled, help="convert first, and give the times under the source's names")
    add("--precision", help="of that conversion")
    _plot(add)

    add = command(commands.tradeoffs, _loading, _samples)
    add("--to", dest="targets", action="append", choices=registry.TARGETS, help="repeat it for several")
    add("--precision", dest="precisions", action="append", metavar="PRECISION", help="likewise")
    add("--max-error", type=float, action="append", metavar="SHARE", help="a budget to try; likewise")
    add("--min-agreement", type=float, action="append", metavar="SHARE", help="a budget to try; likewise")
    _target_settings(add)
    _plot(add)

    add = command(commands.combine)
    add("signatures", nargs="+", type=values.named, metavar="NAME=MODEL", help="a signature, and its file")
    add("output", help="where to save it")
    _trust(add)
    _report(add)
    return main


def _loading(command: ArgumentParser) -> None:
    command.add_argument("model", help="a file, folder, archive or URL, or hf://org/name")
    add = command.add_argument_group("loading the model").add_argument
    add(
        "--input",
        dest="inputs",
        action="append",
        type=values.input_shape,
        metavar="NAME[=1,3,?,?]",
        help="start the graph at this tensor, or pin its sizes",
    )
    add("--output", dest="outputs", action="append", metavar="NAME", help="end the graph at this tensor")
    add("--member", metavar="NAME", help="which of several models in a folder or an archive")
    add("--signature", metavar="NAME", help="only this one of several")
    add(
        "--with",
        dest="signatures",
        action="append",
        default=[],
        type=values.named,
        metavar="NAME=MODEL",
        help="a further signature, from a file of its own",
    )
    add("--cache-length", type=int, metavar="TOKENS", help="load a transformers model for generating")
    _trust(add)
    _settings(add, "--load", "load_settings", "another option of nk.load, such as weights=net.params")
    add(
        "--fix",
        dest="fixes",
        action="append",
        default=[],
        type=values.fix,
        metavar="FIX",
        help="""first apply one of nk.fixes, such as reset_state or "rename('x', 'image')\"""",
    )
    add("--expose-state", action="store_true", help="then make the model's state inputs and outputs")
    add("--patch", action="store_true", help="then apply the recommended fixes, even if results change")


def _samples(command: ArgumentParser) -> None:
    add = command.add_argument_group("samples", "Without any, seeded ones are generated.").add_argument
    add("--samples", metavar="PATH", help="a folder of images, .npy or .npz files")
    _settings(add, "--photos", "photo_settings", "an option of nk.photos, such as mean=0.5")
    add("--texts", metavar="FILE", help="for a transformers model: a text on each line")


def _shrinking(command: ArgumentParser) -> None:
    add = command.add_argument_group("shrinking").add_argument
    add("--precision", help="float32, float16, int8, int8-weights, int8-weights-only or int4-weights")
    add("--io", choices=("int8", "uint8"), help="integer inputs and outputs")
    add("--max-error", type=float, metavar="SHARE", help="raise layers' precision until the error is this")
    add("--min-agreement", type=float, metavar="SHARE", help="likewise, until this share of answers stays")


def _trust(add: AddOption) -> None:
    add("--trust", action="store_true", help="let the file's own code run")


def _target(add: AddOption, purpose: str) -> None:
    add("--to", choices=registry.TARGETS, help=purpose)
    add("--device", help="for TFLite: gpu, npu or micro")


def _target_settings(add: AddOption) -> None:
    _settings(add, "--set", "settings", "another option of convert, such as opset=17")


def _recording(add: AddOption, *, required: bool) -> None:
    add(
        "--recorded",
        nargs=2,
        action="append",
        required=required,
        metavar=("INPUTS", "OUTPUTS"),
        help="one sample and what it gave elsewhere, as .npy or .npz files; repeat it for several",
    )


def _report(add: AddOption) -> None:
    kind = values.file_ending_in(".html")
    add("--report", type=kind, metavar="FILE", help="also write the steps, checks, plots and graph as HTML")


def _plot(add: AddOption) -> None:
    add("--plot", type=values.file_ending_in(".png", ".svg"), metavar="FILE", help="also save the plot")


def _settings(add: AddOption, flag: str, destination: str, purpose: str) -> None:
    add(
        flag,
        dest=destination,
        action="append",
        default=[],
        type=values.setting,
        metavar="NAME=VALUE",
        help=purpose,
    )

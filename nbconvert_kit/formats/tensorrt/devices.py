"""Puts a file to NVIDIA's own parser and builder, where they are installed."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from nbconvert_kit.core import progress
from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.devices import DeviceRun, Survey
from nbconvert_kit.core.errors import ModelError, UnavailableError, attempt
from nbconvert_kit.core.findings import BlockedError, Finding
from nbconvert_kit.core.model_file import cached
from nbconvert_kit.core.runtime import Runtime
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.core.text import listed, printable
from nbconvert_kit.core.translation import Request
from nbconvert_kit.formats.tensorrt import command, rules, write
from nbconvert_kit.formats.tensorrt.outcome import Outcome, Profile, Refusal, ShapeRange
from nbconvert_kit.formats.tensorrt.releases import NEWEST, Release, release_for
from nbconvert_kit.hub import requirements
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.topology import title
from nbconvert_kit.hub.values import all_nodes
from nbconvert_kit.workers.process import Worker

WORKER = Worker("TensorRT", "formats.tensorrt.worker")

if TYPE_CHECKING:
    from nbconvert_kit.formats.tensorrt import worker
else:
    worker = WORKER.module("formats.tensorrt.worker")

NOT_IN_RTX = frozenset({"DeformConv", "NonMaxSuppression", "NonZero", "RoiAlign", "ScatterElements"})
"""The full TensorRT has plugins or kernels for these that the edition for RTX lacks."""


def findings(source: OnnxFile, device: str | None) -> list[Finding]:
    found = write.blockers(source)
    if any(finding.severity == "error" for finding in found):
        return found
    try:
        proof, surveyed = _tried(write.write(source, Request()).file, {})
    except BlockedError as error:
        return [*found, *error.findings]
    return [*found, *surveyed.findings, Finding("no-blocker", "info", proof)]


def survey(file: OnnxFile, request: Request) -> Survey:
    proof, surveyed = _tried(file, request.example_shapes())
    if surveyed.runs:
        return replace(surveyed, remark=proof)
    return replace(surveyed, remark=f"onnxruntime ran it, not TensorRT. {proof}")


def _tried(file: OnnxFile, examples: command.ExampleShapes) -> tuple[str, Survey]:
    """A sentence on what is known, and the rest. Raises BlockedError for what TensorRT refuses."""
    release = release_for(requirements.tensorrt_version(file.proto))
    by_rules = f"TensorRT {release.version}: no documented blocker"
    if not find_spec("tensorrt") and not find_spec("tensorrt_rtx"):
        return f"{by_rules}. To have NVIDIA's builder try it, install the `tensorrt` extra.", Survey()
    failures: list[ModelError] = []
    with attempt(failures):
        version, is_for_rtx = worker.version()
    if failures:
        return f"{by_rules}. {failures[0]}", Survey()
    builder = f"TensorRT{' for RTX' if is_for_rtx else ''} {'.'.join(version.split('.')[:2])}"
    if not _speaks_for(release, version, is_for_rtx):
        return f"{by_rules}. The installed {builder} can't speak for that version.", Survey()

    progress.stage(f"building with {builder}", 0.85)
    (outcome, engine), advice = _best_build(file, release, examples)
    if outcome.inputs_holding_sizes:
        names = listed(map(repr, outcome.inputs_holding_sizes))
        return f"{builder} parsed it. To build, it needs a range for the values of {names}.", Survey()
    if outcome.refusals:
        excuse = _excuse(file, outcome, is_for_rtx, has_examples=bool(examples))
        if excuse:
            return f"{by_rules}. {builder} didn't build it, {excuse}.", Survey()
        raise BlockedError(_errors(file, outcome.refusals, builder))
    runs = (DeviceRun(f"the engine of {builder}", _Engine(engine, builder)),) if outcome.can_run else ()
    return f"{builder} built an engine from it.", Survey(runs, findings=advice)


def _speaks_for(release: Release, version: str, is_for_rtx: bool) -> bool:
    is_newest = is_for_rtx or int(version.partition(".")[0]) >= int(NEWEST.version)
    return is_newest if release is NEWEST else version.startswith(release.version)


class _Build(NamedTuple):
    outcome: Outcome
    engine: Blob
    """Written only where it can run."""


@cached
def _build_once(file: OnnxFile, ranges: tuple[tuple[str, ShapeRange], ...]) -> _Build:
    folder, engine = Blob.empty_folder(is_scratch=True), Blob(".engine", is_scratch=True)
    file.save(folder.path / "model.onnx")
    return _Build(worker.build(folder.path / "model.onnx", dict(ranges), engine.path), engine)


def _build(file: OnnxFile, profile: Profile) -> _Build:
    """A crash of the builder counts as a refusal."""
    failures: list[ModelError] = []
    with attempt(failures):
        return _build_once(file, tuple(profile.items()))
    return _Build(Outcome("building", (Refusal(None, str(failures[0])),)), Blob(is_scratch=True))


def _best_build(
    file: OnnxFile, release: Release, examples: command.ExampleShapes
) -> tuple[_Build, tuple[Finding, ...]]:
    """With the ranges of the printed command or, if the model doesn't take those, at one size."""
    profile = command.profile(file, examples)
    wide = _build(file, profile)
    outcome = wide.outcome
    if not profile or not outcome.refusals or outcome.last_stage == "parsing":
        return wide, ()
    one_size = {name: (usual, usual, usual) for name, (_, usual, _) in profile.items()}
    narrow = _build(file, one_size)
    if narrow.outcome.refusals:
        return narrow, ()
    message = (
        f"The model doesn't take every size in the ranges below: {_plain(outcome.refusals[0].reason)} "
        f"At one size it builds: {command.trtexec(file, release, examples, one_size)}"
    )
    return narrow, (Finding("tensorrt-profile", "warning", message),)


def _excuse(file: OnnxFile, outcome: Outcome, is_for_rtx: bool, *, has_examples: bool) -> str:
    """Why a refusal says nothing against the model; empty if it does."""
    nodes = file.proto.graph.node
    refused = [nodes[refusal.node] for refusal in outcome.refusals if _names_a_node(refusal, file)]
    suspects = refused or list(all_nodes(file.proto.graph))
    lacking = [
        node for node in suspects if rules.is_plugin(node) or (is_for_rtx and node.op_type in NOT_IN_RTX)
    ]
    if lacking and len(lacking) >= len(refused):
        return f"since it has no plugin for {listed(dict.fromkeys(node.op_type for node in lacking))}"
    if outcome.last_stage == "building" and command.profile(file, {}) and not has_examples:
        return "at the sizes that were guessed; `convert` tries it at sizes that the model runs at"
    return ""


def _names_a_node(refusal: Refusal, file: OnnxFile) -> bool:
    return refusal.node is not None and 0 <= refusal.node < len(file.proto.graph.node)


def _errors(file: OnnxFile, refusals: Sequence[Refusal], builder: str) -> list[Finding]:
    nodes = file.proto.graph.node
    layers: dict[tuple[str, str], list[str]] = defaultdict(list)
    for refusal in refusals:
        if refusal.node is not None and _names_a_node(refusal, file):
            named = [nodes[refusal.node]]
        else:  # the builder only mentions a layer in its text
            words = set(re.split(r"[\s\[\]{}(),]+|\.\.\.|:\s", refusal.reason))
            named = [node for node in nodes if node.name and node.name in words]
        operators = listed(dict.fromkeys(node.op_type for node in named)) if named else "the model"
        layers[operators, _plain(refusal.reason)] += map(title, named)

    errors = []
    for (operators, reason), names in layers.items():
        where = f" ({listed(names, 3)})" if names else ""
        message = (
            f"{builder} refuses {operators}{where}: {reason} Use nk.fixes.replace_node or cut. "
            "If your TensorRT is another version, `check=False` writes the file regardless."
        )
        errors.append(Finding("tensorrt-refused", "error", message, tuple(names)))
    return errors


def _plain(reason: str) -> str:
    """Without the places in NVIDIA's own source."""
    reason = re.sub(r" In \w+ at \S+:\d+", "", " ".join(reason.split()))
    return printable(reason.rstrip(".")) + "."


class _Engine(Runtime):
    def __init__(self, engine: Blob, title: str) -> None:
        self._engine = engine
        self.title = title

    def run_saved(self, calls: Sequence[Feeds]) -> list[Results]:
        failures: list[ModelError] = []
        with attempt(failures):
            return worker.run(self._engine.path, calls)
        # It built, so what stops it now is the driver or the GPU's memory.
        raise UnavailableError(f"{self.title} couldn't run its engine here. {failures[0]}")

    def run(self, calls: Sequence[Feeds], tensors: Sequence[str] | None = None) -> list[Results]:
        raise UnavailableError("An engine shows no inner tensors.")

"""The contract between a format and everything else. Each part is a module of the format's folder."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Protocol

from nbconvert_kit.core.editor import Editor, File_contra
from nbconvert_kit.core.model_file import File, ModelFile

if TYPE_CHECKING:
    from nbconvert_kit.core.description import Description
    from nbconvert_kit.core.devices import Device, Survey
    from nbconvert_kit.core.findings import Finding
    from nbconvert_kit.core.profiling import Cost, Timings
    from nbconvert_kit.core.runtime import Runtime
    from nbconvert_kit.core.specs import Feeds, Size, TensorSpec
    from nbconvert_kit.core.translation import Request, Translation
    from nbconvert_kit.hub.describing import Prepared
    from nbconvert_kit.hub.model import OnnxFile
    from nbconvert_kit.quantize.plans import Shrinker


class Loader(Protocol):
    """`load.py`."""

    def recognises(self, source: object, /) -> bool:
        """Whether this path or live object is of the format: by content, and importing no framework."""

    @property
    def read(self) -> Callable[..., ModelFile]:
        """Takes the source. Its keywords are options of `nk.load`, with `trust` if it needs that."""


class Diagnoser(Protocol[File_contra]):
    """`findings.py`."""

    def findings(self, file: File_contra, target: str | None, /) -> list[Finding]:
        """Faults of the file's own graph, and what keeps it from `target` before any lowering."""


class Translator(Protocol[File_contra]):
    """`to_onnx`."""

    def to_onnx(self, file: File_contra, /, *, trainable: bool) -> Translation[OnnxFile]:
        """The same model with the same interface. `trainable` leaves batch norm unfolded.

        Raises BlockedError, which lists all that can't be translated.
        """


class Runtimes(Protocol[File_contra]):
    """`runtime.py`."""

    def start(self) -> None:
        """Start up in the background, before there is a file to run."""

    def runtime_for(self, file: File_contra, /) -> Runtime: ...


class Writer(Protocol):
    """`write.py`."""

    def blockers(self, source: OnnxFile, /) -> list[Finding]: ...

    @property
    def write(self) -> Callable[..., Translation[ModelFile]]:
        """Takes an OnnxFile and a Request. Its keywords are the target's own options of `convert`."""


class Describer(Protocol):
    """`describing.py`, for a target whose files tell apps about images, labels and metadata."""

    def prepare(self, source: OnnxFile, options: Mapping[str, object], stated: Description, /) -> Prepared:
        """`options` are the target's own. Where they are silent, what the source has `stated` is kept."""


class Quantizer(Protocol):
    """`quantizer.py`."""

    def shrinker_for(self, source: OnnxFile, request: Request, options: Mapping[str, object], /) -> Shrinker:
        """`options` are the keywords of the writer."""


class Combiner(Protocol[File]):
    """`combine.py`."""

    def combine(self, files: Mapping[str, File], /) -> File:
        """One file with a signature for each, in this order, and with equal weights stored once.

        Inputs and outputs keep their names, and so do inner tensors within `with_signature`.
        """


class DeviceTools(Protocol[File_contra]):
    """`devices`."""

    def findings(self, source: OnnxFile, device: str | None, /) -> list[Finding]:
        """In place of the writer's `blockers`: those, and the layers that the device would not take."""

    def survey(self, file: File_contra, request: Request, /) -> Survey:
        """Put a written file to the device's own software, if that is here."""


class Profiler(Protocol[File_contra]):
    """`profiling.py`. Both measure the saved file in its stock runtime, on one thread."""

    def timings(self, file: File_contra, calls: Sequence[Feeds], /) -> Timings: ...

    def cost(self, file: File_contra, feeds: Feeds, /) -> Cost: ...


def _no_companions(path: Path) -> Iterable[str]:
    return ()


def _itself(path: Path) -> Path:
    return path


def _no_pins(inputs: Sequence[TensorSpec], options: Mapping[str, object]) -> dict[str, tuple[Size, ...]]:
    return {}


@dataclass(frozen=True)
class Format(Generic[File]):
    """A source has a loader and a translator, and a target has a writer. Every other part is optional."""

    name: str
    title: str
    suffixes: tuple[str, ...] = ()
    main_file: Callable[[Path], Path] = _itself
    """The one path that stands for all the files of a model."""
    companions: Callable[[Path], Iterable[str]] = _no_companions
    """The files that belong beside this one, relative to its folder."""
    folder_files: tuple[str, ...] = ()
    """Glob patterns of the files of a model that is a folder. One that ends in a slash may hold anything."""
    endings: tuple[str, ...] = ()
    """Glob patterns of what follows the common stem of a model's files."""
    loader: Loader | None = None
    diagnoser: Diagnoser[File] | None = None
    editor: Editor[File] | None = None
    translator: Translator[File] | None = None
    runtimes: Runtimes[File] | None = None
    """Without one, a model is run as its translation to ONNX, which can't vouch for it."""
    writer: Writer | None = None
    pins: Callable[[Sequence[TensorSpec], Mapping[str, object]], dict[str, tuple[Size, ...]]] = _no_pins
    """The free sizes of the inputs that these options of the writer fix."""
    is_trainable: bool = False
    """Whether people go on training what the writer makes."""
    describer: Describer | None = None
    quantizer: Quantizer | None = None
    profiler: Profiler[File] | None = None
    combiner: Combiner[File] | None = None
    """Without one, a file holds one signature, and a model with several is saved as a file for each."""
    options_for_combining: Mapping[str, object] = field(default_factory=dict)
    """The writer's defaults for signatures that are to share a file."""
    devices: Mapping[str, Device] = field(default_factory=dict)
    """The kinds of hardware that the writer has a Target for, besides the CPU."""
    device_tools: DeviceTools[File] | None = None

"""What keeps a Keras file from running or converting."""

import re
from collections.abc import Iterator, Sequence

from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.state import state_finding
from nbconvert_kit.core.text import listed
from nbconvert_kit.core.training import Choice, batch_norm_finding, dropout_finding
from nbconvert_kit.formats.keras import versions
from nbconvert_kit.formats.keras.architecture import Call, is_searchable
from nbconvert_kit.formats.keras.model import KerasFile
from nbconvert_kit.formats.keras.tracing import plain_trace
from nbconvert_kit.formats.tensorflow import format as tensorflow

_RANDOM = re.compile(r"\w*Dropout(\dD)?|GaussianNoise|Random[A-Z]\w+")
_LOOKUPS = ("TextVectorization", "StringLookup", "IntegerLookup")


def findings(file: KerasFile, target: str | None) -> list[Finding]:
    obstacles = file.obstacles
    from_config = list(_config_findings(file))
    if obstacles or not file.has_code or lookup_layers(file.architecture.calls):
        return obstacles + from_config
    # Only the graph shows what custom code does, such as ignoring its training flag.
    from_graph = tensorflow.findings.findings(plain_trace(file).graph, target)
    return [*filter(_asks_user, from_graph), *(finding for finding in from_config if not finding.fixes)]


def _asks_user(finding: Finding) -> bool:
    """The graph's other faults are repaired when it is translated."""
    return finding.code == "state" or any(isinstance(fix, Choice) for fix in finding.fixes)


def uses_batch_statistics(call: Call) -> bool:
    """A frozen batch norm uses its learned statistics in any mode."""
    return call.training and call.kind.endswith("BatchNormalization") and call.config.get("trainable", True)


def drops_at_random(call: Call) -> bool:
    if not call.training:
        return False
    settings = call.wrapped_config
    if _RANDOM.fullmatch(call.kind):
        return bool(settings.get("rate", True))
    return bool(settings.get("dropout") or settings.get("recurrent_dropout"))


def is_in_training_mode(call: Call) -> bool:
    return uses_batch_statistics(call) or drops_at_random(call)


def lookup_layers(calls: Sequence[Call]) -> list[str]:
    """Those that keep a vocabulary in a table, which no target has."""
    return [call.name for call in calls if call.kind in _LOOKUPS]


def _needs_table(call: Call) -> bool:
    """A vocabulary of integers is translated as a search."""
    return call.kind != "IntegerLookup" or not is_searchable(call.config)


def cut_advice(lookups: Sequence[str]) -> str:
    return f"Do that in your app, and feed the model the result: nk.load(..., inputs={list(lookups)})."


def overruled_training_flags(file: KerasFile) -> Finding | None:
    """The file asks for training mode, and the installed Keras predicts in inference mode all the same."""
    if file.stored.generation == 2 or versions.installed() >= versions.KEEPS_TRAINING_FLAGS:
        return None
    layers = [call.name for call in file.architecture.calls if is_in_training_mode(call)]
    if not layers:
        return None
    message = (
        f"Keras {versions.installed()} predicts in inference mode, although this model calls "
        f"{listed(layers)} with training=True, and so does a converted model. "
        f'To keep training mode: pip install "keras>={versions.KEEPS_TRAINING_FLAGS}"'
    )
    return Finding("training-flag-overruled", "warning", message, tuple(layers))


def _training_findings(file: KerasFile) -> Iterator[Finding]:
    if overruled := overruled_training_flags(file):
        yield overruled
        return
    calls = file.architecture.calls
    if norms := [call.name for call in calls if uses_batch_statistics(call)]:
        yield batch_norm_finding(norms)
    if dropouts := [call.name for call in calls if drops_at_random(call)]:
        yield dropout_finding(dropouts)


def _config_findings(file: KerasFile) -> Iterator[Finding]:
    yield from _training_findings(file)
    calls = file.architecture.calls
    if stateful := [call.name for call in calls if call.is_stateful]:
        yield state_finding([spec.name for spec in file.state] or stateful, stateful)
    if lookups := lookup_layers(list(filter(_needs_table, calls))):
        message = (
            f"No target can look values up in a vocabulary, as this model does in {listed(lookups)}. "
            f"{cut_advice(lookups)}"
        )
        yield Finding("lookup-layer", "error", message, tuple(lookups))
    convolutions = [call.name for call in calls if "Conv" in call.kind]
    if convolutions and file.stored.backend == "theano":
        message = (
            "This file was saved with Theano, whose convolution kernels are mirrored, and today's Keras "
            "reads them as they are. Mirror each kernel along its spatial axes, and save the model again."
        )
        yield Finding("theano-kernels", "error", message, tuple(convolutions))

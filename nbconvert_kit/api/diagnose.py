"""`Model.diagnose`."""

from dataclasses import replace

from nbconvert_kit.api.model import Model
from nbconvert_kit.api.patch import repair
from nbconvert_kit.api.signatures import left_out
from nbconvert_kit.core.errors import CancelledError, InternalError, ModelError, reading
from nbconvert_kit.core.findings import BlockedError, Finding, Findings
from nbconvert_kit.formats import registry

SEVERITIES = ("error", "warning", "info")


def diagnose(model: Model, target: str | None, device: str | None = None) -> Findings:
    """The file's own faults, then what would still block the target once they are repaired."""
    if target is not None:
        registry.writer(target)
    if device is not None:
        if target is None:
            raise ModelError(
                "A device belongs to a target. Name both: model.diagnose('tflite', device='gpu')"
            )
        registry.device(target, device)
    (_, default), *others = model.signatures.items()
    found = _findings(default, target, device)
    for name, signature in others:
        own = _findings(signature, target, device)
        errors = [finding for finding in own if _stops_conversion(finding)]
        if target is not None and errors:
            found.append(left_out(name, errors, target))
            continue
        known = {finding.message for finding in found}
        new = [finding for finding in own if finding.message not in known]
        found += [replace(finding, message=f"In {name!r}: {finding.message}") for finding in new]
    return Findings(sorted(found, key=lambda finding: SEVERITIES.index(finding.severity)))


def _stops_conversion(finding: Finding) -> bool:
    """`convert` applies a repair that keeps results by itself."""
    return finding.severity == "error" and not (finding.fixes and finding.fixes[0].keeps_results)


def _findings(model: Model, target: str | None, device: str | None) -> list[Finding]:
    with reading("this model"):
        found = list(registry.findings(model.file, target))
    if target is not None:
        seen = {(finding.code, finding.message) for finding in found}
        found += [new for new in _blockers(model, target, device) if (new.code, new.message) not in seen]
    if any(finding.severity == "error" for finding in found):
        found = [finding for finding in found if finding.code != "no-blocker"]
    return found


def _blockers(model: Model, target: str, device: str | None) -> list[Finding]:
    from nbconvert_kit.api.to_hub import as_onnx

    try:
        repaired = repair(model, may_change_results=True).file
        left = [finding for finding in registry.findings(repaired, target) if finding.severity == "error"]
        if left:
            return left
        hub = as_onnx(repaired).file
        tools = registry.FORMATS[target].device_tools
        if tools:
            return tools.findings(hub, device)
        return list(registry.writer(target).blockers(hub))
    except BlockedError as error:
        return list(error.findings)
    except (CancelledError, InternalError):
        raise
    except ModelError as error:
        return [Finding("not-translatable", "error", str(error))]

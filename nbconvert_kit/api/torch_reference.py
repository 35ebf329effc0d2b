"""A live PyTorch module as one side of `nk.compare`."""

from nbconvert_kit.api.model import Change, Model, check_model
from nbconvert_kit.core.generation import is_generating
from nbconvert_kit.formats.torch import opening, reading
from nbconvert_kit.formats.torch.model import GeneratingModule, Preparation, TorchModule


def as_reference(source: object, other: Model) -> Model:
    """The module as it is now, called as it was when `other` was loaded, or else on `other`'s inputs."""
    check_model(other, "compare")
    module = opening.live(source).module
    loaded = other.history[0].model.change
    earlier = loaded.source
    if is_generating(other.file):
        signatures = {name: other.file.with_signature(name) for name in other.signatures}
        known = earlier.preparation if isinstance(earlier, GeneratingModule) else Preparation()
        generating = GeneratingModule(module, signatures, known)
        return Model(generating, Change("Load", "model = module", source=generating))
    if isinstance(earlier, TorchModule) and (earlier.call.args or earlier.call.kwargs):
        file = TorchModule(module, earlier.call, earlier.outputs, earlier.export)
        return Model(file, Change("Load", loaded.code, samples=loaded.samples))
    return Model(reading.as_run(module, other.inputs), Change("Load", "model = module"))

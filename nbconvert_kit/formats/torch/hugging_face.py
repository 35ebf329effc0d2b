"""Opens a transformers model, with its processors and its labels."""

import contextlib
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedModel
from transformers.utils import logging as transformers_logging

from nbconvert_kit.core.errors import ModelError, UnavailableError
from nbconvert_kit.core.text import printable
from nbconvert_kit.formats.torch import preprocessing, repositories
from nbconvert_kit.formats.torch.hugging_face_example import example_for, modalities_of, start_token_of
from nbconvert_kit.formats.torch.isolation import mark_as_own
from nbconvert_kit.formats.torch.preprocessing import Modality, Preprocessor, Processor
from nbconvert_kit.formats.torch.quiet import quietly
from nbconvert_kit.formats.torch.source import Source

_LOADERS = {"text": "AutoTokenizer", "images": "AutoImageProcessor", "audio": "AutoFeatureExtractor"}


def live(model: PreTrainedModel) -> Source:
    """Its processors are taken from where it was loaded, if they are on this machine."""
    return _source(model, model.name_or_path, trust=False)


def saved(folder: Path, *, trust: bool) -> Source:
    if not trust and not repositories.has_files(folder, repositories.SAFE_WEIGHTS):
        raise UnavailableError(
            "This model's weights are a pickle, and opening one can run code from it. "
            "If you trust it, pass trust=True."
        )
    options = {"local_files_only": True, "trust_remote_code": trust}
    try:
        with _silently():
            described, _ = transformers.PretrainedConfig.get_config_dict(folder, local_files_only=True)
            model, report = _class_of(described, trust=trust).from_pretrained(
                str(folder),
                dtype=torch.float32,
                attn_implementation="eager",  # a config could otherwise name a kernel to download and run
                use_safetensors=None if trust else True,
                output_loading_info=True,
                **options,
            )
    except ModelError:
        raise
    except ImportError as error:
        raise UnavailableError(f"This model needs a further package. {str(error).strip()}") from error
    except Exception as error:
        cause = printable(str(error).strip().partition("\n")[0])
        raise ModelError(f"transformers {transformers.__version__} can't load this model: {cause}") from error
    mark_as_own(model)
    return _source(model, str(folder), trust=trust, missing_weights=frozenset(report["missing_keys"]))


def _class_of(config: dict[str, object], *, trust: bool) -> type[PreTrainedModel]:
    """The class that the model was saved from, head and all."""
    names, own_classes = config.get("architectures") or [], config.get("auto_map") or {}
    if not isinstance(names, list) or not isinstance(own_classes, dict):
        raise ModelError("Its config.json is damaged: `architectures` must be a list, and `auto_map` a dict.")
    own = [auto for auto, path in own_classes.items() if str(path).rpartition(".")[2] in names]
    if own and trust:
        return getattr(transformers, own[0])
    stock = getattr(transformers, str(names[0]), None) if names else None
    if isinstance(stock, type) and issubclass(stock, PreTrainedModel) and not own:
        return stock
    if own_classes and not trust:
        raise UnavailableError(
            "This model is defined by Python code in its repository. If you trust that code, pass trust=True."
        )
    if names and not own_classes:
        raise ModelError(
            f"transformers {transformers.__version__} has no class {printable(str(names[0]))}. "
            "Upgrade it, or build the model yourself and pass nk.load that."
        )
    return transformers.AutoModel


@contextlib.contextmanager
def _silently() -> Iterator[None]:
    has_bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        with quietly():
            yield
    finally:
        if has_bars:
            transformers_logging.enable_progress_bar()


def _source(
    model: PreTrainedModel, origin: str, *, trust: bool, missing_weights: frozenset[str] = frozenset()
) -> Source:
    processors = {}
    for modality in modalities_of(model):
        processor = _processor(modality, origin, trust=trust) if origin else None
        if processor is not None:
            processors[modality] = processor
    is_complete = bool(processors) and list(processors) == modalities_of(model)
    start_token = start_token_of(model)

    def preprocessor_for(inputs: preprocessing.Specs) -> Preprocessor | None:
        return Preprocessor(processors, tuple(inputs), start_token) if is_complete else None

    def tokenizer() -> Processor | None:
        """A model of speech or images has one only for what it writes."""
        if "text" in processors or not origin:
            return processors.get("text")
        return _processor("text", origin, trust=trust)

    example = partial(example_for, model, processors)
    return Source(model, example, _labels(model.config), preprocessor_for, missing_weights, tokenizer)


def _processor(modality: Modality, origin: str, *, trust: bool) -> Processor | None:
    with _silently(), contextlib.suppress(OSError, ValueError, TypeError, KeyError, ImportError):
        loader = getattr(transformers, _LOADERS[modality])
        processor = loader.from_pretrained(origin, local_files_only=True, trust_remote_code=trust)
        # Without a vocabulary's files, transformers makes a tokenizer that knows no word.
        is_empty = modality == "text" and len(processor) <= len(processor.all_special_ids) + 1
        return None if is_empty else processor
    return None


def _labels(config: transformers.PretrainedConfig) -> tuple[str, ...]:
    by_index = getattr(config, "id2label", None) or {}
    if all(re.fullmatch(r"LABEL_\d+", str(label)) for label in by_index.values()):  # placeholders
        return ()
    return tuple(str(by_index.get(index, index)) for index in range(max(by_index) + 1))

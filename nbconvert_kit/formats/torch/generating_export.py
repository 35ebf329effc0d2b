"""From a transformers model and a cache length to the exports of its signatures."""

from collections.abc import Callable, Iterator

import numpy as np
from transformers import GenerationMixin, PreTrainedModel

from nbconvert_kit.core import generation, progress
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.generation import IDS, MASK, Prompt
from nbconvert_kit.core.specs import Feeds, TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.torch import calling, causes, direct, greedy, reading
from nbconvert_kit.formats.torch.arguments import calls_for
from nbconvert_kit.formats.torch.call import Call, Lengths
from nbconvert_kit.formats.torch.generating import Signatures, layout_of
from nbconvert_kit.formats.torch.isolation import isolated
from nbconvert_kit.formats.torch.model import GeneratingModule, Preparation
from nbconvert_kit.formats.torch.nesting import Nested
from nbconvert_kit.formats.torch.quiet import quietly
from nbconvert_kit.formats.torch.source import Source
from nbconvert_kit.hub import runtime as onnx_runtime
from nbconvert_kit.hub import topology
from nbconvert_kit.hub.model import OnnxFile

CHUNK_LENGTH = 64
"""A longer chunk is hardly faster for each token on a CPU, and wastes more on a short prompt."""
SHORTEST_ENCODER = 64


def exported(source: Source, inputs: Nested, lengths: Lengths) -> GeneratingModule:
    model = source.module
    if not isinstance(model, PreTrainedModel) or not isinstance(model, GenerationMixin):
        raise ModelError(
            f"`cache_length` is for a transformers model that generates, and {type(model).__name__} doesn't. "
            "Load it with its head, as by AutoModelForCausalLM or AutoModelForSeq2SeqLM, or drop the option."
        )
    onnx_runtime.WORKER.start()
    progress.stage("running the module", 0.05)
    example = _encoder_example(model, source, inputs, lengths)
    signatures = _signatures(model, example, lengths)
    files: dict[str, OnnxFile] = {}
    for name, call in signatures.calls().items():
        progress.stage(f"exporting {name!r}", 0.2 + 0.1 * len(files))
        files[name] = _without_unread_inputs(_export(model, call, files.get(generation.DECODE), lengths))
        reading.refuse_missing_weights(source, files[name])
    notes = (*reading.notes_on(model), *_notes(model, signatures))
    preparation = Preparation(example, _preprocessor(source, example), source.tokenizer())
    return GeneratingModule(model, files, preparation, notes)


def _encoder_example(model: PreTrainedModel, source: Source, inputs: Nested, lengths: Lengths) -> Feeds:
    """One row. Text is padded to a fixed length."""
    takes_text = model.main_input_name == IDS
    if not model.config.is_encoder_decoder and (inputs is not None or lengths.encoder or not takes_text):
        raise ModelError(
            f"{type(model).__name__} has no encoder, so it can generate only from {IDS}, which need no "
            "`inputs=` or `encoder_length=`."
        )
    if not model.config.is_encoder_decoder:
        return {}
    if takes_text:
        if inputs is not None:
            raise ModelError("The encoder's text needs no `inputs=`. Set its length with `encoder_length=`.")
        longest = getattr(model.config, "max_position_embeddings", None) or np.inf
        length = lengths.encoder or int(min(max(lengths.cache, SHORTEST_ENCODER), longest))
        return {IDS: np.zeros((1, length), np.int32), MASK: np.ones((1, length), np.int32)}
    if lengths.encoder:
        raise ModelError("`encoder_length` is for text. For other sizes, pass an example as `inputs=`.")
    assert source.example
    call = calls_for(model, source.example().inputs if inputs is None else inputs, None)[0]
    return {name: array[:1] for name, array in call.example.items() if not name.startswith("decoder_")}


def _signatures(model: PreTrainedModel, example: Feeds, lengths: Lengths) -> Signatures:
    prompt = Prompt(() if example else (0, 0), example)
    [first] = greedy.continuations(model, [prompt])
    with isolated(model), quietly():
        layout = layout_of(model, greedy.inputs_of(model, first.prompt))
    assert first.logits is not None
    constants = {generation.DECODE: greedy.decode_constants(model, first.logits.shape[-1])}
    if example:
        constants[generation.ENCODE] = greedy.start_constants(model, first.prompt.tokens)
    chunk_length = lengths.prefill or min(CHUNK_LENGTH, lengths.cache)
    return Signatures(model, layout, example, constants, lengths.cache, chunk_length)


def _export(model: PreTrainedModel, call: Call, sharing: OnnxFile | None, lengths: Lengths) -> OnnxFile:
    file = direct.export(model, call, sharing, are_sizes_final=True)
    if file:
        return file
    try:
        calling.run(model, call, call.example)
    except ModelError as error:
        longest = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        limit = f" Its config has max_position_embeddings={longest}." if longest else ""
        raise ModelError(
            f"{type(model).__name__} doesn't run with a fixed cache of {lengths.cache:,} tokens: "
            f"{causes.of(error.__cause__ or error, model)}\n"
            f"If it has fewer positions than that, pass a smaller `cache_length`.{limit}"
        ) from error
    return reading.by_torch_export(model, call)


def _without_unread_inputs(file: OnnxFile) -> OnnxFile:
    """`prefill` stops at the last layer's keys and values, before that layer attends to the encoder."""
    model = file.draft()
    read = topology.prune(model.graph)
    inputs = [info for info in file.proto.graph.input if info.name in read]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    return OnnxFile(model, file.blobs)


def _preprocessor(source: Source, example: Feeds) -> Callable[..., Feeds] | None:
    """Of any length, since `nk.generate` pads a text itself."""
    names = list(example) or [IDS, MASK]
    dtypes = [np.dtype("int64") if name in (IDS, MASK) else example[name].dtype for name in names]
    return source.preprocessor_for([TensorSpec(*pair, None) for pair in zip(names, dtypes, strict=True)])


def _notes(model: PreTrainedModel, signatures: Signatures) -> Iterator[str]:
    yield (
        f"The cache holds {signatures.cache_length:,} tokens. 'prefill' takes {signatures.chunk_length:,} "
        "at a time. `nk.generate` runs the signatures."
    )
    if settings := greedy.unapplied_settings(model):
        yield f"`nk.generate` always picks the best token, without the config's {listed(settings, 10)}."

"""Pretrained models that generate: their greedy tokens from saved files, beside PyTorch's.

    python benchmarks/generating.py [--only REGEX] [--to onnx,tflite,coreml]

It downloads about 1 GB, and needs espeak-ng for speech. The prompts are not those of the check, and the
expected tokens are those of `generate` on the model as transformers loads it.
"""

import argparse
import re
import subprocess
import tempfile
import wave
from pathlib import Path

import numpy as np
import torch
import transformers

import nbconvert_kit as nk

NEW_TOKENS, CACHE_LENGTH = 20, 128
STORY = "The ferry left the island at noon with forty sheep, a piano and the doctor on board. "
MODELS = {
    "HuggingFaceTB/SmolLM2-135M": 4 * STORY + "When it reached the mainland,",
    "distilbert/distilgpt2": "The best way to learn a language is",
    "google/flan-t5-small": f"Translate English to German: {STORY}",
    "openai/whisper-tiny": STORY + "It came back in the evening with the post.",
}
"""Each with its prompt, which Whisper hears."""
SUFFIXES = {"onnx": ".onnx", "tflite": ".tflite", "coreml": ".mlpackage"}
SAMPLING_RATE = 16000


def speech(text: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "speech.wav")
        subprocess.run(["espeak-ng", "-w", path, text], check=True)
        with wave.open(str(path)) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
            places = np.arange(0, len(samples), file.getframerate() / SAMPLING_RATE)
    return np.interp(places, np.arange(len(samples)), samples).astype(np.float32)


def pytorchs(name: str) -> tuple[dict[str, torch.Tensor], list[int]]:
    """The feeds, and the new tokens."""
    config = transformers.AutoConfig.from_pretrained(name)
    module = getattr(transformers, config.architectures[0]).from_pretrained(name, dtype=torch.float32)
    if module.main_input_name == "input_ids":
        feeds = transformers.AutoTokenizer.from_pretrained(name)(MODELS[name], return_tensors="pt")
    else:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        feeds = extractor(speech(MODELS[name]), sampling_rate=SAMPLING_RATE, return_tensors="pt")
    result = module.generate(
        **feeds, max_new_tokens=NEW_TOKENS, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    return dict(feeds), result.sequences[0, -len(result.logits) :].tolist()


def saved_and_loaded(model: nk.Model, folder: Path) -> nk.Model:
    if model.format != "onnx":
        return nk.load(model.save(folder / f"model{SUFFIXES[model.format]}"))
    paths = {name: part.save(folder / f"{name}.onnx") for name, part in model.signatures.items()}
    return nk.combine(**{name: nk.load(path) for name, path in paths.items()})


def measure(name: str, targets: list[str]) -> None:
    feeds, expected = pytorchs(name)
    print(f"{name}: {transformers.AutoTokenizer.from_pretrained(name).decode(expected)!r}")
    model = nk.load(f"hf://{name}", cache_length=CACHE_LENGTH)
    print(f"  load: {model.comparison.headline}", flush=True)
    for target in targets:
        converted = model if target == model.format else model.convert(target)
        with tempfile.TemporaryDirectory() as folder:
            [tokens] = nk.generate(
                saved_and_loaded(converted, Path(folder)), feeds, max_new_tokens=NEW_TOKENS
            )
        result = f"the same {len(tokens)} tokens" if tokens.tolist() == expected else f"WRONG: {tokens}"
        check = converted.comparison
        print(f"  {target}: {result}; its check {check.verdict}, error {check.error:.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression for the models' names")
    parser.add_argument("--to", default="onnx,tflite,coreml")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for name in MODELS:
        if re.search(arguments.only, name):
            measure(name, arguments.to.split(","))


if __name__ == "__main__":
    main()

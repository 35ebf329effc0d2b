"""SmolLM2-135M as one forward pass of a fixed length, and text to calibrate and judge it on."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import nbconvert_kit as nk

REPOSITORY = "HuggingFaceTB/SmolLM2-135M"
LENGTH = 256
CALIBRATION_PASSAGES = 32
JUDGED_PASSAGES = 16


def passages(*, judged: bool) -> np.ndarray:
    """Token ids from the Python language reference. Calibration gets none from the half that judges."""
    from transformers import AutoTokenizer

    text = "\n\n".join(topics[name] for name in sorted(topics))
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))  # topics overlap
    ids = AutoTokenizer.from_pretrained(REPOSITORY)("\n".join(paragraphs), verbose=False)["input_ids"]
    whole = np.array(ids[: len(ids) // LENGTH * LENGTH], np.int32).reshape(-1, LENGTH)
    half = np.array_split(whole, 2)[judged]
    count = JUDGED_PASSAGES if judged else CALIBRATION_PASSAGES
    return half[np.linspace(0, len(half) - 1, count, dtype=int)]


def export(path: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)

        def forward(self, ids: torch.Tensor) -> torch.Tensor:
            embedded = self.model.get_input_embeddings()(ids)
            return self.model(inputs_embeds=embedded[None], use_cache=False).logits[0]

    model = nk.load(Logits().eval(), inputs={"ids": torch.zeros(LENGTH, dtype=torch.int32)})
    model.convert("tflite", tune=False, check=False).save(path)


def cross_entropy(logits: np.ndarray, ids: np.ndarray) -> float:
    """The mean over one passage, of each token given those before it."""
    shifted = logits[:-1] - logits[:-1].max(1, keepdims=True)
    chosen = shifted[np.arange(len(shifted)), ids[1:]]
    return float(np.mean(np.log(np.exp(shifted).sum(1)) - chosen))

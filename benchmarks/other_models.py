"""Architectures that are not in the corpus, from transformers' configurations with seeded weights.

    python benchmarks/other_models.py OUT_DIR [NAME...]    # as ONNX, in the layout of the corpus

Speed depends on the architecture, and not on what the weights have learned.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

FOR_TUNING = {
    "albert": ("albert", {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}),
    "convbert_small": (
        "convbert",
        {"hidden_size": 256, "embedding_size": 128, "intermediate_size": 1024, "num_attention_heads": 4},
    ),
    "deit_small": ("vit", {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}),
    "distilbert": ("distilbert", {}),
    "electra_small": ("electra", {}),
    "mobilenet_v1": ("mobilenet_v1", {"initializer_range": 0.15}),
    "poolformer_s12": ("poolformer", {}),
    "pvt_tiny": ("pvt", {}),
    "regnet_y400": (
        "regnet",
        {"hidden_sizes": [48, 104, 208, 440], "depths": [1, 3, 6, 6], "groups_width": 8},
    ),
    "resnet18": ("resnet", {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}),
    "segformer_b0": ("segformer", {}),
}
HELD_OUT = {
    "bit_s": ("bit", {"depths": [1, 1, 2, 1]}),
    "convnextv2_atto": ("convnextv2", {"hidden_sizes": [40, 80, 160, 320], "depths": [2, 2, 6, 2]}),
    "cvt_13": ("cvt", {}),
    "focalnet_tiny": ("focalnet", {"hidden_sizes": [192, 384, 768, 768]}),
    "levit_128s": ("levit", {}),
    "mobilevitv2": ("mobilevitv2", {}),
    "mpnet_small": ("mpnet", {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}),
    "roformer_small": (
        "roformer",
        {
            "hidden_size": 384,
            "embedding_size": 384,
            "intermediate_size": 1536,
            "num_attention_heads": 6,
            "num_hidden_layers": 6,
            "vocab_size": 12000,
        },
    ),
    "swiftformer_xs": ("swiftformer", {}),
    "textnet_tiny": ("textnet", {}),
}
"""The default. They are only measured, so that the figures say what another model can expect."""


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


def build(name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    """The module in eval mode, and an input."""
    torch.manual_seed(0)
    kind, settings = (FOR_TUNING | HELD_OUT)[name]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))
    is_text = model.main_input_name == "input_ids"
    example = torch.randint(1000, 2000, (1, 64)) if is_text else torch.rand(1, 3, 224, 224)
    module = FirstOutput(model)
    # With their default statistics, batch norms let the values fade to nothing.
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = None
    if norms:
        with torch.no_grad():
            module.train()(torch.cat([example, 2 * example.flip(-1) - 1]))
    return module.eval(), example


def write_case(name: str, folder: Path) -> None:
    module, example = build(name)
    folder.mkdir(parents=True, exist_ok=True)
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(module, (example,), folder / "model.onnx", external_data=False, verbose=False, **names)
    with torch.no_grad():
        np.savez(folder / "io.npz", **{"in:x": example.numpy(), "out:y": module(example).numpy()})
    facts = {"model": "model.onnx", "expect": "convert", "inputs": {"x": example.shape}, "outputs": ["y"]}
    (folder / "case.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    for model_name in sys.argv[2:] or HELD_OUT:
        write_case(model_name, Path(sys.argv[1], model_name))

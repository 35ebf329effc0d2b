"""transformers models, tiny and seeded."""

import json

import numpy as np
import pytest

import nbconvert_kit as nk

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "train", "is", "late", "never"]


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        max_position_embeddings=40,
        id2label={0: "no", 1: "yes"},
        initializer_range=0.5,
        **SMALL,
    )
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    return tmp_path


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_repository_loads_with_its_labels_and_tokenizer(folder, monkeypatch):
    asked = []

    def snapshot_download(name, **options):
        asked.append((name, options["revision"], options["allow_patterns"]))
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    model = nk.load("hf://owner/tiny@v1")
    assert {request[:2] for request in asked} == {("owner/tiny", "v1")}
    assert not any(pattern.endswith((".py", ".bin")) for request in asked for pattern in request[2])
    assert model.labels == ("no", "yes") and model.comparison.verdict == "agrees"
    assert {spec.shape for spec in model.inputs} == {("batch", "length")}
    texts = ["the train is never late", "late"]
    module = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = module(
        **transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    )
    np.testing.assert_allclose(
        model.run(model.preprocess(texts))["logits"], expected.logits.detach(), atol=1e-5
    )


def test_a_live_model_needs_no_inputs_and_keeps_the_sizes_that_it_insists_on():
    module = transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **SMALL))
    model = nk.load(module)
    assert [str(spec) for spec in model.inputs] == ["pixel_values: float32[batch, 3, 16, 16]"]
    assert [spec.name for spec in model.outputs] == ["last_hidden_state", "pooler_output"]
    assert model.comparison.verdict == "agrees" and model.labels == ()


def test_bare_shapes_get_the_models_own_types(folder):
    model = nk.load(folder, inputs={"input_ids": [1, 6], "attention_mask": [1, 6]})
    assert [str(spec) for spec in model.inputs] == ["input_ids: int64[1, 6]", "attention_mask: int64[1, 6]"]
    assert model.comparison.verdict == "agrees"


def test_a_repositorys_own_code_needs_trust(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_config(folder, architectures=["Own"], auto_map={"AutoModel": "own.Own", "AutoConfig": "own.Config"})
    with pytest.raises(nk.ModelError, match="pass trust=True"):
        nk.load(folder)
    assert not (folder / "ran").exists()


def test_pickled_weights_need_trust(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(nk.ModelError, match="pass trust=True"):
        nk.load(folder)


def test_a_head_that_the_file_lacks_is_not_made_up(folder):
    edit_config(folder, architectures=["BertForQuestionAnswering"])
    with pytest.raises(nk.ModelError, match=r"lacks weights.*qa_outputs"):
        nk.load(folder, free={})

"""Tiny seeded models that generate, against PyTorch's own `generate`."""

import pickle

import numpy as np
import pytest

import nbconvert_kit as nk

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

CACHE, CHUNK = 32, 5
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *["the", "train", "to", "coast", "leaves", "at", "seven", "and", "a", "good", "soup"],
]
SUFFIXES = {"tflite": ".tflite", "onnx": ".onnx", "coreml": ".mlpackage"}
DECODER = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.4,
    "eos_token_id": None,
    "pad_token_id": 0,
}


def seeded(kind, config):
    torch.manual_seed(0)
    return kind(config).eval()


def llama():
    return seeded(transformers.LlamaForCausalLM, transformers.LlamaConfig(**DECODER))


def mistral():
    return seeded(transformers.MistralForCausalLM, transformers.MistralConfig(**DECODER, sliding_window=4))


def gpt2():
    sizes = {"vocab_size": 40, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": CACHE}
    tokens = {"bos_token_id": None, "eos_token_id": None}
    return seeded(
        transformers.GPT2LMHeadModel, transformers.GPT2Config(**sizes, **tokens, initializer_range=0.4)
    )


def t5():
    sizes = {"vocab_size": 40, "d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(
        **sizes, decoder_start_token_id=0, eos_token_id=None, initializer_factor=2.0
    )
    module = seeded(transformers.T5ForConditionalGeneration, config)
    module.decoder.final_layer_norm.weight.data.normal_()  # or it would repeat the token that it is fed
    return module


def whisper():
    config = transformers.WhisperConfig(
        vocab_size=40,
        d_model=16,
        num_mel_bins=8,
        max_source_positions=6,
        init_std=0.4,
        encoder_layers=1,
        encoder_attention_heads=2,
        encoder_ffn_dim=8,
        decoder_layers=1,
        decoder_attention_heads=2,
        decoder_ffn_dim=8,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=1,
        decoder_start_token_id=2,
    )
    module = seeded(transformers.WhisperForConditionalGeneration, config)
    module.generation_config = transformers.GenerationConfig(
        pad_token_id=0,
        eos_token_id=1,
        decoder_start_token_id=2,
        no_timestamps_token_id=39,
        lang_to_id={"<|en|>": 3, "<|fr|>": 4, "<|de|>": 5},
        forced_decoder_ids=[[1, None], [2, 6]],
        suppress_tokens=list(range(15)),
        begin_suppress_tokens=list(range(15, 30)),
    )
    return module


def ids(*shape):
    return np.random.default_rng(shape).integers(1, 40, shape)


def pytorchs(module, feeds, count):
    tensors = {name: torch.from_numpy(value) for name, value in feeds.items()}
    result = module.generate(
        **tensors, max_new_tokens=count, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    return result.sequences[:, -len(result.logits) :].numpy()


def load(module):
    return nk.load(module, cache_length=CACHE, prefill_length=CHUNK)


def saved_and_loaded(model, folder):
    path = model.save(folder / f"model{SUFFIXES[model.format]}")
    if model.format != "onnx":
        return nk.load(path)
    others = {name: nk.load(folder / f"model.{name}.onnx") for name in list(model.signatures)[1:]}
    return nk.combine(decode=nk.load(path), **others)


@pytest.fixture(scope="module")
def module():
    return llama()


@pytest.fixture(scope="module")
def model(module):
    return load(module)


@pytest.fixture(scope="module")
def lite(model):
    return model.convert("tflite")


@pytest.mark.parametrize(
    ("make", "targets", "feeds"),
    [
        (mistral, ["tflite", "coreml"], {"input_ids": ids(1, 13)}),
        (gpt2, ["onnx"], {"input_ids": ids(2, 3)}),
        (t5, ["tflite", "onnx"], {"input_ids": ids(1, 40)}),
        (
            whisper,
            ["coreml"],
            {"input_features": np.random.default_rng(0).normal(size=(3, 8, 12)).astype("f")},
        ),
    ],
)
def test_saved_files_give_pytorchs_tokens(make, targets, feeds, tmp_path):
    module = make()
    expected = pytorchs(module, feeds, 20)
    assert len(set(expected.flat)) > 2
    model = load(module)
    assert set(model.signatures) - {"encode"} == {"prefill", "decode"}
    for target in targets:
        converted = model.convert(target)
        assert converted.comparison.verdict == "agrees"
        tokens = nk.generate(saved_and_loaded(converted, tmp_path), feeds, max_new_tokens=20)
        np.testing.assert_array_equal(tokens, expected, strict=True)


@pytest.mark.parametrize("length", [1, 2, CHUNK, CHUNK + 1, CHUNK + 2, 2 * CHUNK + 1, CACHE - 1, CACHE])
def test_a_prompt_of_any_length_can_fill_the_cache(module, lite, length):
    feeds, count = {"input_ids": ids(1, length)}, CACHE + 1 - length
    np.testing.assert_array_equal(
        nk.generate(lite, feeds, max_new_tokens=count), pytorchs(module, feeds, count)
    )
    with pytest.raises(nk.ModelError, match=f"max_new_tokens={count},.*cache_length={CACHE + 1}"):
        nk.generate(lite, feeds, max_new_tokens=count + 1)


def test_the_cache_is_updated_by_one_operator_and_no_head_is_repeated(lite):
    assert len(lite.find(op="DYNAMIC_UPDATE_SLICE")) == 4
    assert not lite.find(op="BROADCAST_TO")


def test_padded_rows_end_by_themselves():
    module = llama()
    feeds = {"input_ids": ids(2, 8), "attention_mask": np.array([[1] * 8, [0] * 5 + [1] * 3])}
    module.generation_config.eos_token_id = [int(pytorchs(module, feeds, 9)[1, 2])]
    module.generation_config.pad_token_id = 7
    expected, model = pytorchs(module, feeds, 9), load(module)
    assert expected.shape[1] > 3 and (expected[1, 3:] == 7).all()
    np.testing.assert_array_equal(nk.generate(model, feeds, max_new_tokens=9), expected)
    padded_on_the_right = {name: np.roll(value[1], 3) for name, value in feeds.items()}
    np.testing.assert_array_equal(nk.generate(model, padded_on_the_right), expected[1:, :3])

    endless = load(llama())  # the same logits, and no end token
    assert nk.compare(model, endless, samples=feeds).reason.startswith(
        "in the generated tokens, 'tokens' differs"
    )


def test_decode_alone_generates_and_converts_as_any_model(module, model):
    decode, feeds = model.signatures["decode"].convert("tflite"), {"input_ids": ids(1, 7)}
    assert decode.comparison.verdict == "agrees"
    np.testing.assert_array_equal(nk.generate(decode, feeds), pytorchs(module, feeds, 20))


def test_the_live_module_is_compared_as_it_is_now(lite):
    changed = llama()
    assert nk.compare(changed, pickle.loads(pickle.dumps(lite))).verdict == "agrees"
    changed.model.layers[1].self_attn.k_proj.weight.data *= 1.01
    assert nk.compare(changed, lite).verdict == "differs"


def test_a_fault_at_the_last_place_of_the_cache_is_found():
    module = gpt2()
    model = load(module)
    module.transformer.wpe.weight.data[-1] = 0
    assert nk.compare(module, model).verdict == "differs"


def test_a_model_that_takes_its_cache_to_end_at_the_last_token_is_refused():
    sizes = {
        "vocab_size": 40,
        "hidden_size": 8,
        "num_layers": 1,
        "num_heads": 2,
        "max_position_embeddings": CACHE,
    }
    config = transformers.GPTNeoConfig(**sizes, attention_types=[[["local"], 1]], window_size=4)
    with pytest.raises(nk.MismatchError, match="Without `cache_length`"):
        load(seeded(transformers.GPTNeoForCausalLM, config))


def test_the_check_shows_both_texts_and_judges_a_lower_precision(tmp_path):
    llama().save_pretrained(tmp_path)
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}).save_pretrained(
        tmp_path
    )
    model = nk.load(tmp_path, cache_length=CACHE)
    assert nk.generate(model, model.preprocess(["the train", "a good soup"]), max_new_tokens=3).shape == (
        2,
        3,
    )
    small = model.convert("tflite", precision="int8-weights", samples=model.preprocess("seven and a train"))
    prompt, first, second = small.comparison.notes[-3:]
    assert "the train to the coast" in prompt and first.startswith("ONNX") and second.startswith("TFLite")
    assert "seven and a train" not in repr(small.comparison)
    assert small.comparison.precision == "int8" and small.comparison.observations.in_float32
    assert "samples=" in small.history.code


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"ids": ids(1, 3)}, "takes 'input_ids'"),
        ("the train", "preprocess"),
        ([[1, 2], [3]], "Pad them"),
        ([1, 40], "from 0 to 39"),
        ({"input_ids": ids(1, 2), "attention_mask": [[0, 0]]}, "is empty"),
        ({"input_ids": ids(2, 2), "attention_mask": [[1, 1]]}, "one row for each"),
        (ids(1, CACHE + 1), "Shorten the prompt"),
    ],
)
def test_a_bad_prompt_is_refused(lite, feeds, message):
    with pytest.raises(nk.ModelError, match=message):
        nk.generate(lite, feeds, max_new_tokens=1)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (gpt2, {"cache_length": CACHE + 1}, f"max_position_embeddings={CACHE}"),
        (gpt2, {"cache_length": 0}, "from 2 to"),
        (gpt2, {"cache_length": 8, "prefill_length": 9}, "can't be over"),
        (gpt2, {"prefill_length": 8}, "Pass `cache_length` too"),
        (lambda: gpt2().transformer, {"cache_length": 8}, "AutoModelForCausalLM"),
    ],
)
def test_a_cache_that_cannot_be_made_is_refused(make, options, message):
    with pytest.raises(nk.ModelError, match=message):
        nk.load(make(), **options)

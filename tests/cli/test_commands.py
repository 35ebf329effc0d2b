"""The command, with each next step that its messages give."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support.onnx_text import convnet, normal, parsed, run
from support.tflite_files import in_litert, lstm_file

import nbconvert_kit as nk
from nbconvert_kit.cli import main
from nbconvert_kit.cli.arguments import parser
from nbconvert_kit.cli.hints import options_for
from nbconvert_kit.formats.tflite import write as tflite

WORDS = ["[UNK]", "zero", "one", "two", "three", "four"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a line in a folder that holds m.onnx, and returns all that it printed."""
    monkeypatch.chdir(tmp_path)
    onnx.save(convnet(), "m.onnx")

    def run_line(line, status=0):
        try:
            actual = main(shlex.split(line))
        except SystemExit as exit:
            actual = exit.code
        printed = "".join(capsys.readouterr())
        assert actual == status, printed
        return printed

    return run_line


@pytest.fixture
def counter(command):
    """Writes counter.onnx, a decoder that follows each token with the next one."""
    cache = "float[1, 1, 16, 2]"
    text = f"""g (int64[1, 1] input_ids, int64[1] position, {cache} key_0, {cache} value_0)
        => (float[1, 1, {len(WORDS)}] logits, {cache} key_0_next, {cache} value_0_next) {{
        logits = Gather (table, input_ids)  key_0_next = Neg (key_0)  value_0_next = Neg (value_0)
    }}"""
    onnx.save(parsed(text, table=np.roll(np.eye(len(WORDS), dtype=np.float32), 1, axis=1)), "counter.onnx")


def test_find_lists_every_match(command):
    lines = command("find m.onnx --op conv --op matmul").splitlines()
    assert [line.split()[0] for line in lines] == ["name", "conv", "dense"]
    assert "No node matches" in command("find m.onnx --name absent")


def test_fixes_and_labels_reach_the_saved_file(command):
    Path("labels.txt").write_text("\n".join("abcdefghij"))
    fixes = """--fix "nk.fixes.preprocess('image', scale=1/4)" --fix "rename('image', 'pixels')" """
    command(f"convert m.onnx m.tflite --labels labels.txt {fixes}")
    image = normal(1, 3, 8, 8)
    expected = run(convnet(), image=image / 4)[0]
    np.testing.assert_allclose(in_litert(Path("m.tflite"), pixels=image)["scores"], expected, atol=1e-5)
    assert "Labels: a, b, c" in command("summary m.tflite")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("summary m.onnx --fix renam", "Did you mean 'rename'"),
        ("summary m.onnx --fix rename(x)", "with literals"),
        ("""summary m.onnx --fix "rename(open('made', 'w'), 'x')" """, "with literals"),
        ("""summary m.onnx --fix "rename('a', 'b')('c', 'd')" """, "with literals"),
        ("""summary m.onnx --fix "rename('x')" """, "don't suit rename"),
        ("summary m.onnx --report m.onnx", "must end in .html"),
        ("profile m.onnx --plot times.txt", "must end in .png"),
        ("check m.onnx", "--recorded"),
    ],
)
def test_wrong_usage_is_explained_in_two_lines(command, line, words):
    printed = command(line, status=2)
    assert words in printed and len(printed.splitlines()) == 2
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


def test_advice_in_python_comes_with_the_options_that_follow_it(command):
    Path("photos").mkdir()
    for number in range(4):
        pixels = np.random.default_rng(number).integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(f"photos/{number}.png")
    line = "convert m.onnx small.onnx --precision int8 --no-check"
    assert "--samples PATH" in command(line, status=1)
    *_, imagenet, _, zero_to_one, _ = command(f"{line} --samples photos", status=1).splitlines()
    assert "Saved" in command(f"{line} --samples photos {imagenet}")
    assert "RGB from 0 to 1" in command(f"compare m.onnx m.onnx --samples photos {zero_to_one}")
    assert "hf://org/name" in command("summary org/name", status=1)
    assert "--member NAME" in command("summary .", status=1)
    assert "--member" not in command("combine first=. both.onnx", status=1)


@pytest.mark.parametrize(
    "name", ["x", "scope/x:1", "it's", "$(touch made)", "`touch made`'", 'a"b\\', "a=b", "-x", "a) b"]
)
def test_a_shell_reads_pasted_options_as_the_call_that_was_advised(command, name):
    shapes = {name: [None, 3], "flag": []}
    advice = f"Use nk.load(..., inputs={shapes!r}, outputs=[{name!r}]), and nk.fixes.rename({name!r}, 'y')."
    _, *lines = options_for(advice, "--input --output --load --fix", []).splitlines()
    printed = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {' '.join(lines)}"], text=True)
    options = parser().parse_args(["summary", "m.onnx", *printed.splitlines()])
    loading = {
        "inputs": dict(options.inputs or ()),
        "outputs": options.outputs,
        **dict(options.load_settings),
    }
    assert loading == {"inputs": shapes, "outputs": [name]}
    assert [fix.code for fix in options.fixes] == [nk.fixes.rename(name, "y").code]
    assert not Path("made").exists()


def test_advice_with_blanks_names_the_option_unless_it_was_given():
    advice = "Cut it with nk.load(..., inputs=[...]), or use nk.fixes.bind(name, value)."
    hints = options_for(advice, "--input --fix", [])
    assert "--input NAME" in hints and "--fix " in hints and "..." not in hints
    assert options_for(advice, "--input", ["--input=x"]) == ""
    assert "convert MODEL model.onnx" in options_for('Edit model.convert("onnx") instead.', "", [])


def test_patch_saves_in_the_same_format(command):
    broken = convnet()
    broken.graph.initializer.append(broken.graph.initializer[0])
    onnx.save(broken, "broken.onnx")
    command("patch broken.onnx mended.onnx")
    onnx.checker.check_model("mended.onnx")
    assert "nothing to fix" in command("patch mended.onnx same.onnx")
    command("""patch m.onnx halved.onnx --fix "preprocess('image', scale=0.5)" """)
    image = normal(1, 3, 8, 8)
    actual, expected = run(onnx.load("halved.onnx"), image=image), run(convnet(), image=image / 2)
    np.testing.assert_allclose(actual[0], expected[0], atol=1e-6)
    assert "never replaced" in command("patch m.onnx m.onnx", status=1)


def test_state_is_exposed_on_request(command):
    lstm_file(Path("lstm.tflite"))
    refusal = command("convert lstm.tflite lstm.onnx", status=1)
    assert refusal.endswith("  --fix expose_state\n  --fix reset_state\n")
    command("convert lstm.tflite lstm.onnx --expose-state")
    assert "lstm_state_0_next" in [output.name for output in onnx.load("lstm.onnx").graph.output]


def test_a_conversion_is_profiled_under_the_names_of_its_source(command):
    printed = command("profile m.onnx --to tflite")
    assert "LiteRT" in printed and re.search(r"^conv +Conv ", printed, re.MULTILINE)
    assert "--to tflite" in command("profile m.onnx --precision float16", status=1)


def test_a_name_that_cannot_be_saved_to_is_refused_before_converting(command, monkeypatch):
    monkeypatch.delattr(nk.Model, "convert")
    assert "never replaced" in command("convert m.onnx m.onnx", status=1)
    assert "a name for TFLite" in command("convert m.onnx m.tflite --to onnx", status=1)


def test_a_conversion_that_differs_leaves_a_report_and_no_model(command, monkeypatch):
    write = tflite.write
    faulty = nk.load("m.onnx").patch(nk.fixes.preprocess("image", scale=2), check=False).file
    monkeypatch.setattr(tflite, "write", lambda source, request: write(faulty, request))
    assert "pass --report" in command("convert m.onnx m.tflite", status=1)
    assert "Wrote why.html" in command("convert m.onnx m.tflite --report why.html", status=1)
    assert "differs" in Path("why.html").read_text() and not Path("m.tflite").exists()


def test_recorded_results_are_a_reference(command):
    image = normal(1, 3, 8, 8)
    np.savez("in.npz", image=image)
    np.save("right.npy", run(convnet(), image=image)[0])
    np.save("wrong.npy", run(convnet(), image=-image)[0])
    assert "agrees" in command("check m.onnx --recorded in.npz right.npy")
    assert "differs" in command("check m.onnx --recorded in.npz wrong.npy", status=1)
    assert "not saved" in command("convert m.onnx m.tflite --recorded in.npz wrong.npy", status=1)
    assert "can't be read" in command("check m.onnx --recorded in.npz absent.npy", status=1)


def test_a_plot_is_saved(command):
    command("compare m.onnx m.onnx --plot plots/errors.png")
    with Image.open("plots/errors.png") as picture:
        assert picture.format == "PNG"


def test_signatures_in_files_of_their_own_become_one_file(command):
    command("convert m.onnx both.tflite --with again=m.onnx")
    assert list(nk.load("both.tflite").signatures)[1:] == ["again"]


def test_generating_from_token_ids(command, counter):
    np.save("ids.npy", [[0, 1], [4, 3]])
    assert command("generate counter.onnx --samples ids.npy --max-new-tokens 3") == "2 3 4\n4 5 0\n"
    assert "--tokenizer" in command("generate counter.onnx --prompt one", status=1)
    assert "no tokenizer's folder" in command("generate counter.onnx --prompt one --tokenizer a/b", status=1)
    assert "--cache-length" in command("generate m.onnx --samples ids.npy", status=1)


def test_generating_from_texts_of_several_lengths(command, counter):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=WORDS[0]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained("words")
    line = "generate counter.onnx --tokenizer words --max-new-tokens 2 --prompt zero --prompt 'four one two'"
    assert command(line) == "one two\nthree four\n"


def test_prompts_are_samples_in_a_file(command, counter):
    np.savez("prompts.npz", input_ids=[[1, 2, 3]])
    line = "convert counter.onnx both.tflite --with prefill=counter.onnx --samples prompts.npz"
    assert "agrees" in command(line)
    assert set(nk.load("both.tflite").signatures) == {"decode", "prefill"}

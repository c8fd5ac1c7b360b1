import contextlib
import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
from support.oracles import assert_same, downloaded, snapshot, stored_tensors, tiny_llama
from transformers import WhisperConfig, WhisperForConditionalGeneration
from transformers.models.whisper.modeling_whisper import WhisperEncoder

import tensorgraft as tg
from tensorgraft.cli.main import COMMANDS
from tensorgraft.cli.main import cli as group

MODULE = [sys.executable, "-m", "tensorgraft"]


def command_paths():
    for name in COMMANDS:
        yield [name]
        yield from (
            [name, inner] for inner in getattr(group.get_command(None, name), "commands", ())
        )


def on_a_terminal(*command, **variables):
    ours, theirs = pty.openpty()
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment | variables):
        os.close(theirs)
        chunks = []
        with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while chunk := screen.read(65536):
                chunks.append(chunk)
    return b"".join(chunks).decode()


@pytest.mark.slow
def test_whispers_encoder_loads_strictly_and_equals_torchs_cast(cli, tmp_path):
    source, output = downloaded("openai/whisper-tiny"), tmp_path / "encoder.safetensors"
    cli(
        "extract",
        source,
        "model.encoder",
        "--strip",
        "model.encoder",
        "--dtype",
        "fp16",
        "-o",
        output,
    )
    encoder = WhisperEncoder(WhisperConfig.from_pretrained(source)).half()
    encoder.load_state_dict(stored_tensors(output), strict=True)
    parent = WhisperForConditionalGeneration.from_pretrained(source)
    assert_same(encoder.state_dict(), parent.model.encoder.half().state_dict())


def test_extract_reports_and_names_its_output_after_the_pattern(cli, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = cli("extract", llama, "model.layers.{0..1}", "--json").json
    written = stored_tensors("model.layers.0-1.safetensors")
    assert_same(written, {name: stored_tensors(llama)[name] for name in written})
    size = sum(tensor.nbytes for tensor in written.values())
    expected = {"matched": 18, "skipped": 93, "total": 111, "tensors": 18, "verified": True}
    assert report.items() >= {**expected, "bytes": size, "bytes_read": size, "warnings": []}.items()
    assert report["output"] == "model.layers.0-1.safetensors"


def test_a_plain_extract_to_a_folder_carries_no_config(cli, llama, tmp_path):
    cli("extract", llama, "model.norm", "-o", tmp_path / "out")
    assert sorted(snapshot(tmp_path / "out")) == ["model.safetensors", "tensorgraft.json"]


def test_a_config_that_an_edit_made_untrue_is_left_out_or_the_edit_refused(cli, llama, tmp_path):
    before = snapshot(llama)
    assert "left out config.json" in cli("drop", llama, "*.layers.11", "-o", tmp_path / "out").text
    assert not (tmp_path / "out/config.json").exists()
    assert (
        "no longer describe"
        in cli("drop", llama, "*.layers.11", "--force", "-o", llama, code=2).text
    )
    assert snapshot(llama) == before


def test_provenance_grows_with_each_edit_and_holds_no_path(cli, llama, tmp_path):
    cli("extract", llama, "model.layers.0", "-o", tmp_path / "a.safetensors")
    cli("convert", tmp_path / "a.safetensors", "--dtype", "half", "-o", tmp_path / "b")
    edits = cli("info", tmp_path / "b", "--json").json["provenance"]
    assert [edit["steps"] for edit in edits] == [
        [{"op": "extract", "patterns": ["model.layers.0"]}],
        [{"op": "cast", "dtype": "F16"}],
    ]
    assert [edit["sources"][0]["name"] for edit in edits] == ["llama", "a.safetensors"]
    assert str(tmp_path) not in json.dumps(edits)


def test_a_dry_run_shows_names_config_and_bytes_and_writes_nothing(cli, llama, tmp_path):
    text = cli(
        "rename", llama, "model.norm=ln", "--dtype", "bf16", "-n", "-o", tmp_path / "a/out"
    ).text
    assert "ln.weight <- model.norm.weight BF16 [32]" in text
    assert 'dtype: "float32" -> "bfloat16"' in text
    assert "would read 397 kB and write 111 tensors, 199 kB" in text
    assert list(tmp_path.iterdir()) == [llama]


def test_ls_folds_layers_and_agrees_with_safetensors(cli, llama):
    assert "layers.{0..11}" in cli("ls", llama).out
    rows = cli("ls", llama, "--json").json["tensors"]
    found = {
        row["name"]: (row["dtype"], row["shape"], row["parameters"], row["bytes"]) for row in rows
    }
    assert found == {
        n: ("F32", list(t.shape), t.numel(), t.nbytes) for n, t in stored_tensors(llama).items()
    }
    assert all(row["name"] in stored_tensors(llama / row["shard"]) for row in rows[::20])
    limited = cli("ls", llama, "*.mlp", "--flat", "--limit", "2").out.splitlines()
    assert len(limited) == 3
    assert "36 tensors (34 not shown)" in limited[-1]
    assert cli("ls", llama, "--by-shard").out.count(".safetensors:") == len(
        {r["shard"] for r in rows}
    )


def test_ls_does_not_fold_layers_that_differ(cli, tmp_path):
    arrays = {f"h.{i}.w": np.zeros(3 if i == 5 else 2) for i in range(12)}
    tg.save(tg.from_arrays(arrays), tmp_path / "m")
    assert "{0..4,6..11}.w F64 [2] 176 B 5.w F64 [3] 24 B" in cli("ls", tmp_path / "m").text


def test_info_counts_parameters_as_transformers_does(cli, tied_llama):
    report = cli("info", tied_llama, "--json").json
    count = tiny_llama(tie_word_embeddings=True).num_parameters()
    assert (report["format"], report["parameters"], report["bytes"]) == (
        "safetensors",
        count,
        4 * count,
    )


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("x.safetensor", "did you mean '.safetensors'"),
        ("x.onnx", "cannot write '.onnx'"),
        ("", "empty"),
    ],
)
def test_a_near_miss_or_foreign_suffix_is_an_error(cli, llama, output, message):
    assert message in cli("convert", llama, "-o", output, code=2).text


@pytest.mark.parametrize("name", ["llama-3.1", "Qwen2.5-0.5B", "x.onnx/", "model.fp16"])
def test_any_other_name_is_a_folder(cli, llama, tmp_path, name):
    cli("convert", llama, "-o", f"{tmp_path}/{name}")
    assert (tmp_path / name / "config.json").exists()


def test_a_bare_repository_name_gets_a_hint(cli):
    assert "hf://openai/whisper-tiny" in cli("ls", "openai/whisper-tiny", code=2).text


def test_json_is_one_object_even_for_an_error_and_quiet_prints_nothing(cli, llama):
    assert "matches none" in cli("ls", llama, "nothing", "--json", code=2).json["error"]
    assert cli("check", llama, "-q").out == ""


def test_names_from_a_file_stay_text(cli, tmp_path):
    name = "a\x1b[2J\x1b]0;x\x07\r\n[bold]\x9b.w"
    tg.save(tg.from_arrays({name: np.ones(1)}, metadata={name: name}), tmp_path / "m.safetensors")
    for command, code in (
        (["ls"], 0),
        (["ls", "--flat"], 0),
        (["info"], 0),
        (["convert", "-n", "-o", "x"], 0),
    ):
        result = cli(*command, tmp_path / "m.safetensors", code=code)
        assert "\\x1b[2J" in result.out
        assert (result.out + result.err).replace("\n", "").isprintable()


@pytest.mark.parametrize("path", list(command_paths()), ids=" ".join)
def test_help_has_an_example_and_fits_80_columns(cli, path):
    text = cli(*path, "--help").out
    assert f"tensorgraft {path[0]} " in text.partition("Example")[2]
    assert max(map(len, text.splitlines())) <= 80


def test_long_names_still_fit_80_columns(cli, tmp_path):
    name = "model.vision_tower.encoder.layers.11.self_attention.output_projection.weight"
    tg.save(tg.from_arrays({name: np.ones((128, 128))}), tmp_path / "m")
    text = cli("ls", tmp_path / "m", "--flat").out
    assert name in text
    assert max(map(len, text.splitlines())) <= 80


def test_colour_shows_on_a_terminal_unless_no_color_is_set(llama):
    assert "\x1b[" in on_a_terminal(*MODULE, "ls", llama)
    assert "\x1b[" not in on_a_terminal(*MODULE, "ls", llama, NO_COLOR="1")


def test_a_long_write_shows_its_rate_and_time_left(llama, tmp_path):
    script = "from tensorgraft.cli import main, progress; progress._DELAY_SECONDS = 0; main.main()"
    shown = on_a_terminal(sys.executable, "-c", script, "convert", llama, "-o", tmp_path / "out")
    assert re.search(r"writing.*B/s.*\d:\d\d:\d\d", shown)


def test_a_closed_pipe_is_not_an_error(llama):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*MODULE, "ls", llama, "--flat"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("words", "offered"),
    [("ext", "plain,extract"), ("ls x --by", "plain,--by-shard"), ("ls ", "file,")],
)
def test_shell_completion(words, offered):
    variables = {"COMP_WORDS": f"tensorgraft {words}", "COMP_CWORD": str(words.count(" ") + 1)}
    environment = {**os.environ, **variables, "_TENSORGRAFT_COMPLETE": "bash_complete"}
    assert subprocess.run(
        MODULE, env=environment, capture_output=True, text=True
    ).stdout.split() == [offered]


@pytest.mark.parametrize(
    "command", [["ls"], ["info"], ["hash"], ["convert", "-o", "out"]], ids=lambda c: c[0]
)
def test_listing_and_copying_import_nothing_heavy(llama, tmp_path, command):
    arguments = [sys.executable, "-X", "importtime", "-m", "tensorgraft", *command, llama]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "torch", "rich", "huggingface_hub", "einops"}

import re

import numpy as np
import pytest

import tensorgraft as tg
from examples.toy_model import toy_model
from tensorgraft.cli import screen


@pytest.fixture(autouse=True)
def _models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tg.save(toy_model(0), "model/", shard_size="2kB")
    tg.save(toy_model(1), "tuned/")


def write(path, arrays, **options):
    tg.save(tg.from_arrays(arrays, **options), path)


def test_equal_models_exit_0_whatever_their_provenance(cli):
    cli("convert", "model", "-o", "one.safetensors", "--meta", "note=new")
    assert cli("diff", "model", "one.safetensors").out.splitlines()[0] == "identical"
    found = cli("diff", "model", "one.safetensors", "--json").json
    assert [found[key] for key in ("equal", "only_a", "only_b", "changed")] == [True, [], [], []]


def test_a_difference_exits_1_and_an_error_2(cli):
    assert cli("diff", "model", "tuned", "-q", code=1).out == ""
    cli("diff", "model", "tuned", "--atol", "10")
    assert "does not exist" in cli("diff", "model", "absent", code=2).err
    assert "matches none" in cli("diff", "model", "tuned", "nothing", code=2).err


def test_json_has_null_for_a_number_that_is_not_finite(cli):
    write("a.safetensors", {"x": np.array([3.0, 4]), "nan": np.ones(1), "old": np.ones(2)})
    write("b.safetensors", {"x": np.array([3.0, 0]), "nan": np.array([np.nan]), "new": np.ones(3)})
    found = cli("diff", "a.safetensors", "b.safetensors", "--json", code=1).json
    assert (found["equal"], found["only_a"], found["only_b"]) == (False, ["old"], ["new"])
    numbers = {c["name"]: (c["max_abs"], c["rel_l2"], c["cosine"]) for c in found["changed"]}
    assert numbers == {"x": (4, 0.8, 0.6), "nan": (None, None, None)}


def test_the_table_shows_where_the_change_is(cli):
    arrays = tg.open("model").numpy("fp32")
    write("a.safetensors", arrays)
    name = "model.layers.3.self_attn.v_proj.weight"
    write("b.safetensors", arrays | {name: arrays[name] * 1.25})
    lines = [
        line.split()
        for line in cli("diff", "a.safetensors", "b.safetensors", code=1).out.splitlines()
    ]
    start = lines.index(["model.layers"])
    assert lines[start + 1 : start + 4] == [
        ["norm", "q", "k", "v", "o", "gate", "up", "down"],
        ["0..2", *"........"],
        ["3", *"...", "25%", *"...."],
    ]


def test_the_table_is_shaded_only_on_a_terminal(cli, monkeypatch):
    plain = cli("diff", "model", "tuned", code=1).out
    monkeypatch.setattr(screen, "has_colour", lambda stream=None: True)
    shaded = cli("diff", "model", "tuned", code=1).out
    assert "\x1b" not in plain
    assert len(set(re.findall(r"\x1b\[48;5;(\d+)m", shaded))) > 1


def test_every_kind_of_change_is_listed_within_80_columns(cli):
    roles = "norm qkv q k v o router gate_up_proj gate_proj up_proj down_proj head emb x"
    ones = {f"layers.0.{role}": np.ones(2) for role in roles.split()}
    same = np.arange(5.0)
    write("a/", {**ones, "s": np.ones(3), "d": same[:4], "old": same}, config={"width": 1})
    others = {"s": np.ones(6), "d": same[:4].astype("f4"), "new": same, "extra": np.ones(7)}
    write("b/", {**{n: x * 2 for n, x in ones.items()}, **others}, config={"width": "w" * 200})
    result = cli("diff", "a", "b", code=1)
    assert result.text.startswith(
        "14 tensors changed, 1 reshaped, 1 cast to fp32, 1 added, 1 renamed"
    )
    for part in ("s [3] -> [6]", "d F64 -> F32", "old -> new", "B (1) extra", 'width: 1 -> "ww'):
        assert part in result.text
    assert "and 4 more" in result.text
    assert max(map(len, result.out.splitlines())) <= 80


def test_names_stay_text(cli):
    evil = "\x1b[2J\n\u202e"
    write("a/", {f"{evil}.layers.0.q": np.ones(2), f"{evil}a": np.ones(3)}, config={evil: evil})
    write("b/", {f"{evil}.layers.0.q": np.zeros(2), f"{evil}b": np.ones(3)}, config={})
    out = cli("diff", "a", "b", code=1).out
    assert all(line.isprintable() for line in out.split("\n"))
    assert out.count(r"\x1b[2J\n\u202e") == 5


def test_a_very_deep_model_gives_a_short_report(cli):
    for path, scale in (("a.safetensors", 0), ("b.safetensors", 1)):
        write(path, {f"layers.{i}.q": np.ones(1) + scale * (1.5 + i % 2) for i in range(600)})
    assert len(cli("diff", "a.safetensors", "b.safetensors", code=1).out.splitlines()) < 250


def test_a_name_that_both_sides_have_is_not_listed_as_only_in_one(cli):
    cli("layers", "model", "--drop", "1", "-o", "fewer/")
    assert "\ncontent only in A (" in cli("diff", "model", "fewer", code=1).out
    cli("drop", "model", "model.norm", "-o", "less.safetensors")
    assert "\nonly in A (1)" in cli("diff", "model", "less.safetensors", code=1).out

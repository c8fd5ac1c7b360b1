"""hf://, against a Hub on loopback and against the real one."""

import json
import os
import pickle
import socket

import pytest
from huggingface_hub import hf_hub_download
from support.oracles import assert_same, downloaded, stored_tensors
from support.web import Hub, Reply, files_of

import tensorgraft as tg
from examples.toy_model import toy_model
from tensorgraft.errors import InputError
from tensorgraft.storage import http, hub

INDEX = "model.safetensors.index.json"
REPOSITORY = "hf://org/llama"


@pytest.fixture
def site(server, sharded, tmp_path, monkeypatch):
    """A Hub that has org/llama, an empty cache, and no token."""
    with Hub(server) as running:
        running.first = running.commit("org/llama", sharded)
        monkeypatch.setenv("HF_ENDPOINT", running.address)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
        yield running


def fill_cache(site, tmp_path, names):
    """Let huggingface_hub itself download some files."""

    def describe(request, reply):
        reply.headers["X-Repo-Commit"] = site.first
        if reply.status == 302:
            data = site.commits[site.first][request.path.rpartition("/")[2]]
            whole = site.ranged(request, data)
            reply.headers |= {"X-Linked-Etag": whole.headers["ETag"], "X-Linked-Size": len(data)}

    site.meddle = describe
    for name in names:
        hf_hub_download("org/llama", name, endpoint=site.address, cache_dir=tmp_path / "cache")
    site.requests.clear()
    site.cdn.requests.clear()


def downloads(site):
    return {r.path.rpartition("/")[2] for r in site.requests if "/resolve/" in r.path}


def test_a_repository_is_copied_whole_with_its_commit_recorded(site, sharded, tmp_path, cli):
    cli("convert", REPOSITORY, "-o", tmp_path / "out")
    written = files_of(tmp_path / "out")
    [source] = json.loads(written.pop("tensorgraft.json"))["edits"][0]["sources"]
    assert written == files_of(sharded)
    assert (source["name"], source["revision"]) == ("llama", site.first)


def test_ls_fetches_only_headers_and_several_at_once(site, sharded, large, cli):
    site.cdn.delay = 0.05
    cli("ls", REPOSITORY)
    assert downloads(site) == files_of(sharded).keys() - {"tokenizer.json"}
    assert site.cdn.most_busy > 2
    site.commit("org/large", {"model.safetensors": large})
    site.cdn.requests.clear()
    cli("ls", "hf://org/large")
    assert site.cdn.sent == 16384


def test_extract_opens_only_its_shards(site, tmp_path, cli):
    result = cli("extract", REPOSITORY, "model.norm", "-o", tmp_path / "x.safetensors", "--json")
    assert downloads(site) == {"config.json", INDEX, *result.json["shards_read"]}


@pytest.mark.parametrize("command", [["info"], ["hash"], ["check"], ["ls", "--stats"]])
def test_commands_say_of_the_hub_what_they_say_of_a_folder(site, sharded, cli, command):
    assert cli(*command, REPOSITORY, "--json").json == cli(*command, sharded, "--json").json


def test_a_second_input_may_be_on_the_hub(site, sharded, cli):
    assert cli("diff", sharded, REPOSITORY, "--json").json["equal"]


@pytest.mark.parametrize(
    ("ref", "place"),
    [
        ("v2", "hf://org/llama@v2/inner"),
        ("v2", f"hf://org/llama@v2/inner/{INDEX}"),
        ("refs/pr/3", "hf://models/org/llama@refs/pr/3/inner/"),
        ("refs/pr/3", "hf://org/llama@refs%2Fpr%2F3/inner"),
        ("v2", "hf://org/llama@{commit}/inner"),
        ("v2", "{address}/org/llama/tree/v2/inner"),
        ("v2", "{address}/org/llama/resolve/v2/inner/" + INDEX + "?download=true"),
    ],
)
def test_revisions_and_paths_are_spelt_as_on_the_hub(site, tmp_path, ref, place):
    tg.save(toy_model(1), tmp_path / "new/inner", shard_size="4kB")
    commit = site.commit("org/llama", tmp_path / "new", ref)
    found = tg.open(place.format(commit=commit, address=site.address))
    assert tg.hash(found) == tg.hash(toy_model(1))
    assert found.input.revision == commit


def test_a_push_after_opening_changes_nothing(site, sharded, tmp_path):
    model = tg.open(REPOSITORY)
    tg.save(toy_model(1), tmp_path / "new", shard_size="1kB")
    site.commit("org/llama", tmp_path / "new")
    assert tg.hash(model) == tg.hash(tg.open(sharded)) != tg.hash(tg.open(REPOSITORY))


def test_a_token_goes_to_the_hub_and_nowhere_else(site, tmp_path, monkeypatch, cli):
    site.private.add("org/llama")
    monkeypatch.setenv("HF_TOKEN", site.token)
    result = cli("convert", REPOSITORY, "-o", tmp_path / "out", "--json")
    tensor = tg.open(REPOSITORY)["model.norm.weight"]
    values, pickled = tensor.numpy(), pickle.dumps(tensor)
    assert (pickle.loads(pickled).numpy() == values).all()
    tg.open(site.cdn.address + site.cdn.requests[0].path + f"?Signature={site.signature}")
    assert {request.headers["Authorization"] for request in site.cdn.requests} == {None}
    for secret in (site.token, site.signature):
        assert secret not in result.text + str(files_of(tmp_path / "out")) + str(pickled)


def test_a_saved_token_is_used_unless_that_is_turned_off(site, tmp_path, monkeypatch):
    site.private.add("org/llama")
    (tmp_path / "token").write_text(f"{site.token}\r\n")
    assert len(tg.open(REPOSITORY)) == 38
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    with pytest.raises(InputError, match="or is private"):
        tg.open(REPOSITORY)


def test_a_signed_address_is_reused_until_it_expires(site, large, arrays):
    site.commit("org/large", {"model.safetensors": large})
    model = tg.open("hf://org/large")
    asked = len(site.requests)
    assert (model["w.0"].numpy() == arrays["w.0"]).all()
    assert len(site.requests) == asked
    site.signature = "second-signature"
    assert (model["w.2"].numpy() == arrays["w.2"]).all()
    assert len(site.requests) > asked


@pytest.mark.parametrize(
    ("place", "token", "message"),
    [
        ("org/gated", None, "is gated ask for access at {}/org/gated; log in with"),
        ("org/gated", "hf_other", "is gated ask for access at {}/org/gated"),
        ("org/absent", None, "does not exist, or is private check the name; log in with"),
        ("org/absent", "hf_other", "does not exist, or is private"),
        ("org/private", "hf_other", "does not accept your token"),
        ("org/llama", "hf_other é", "token has a space or an accent"),
        ("org/llama@v9", None, "has no revision 'v9'"),
        ("org/llama/config.jsn", None, "does not exist did you mean 'config.json'?"),
        ("llama", None, "write hf://org/name[@revision][/path]"),
        ("org/llama@../..", None, "write hf://org/name[@revision][/path]"),
        ("org/llama?token=hf_other", None, "write hf://org/name[@revision][/path]"),
    ],
)
def test_each_refusal_has_its_own_error(site, sharded, monkeypatch, cli, place, token, message):
    for name in ("gated", "private"):
        site.commit(f"org/{name}", sharded)
        getattr(site, name).add(f"org/{name}")
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    result = cli("ls", f"hf://{place}", code=2)
    assert message.format(site.address) in result.text
    assert "hf_other" not in result.text


@pytest.mark.parametrize(
    "body", [b"<html>", b"[]", b'{"sha": "../.."}', b'[{"type": "file"}]', b"[" * 100_000, b"[1]"]
)
@pytest.mark.parametrize("route", ["/revision/", "/tree/"])
def test_a_server_that_is_not_a_hub_gives_our_error(site, route, body):
    site.meddle = lambda request, reply: Reply(body=body) if route in request.path else None
    with pytest.raises(InputError, match="check HF_ENDPOINT|holds no model"):
        tg.open(REPOSITORY)


def test_a_listing_without_end_is_refused(site, monkeypatch):
    monkeypatch.setattr(hub, "MAX_PAGES", 5)
    site.meddle = lambda request, reply: reply.headers.update(Link='<?cursor=0>; rel="next"')
    with pytest.raises(InputError, match="holds more than"):
        tg.open(REPOSITORY)


def test_a_listed_name_cannot_leave_the_output(site, sharded, tmp_path):
    site.commit("org/odd", {**files_of(sharded), "a/../../escaped.txt": b"x", "/root.txt": b"x"})
    report = tg.save(tg.open("hf://org/odd"), tmp_path / "out")
    assert set(report.files) == {*files_of(sharded), "tensorgraft.json"}


def test_files_in_the_cache_are_not_fetched(site, sharded, tmp_path):
    last = max(sharded.glob("*.safetensors")).name
    fill_cache(site, tmp_path, files_of(sharded).keys() - {last})
    cached = files_of(tmp_path / "cache")
    tg.save(tg.open(REPOSITORY), tmp_path / "out")
    assert_same(stored_tensors(tmp_path / "out"), stored_tensors(sharded))
    assert downloads(site) == {last}
    assert files_of(tmp_path / "cache") == cached


def test_a_machine_without_the_cache_fetches_a_cached_file(site, sharded, tmp_path, monkeypatch):
    fill_cache(site, tmp_path, files_of(sharded))
    pickled = pickle.dumps(tg.open(REPOSITORY)["model.norm.weight"])
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "elsewhere"))
    assert (pickle.loads(pickled).numpy() == toy_model()["model.norm.weight"].numpy()).all()
    assert len(downloads(site)) == 1


def test_offline_mode_reads_the_cache_and_asks_nothing(site, sharded, tmp_path, monkeypatch):
    fill_cache(site, tmp_path, files_of(sharded))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for place in (REPOSITORY, f"{REPOSITORY}@{site.first}/{INDEX}"):
        assert tg.hash(tg.open(place)) == tg.hash(toy_model())
    for place in ("hf://org/other", f"{REPOSITORY}@v2", f"{REPOSITORY}/other.pt"):
        with pytest.raises(InputError, match="is not in the cache"):
            tg.open(place)
    assert not site.requests


def test_an_unreachable_hub_leaves_the_cache(site, sharded, tmp_path, monkeypatch):
    fill_cache(site, tmp_path, files_of(sharded))
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{ours.getsockname()[1]}")
        assert tg.hash(tg.open(REPOSITORY)) == tg.hash(toy_model())
        assert f"from the cache, at commit {site.first[:12]}" in tg.open(REPOSITORY).warnings[0]
        with pytest.raises(InputError, match="cannot reach hf://org/other"):
            tg.open("hf://org/other")


@pytest.mark.slow
def test_the_whisper_encoder_transfers_little_more_than_itself(tmp_path, monkeypatch, cli):
    whole = stored_tensors(downloaded("openai/whisper-tiny"))
    monkeypatch.undo()  # a real server's pauses are taken
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    replies = []
    hooks = {"response": [replies.append]}
    monkeypatch.setattr(http.client(os.getpid()), "event_hooks", hooks)
    cli("ls", "hf://openai/whisper-tiny")
    assert sum(reply.num_bytes_downloaded for reply in replies) < 100_000
    replies.clear()
    output = tmp_path / "encoder.safetensors"
    size = cli("extract", "hf://openai/whisper-tiny", "model.encoder", "-o", output, "--json").json
    assert_same(stored_tensors(output), {n: t for n, t in whole.items() if ".encoder." in n})
    transferred = sum(reply.num_bytes_downloaded for reply in replies)
    assert size["bytes"] <= transferred <= 1.05 * size["bytes"] + 1e6

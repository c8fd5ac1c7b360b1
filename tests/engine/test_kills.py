"""SIGKILL at any moment leaves the old output or the new one. `make faults` runs 200 kills."""

import math
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import tensorgraft as tg

KINDS = {
    "new file": ("in", "out.safetensors", False, []),
    "new folder": ("in", "out", False, []),
    "replaced file": ("in", "out.pt", True, []),
    "replaced npz": ("in", "out.npz", True, []),
    "replaced gguf": ("in", "out.gguf", True, []),
    "replaced folder": ("in", "out", True, ["--shard-size", "3MB"]),
    "file onto itself": ("out.safetensors", "out.safetensors", True, []),
    "folder onto itself": ("out", "out", True, ["--shard-size", "3MB"]),
    "folder onto itself, by two renames": ("out", "out", True, []),
    "resumed folder": ("in", "out", True, ["--resume"]),
}
KILLS_EACH = math.ceil(int(os.environ.get("KILLS", "10")) / len(KINDS))

# The child says when its imports are done, so that kills land in the write itself.
CHILD = """
import os, signal, sys
import numkong, numpy, tensorgraft.api.saving
from tensorgraft.cli.main import run
from tensorgraft.engine import publishing

if os.environ["RENAMES"]:
    publishing.exchange = lambda *paths: False
left = int(os.environ["DIE_AT"])

def audit(event, arguments):
    global left
    if event in ("os.rename", "os.link", "os.remove", "os.rmdir"):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(audit)
print(flush=True)
sys.exit(run(sys.argv[1:]))
"""


class Scene:
    def __init__(self, folder, kind, rows):
        source, output, self.exists, flags = KINDS[kind]
        self.folder, self.output, self.renames = folder, folder / output, "renames" in kind
        self.arguments = ["convert", folder / source, "--dtype", "fp16", "--force", "-q", *flags]
        values = np.random.default_rng(0).uniform(1, 2, (8, rows, 1024)).astype(np.float32)
        self.model = tg.from_arrays({f"w.{i}": part for i, part in enumerate(values)})
        self.old = tg.hash(self.model) if self.exists else None
        self.new = tg.hash(tg.cast(self.model, "fp16"))

    def start(self, die_at=0):
        shutil.rmtree(self.folder)
        size = self.model["w.0"].nbytes * 3
        tg.save(self.model, self.folder / "in", shard_size=size)
        if self.exists:
            tg.save(self.model, self.output, shard_size=None if self.output.suffix else size)
        environment = {**os.environ, "DIE_AT": str(die_at), "RENAMES": "1" * self.renames}
        command = [sys.executable, "-c", CHILD, *self.arguments, "-o", self.output]
        child = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)
        child.stdout.readline()
        child.stdout.close()
        return child

    def assert_whole_then_rerun(self, cli):
        # Only two renames leave a moment with no output; opening it then puts the old one back.
        found = tg.hash(tg.open(self.output)) if self.output.exists() or self.renames else None
        assert found in (self.old, self.new)
        cli(*self.arguments, "-o", self.output)
        assert tg.hash(tg.open(self.output)) == self.new
        assert sorted(os.listdir(self.folder)) == ["in", self.output.name]


@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_at_a_random_moment(cli, tmp_path, kind):
    scene, moments = Scene(tmp_path, kind, rows=1024), random.Random(kind)
    child, started = scene.start(), time.monotonic()
    assert child.wait() == 0
    duration = time.monotonic() - started
    for _ in range(KILLS_EACH):
        code = 0
        while code == 0:  # a run that ends before its kill does not count
            child = scene.start()
            time.sleep(moments.uniform(0, duration))
            child.kill()
            code = child.wait()
        assert code == -signal.SIGKILL
        scene.assert_whole_then_rerun(cli)


@pytest.mark.parametrize("kind", ["file onto itself", "folder onto itself, by two renames"])
def test_a_kill_at_each_step_of_publishing(cli, tmp_path, kind):
    scene, step = Scene(tmp_path, kind, rows=1), 1
    while (code := scene.start(die_at=step).wait()) == -signal.SIGKILL:
        scene.assert_whole_then_rerun(cli)
        step += 1
    assert code == 0
    assert step > 3

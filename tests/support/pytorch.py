"""Training checkpoints as torch saves them, and ways to damage them."""

import argparse
import io
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch
from hypothesis import strategies as st

import tensorgraft as tg


def saved(value, path=None, **options):
    """What torch.save writes: the path if one is given, else the bytes."""
    target = io.BytesIO() if path is None else path
    torch.save(value, target, **options)
    return target.getvalue() if path is None else path


def safely_loaded(path):
    """The file as the most careful loader sees it, once zipfile has checked its CRCs."""
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    return torch.load(path, weights_only=True, mmap=True)


def small_model(seed=0):
    torch.manual_seed(seed)
    layers = (torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
    return torch.nn.Sequential(*layers)


def training_state(**extra):
    model = small_model()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    return {
        "step": 9000,
        "model": model.state_dict(),
        "ema": small_model(1).state_dict(),
        "optimizer": optimizer.state_dict(),
        "loss": 0.25,
        "config": {"width": 4, "names": ["a", "b"]},
        "rng": torch.get_rng_state(),
        **extra,
    }


def harmless_objects():
    return {
        "args": argparse.Namespace(lr=0.1, data=Path("/data/é")),
        "best": np.float32(0.5),
        "counts": np.arange(6, dtype=">i2").reshape(2, 3),
        "numpy_rng": np.random.RandomState(0).get_state(),
        "seen": {1, 2},
        "blob": b"\x00\xff",
        "size": torch.Size([2, 3]),
        "dtype": torch.bfloat16,
    }


class Command:
    """An object that runs a shell command when it is unpickled."""

    def __init__(self, command):
        self.command = command

    def __reduce__(self):
        return os.system, (self.command,)


def rezipped(data, change=lambda name, content: content, **options):
    """A zip written again by zipfile. `change` gives each record's new bytes, or None."""
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(output, "w", **options) as new:
        for name in old.namelist():
            if (content := change(name, old.read(name))) is not None:
                new.writestr(name, content)
    return output.getvalue()


def with_pickle(pickle, data=None):
    """A torch zip whose pickle is these bytes."""
    data = data or saved({"w": torch.ones(2)})
    return rezipped(data, lambda name, content: pickle if name.endswith(".pkl") else content)


@st.composite
def damaged(draw, data):
    """The bytes with a few of them changed, removed or repeated."""
    result = bytearray(data)
    for _ in range(draw(st.integers(1, 4))):
        at, length = draw(st.integers(0, len(data) - 1)), draw(st.sampled_from([1, 1, 1, 0, 5]))
        source = draw(st.integers(0, len(data) - 1))
        copied = st.just(data[source : source + max(length, 1)])
        result[at : at + length] = draw(copied | st.binary(min_size=length, max_size=length + 1))
    return bytes(result)


def use_fully(source, output):
    """Open, read and write something that may be damaged. Only our own errors may come of it."""
    try:
        checkpoint = tg.open(source)
        tg.info(checkpoint)
        if sum(tensor.nbytes for tensor in checkpoint.values()) < 1_000_000:
            tg.save(checkpoint, output, force=True, jobs=1)
    except tg.VerificationError:
        raise
    except tg.Error:
        pass


def save_distributed(rank, folder):
    """One of two gloo processes, which save the same state in several ways."""
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))

    def spread(value, turn=0):
        if isinstance(value, dict):
            return {key: spread(item, turn) for turn, (key, item) in enumerate(value.items())}
        if not isinstance(value, torch.Tensor) or not value.ndim:
            return value
        placement = [Shard(0), Shard(value.ndim - 1), Replicate()][turn % 3]
        return distribute_tensor(value, mesh, [placement], src_data_rank=None)

    for name, state in torch.load(f"{folder}/states.pt", mmap=True).items():
        alone = {"use_collectives": False} if name == "alone" else {}
        dcp.save(spread(state), checkpoint_id=f"{folder}/{name}", **alone)
    dist.barrier()
    dist.destroy_process_group()


def distributed(folder, states):
    """Have two real processes save each state as a distributed checkpoint under its name."""
    import subprocess

    torch.save(states, folder / "states.pt")
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), folder]) for rank in (0, 1)]
    try:
        assert [process.wait(600) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    (folder / "states.pt").unlink()


if __name__ == "__main__":
    save_distributed(int(sys.argv[1]), sys.argv[2])

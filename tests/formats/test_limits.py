"""Past a limit, a file is refused by a process that may use only 1 GB."""

import struct
import subprocess
import sys

import pytest

CAPPED = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
from tensorgraft.cli.main import main
main()
"""
ENTRY = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},'


def safetensors(header):
    return struct.pack("<Q", len(header)) + header


def gguf(tensors, pairs):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, pairs)


CASES = {
    "header size": (lambda: struct.pack("<Q", 2**31) + b"{}", "the limit is 100,000,000"),
    "tensor count": (
        lambda: safetensors(b"{" + b"".join(ENTRY % i for i in range(1_500_000)) + b'"":0}'),
        "more than 500,000 tensors",
    ),
    "header items": (
        lambda: safetensors(b'{"a":[' + b"[]," * 33_000_000 + b"0]}"),
        "keys and values",
    ),
    "index items": (lambda: b'{"a":[' + b"{}," * 40_000_000 + b"0]}", "keys and values"),
    "index tensors": (
        lambda: (
            b'{"weight_map":{' + b"".join(b'"%d":"a",' % i for i in range(1_500_000)) + b'"":"a"}}'
        ),
        "1,000,000",
    ),
    "index nesting": (lambda: b'{"a":' + b"[" * 500 + b"]" * 500 + b"}", "more than 100 levels"),
    "gguf tensors": (lambda: gguf(2**40, 0), "1,000,000"),
    "gguf pairs": (lambda: gguf(0, 2**40), "100,000"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_file_past_a_limit_is_refused_within_a_gigabyte(tmp_path, case):
    make, message = CASES[case]
    path = tmp_path / "file"
    path.write_bytes(make())
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, "ls", path], capture_output=True, text=True
    )
    path.unlink()
    assert done.returncode == 2, done.stderr
    assert message in " ".join(done.stderr.split())

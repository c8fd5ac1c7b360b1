import json
import os
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

from tensorgraft.cli.main import run

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def text(self):
        """Both streams with their line wrapping undone."""
        return " ".join((self.out + self.err).split())


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and insist on its exit code."""

    def call(*arguments, code=0):
        capsys.readouterr()
        result = Result(run([str(argument) for argument in arguments]), *capsys.readouterr())
        assert result.code == code, result.out + result.err
        return result

    return call

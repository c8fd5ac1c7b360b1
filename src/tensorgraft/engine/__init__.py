"""The engine, which alone writes: stage, write, read back, publish."""

from tensorgraft.engine.running import Outcome, Settings, preflight, run
from tensorgraft.engine.staging import recover

__all__ = ["Outcome", "Settings", "preflight", "recover", "run"]

"""The engine, which alone writes: stage, write, read back, publish."""

from tensorgraft.engine.running import Outcome, Settings, holds, preflight, run
from tensorgraft.engine.staging import recover

__all__ = ["Outcome", "Settings", "holds", "preflight", "recover", "run"]

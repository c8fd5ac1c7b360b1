"""Whether a config describes the tensors beside it."""

from __future__ import annotations

from tensorgraft.checkpoint import Checkpoint
from tensorgraft.errors import Findings


def check_config(checkpoint: Checkpoint) -> Findings:
    """Compare the config with the tensors' names and shapes."""
    vocabulary = (checkpoint.config or {}).get("vocab_size")
    return Findings(
        [
            f"vocab_size is {vocabulary}, but {name!r} has {rows} rows"
            for name in {tie.embedding for tie in checkpoint.config_ties}
            if vocabulary is not None and (rows := checkpoint[name].shape[0]) != vocabulary
        ]
    )

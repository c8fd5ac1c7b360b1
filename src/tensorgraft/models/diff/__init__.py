"""What differs between two checkpoints, and by how much."""

from tensorgraft.models.diff.comparing import diff
from tensorgraft.models.diff.report import Diff

__all__ = ["Diff", "diff"]

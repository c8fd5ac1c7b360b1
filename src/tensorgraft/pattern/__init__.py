"""The one language for choosing and renaming tensors; docs/patterns.md describes it."""

from tensorgraft.pattern.matching import Match, Pattern, escape
from tensorgraft.pattern.ranges import parse_indices, write_indices
from tensorgraft.pattern.templates import Rule, Template

__all__ = ["Match", "Pattern", "Rule", "Template", "escape", "parse_indices", "write_indices"]

"""Inferring the recipe between two layouts of one model: search by content, fold, and prove."""

from tensorgraft.recipes.matching.proving import Match, match

__all__ = ["Match", "match"]

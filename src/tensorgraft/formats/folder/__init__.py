"""Hugging Face folders: weights, an index where they are sharded, a config and side files."""

from tensorgraft.formats.folder.reading import read, read_index
from tensorgraft.formats.folder.writing import lay_out

__all__ = ["lay_out", "read", "read_index"]

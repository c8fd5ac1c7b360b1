"""GGUF: typed key-value pairs, a table of tensors, then their aligned bytes."""

from tensorgraft.formats.gguf.reading import read
from tensorgraft.formats.gguf.writing import lay_out

__all__ = ["lay_out", "read"]

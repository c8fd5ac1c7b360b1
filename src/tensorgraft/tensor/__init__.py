"""Lazy tensors, the blocks in which they are read, and their numeric kernels."""

from tensorgraft.tensor.base import Tensor
from tensorgraft.tensor.stored import Literal, Promised, Stored

__all__ = ["Literal", "Promised", "Stored", "Tensor"]

"""The dtype that a config states, in which a loader will load the weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from tensorgraft.dtypes import DType

CONFIG_KEYS = ("dtype", "torch_dtype")


def with_dtype(config: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """The config, and those of its towers, with every dtype that they state replaced."""

    def updated(key: str, value: Any) -> Any:
        if key in CONFIG_KEYS and isinstance(value, str):
            return dtype.long_name
        is_tower = isinstance(value, Mapping) and "quantiz" not in key
        return with_dtype(value, dtype) if is_tower else value

    return {key: updated(key, value) for key, value in config.items()}


def main_dtype(sizes: Iterable[tuple[DType, int]]) -> DType | None:
    """The dtype of the most elements, given each tensor's dtype and size."""
    elements: Counter[DType] = Counter()
    for dtype, size in sizes:
        elements[dtype] += size
    return max(elements, key=elements.__getitem__, default=None)

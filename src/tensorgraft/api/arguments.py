"""What every public function does with its arguments before the work begins."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Collection
from typing import Any

from tensorgraft.api import opening
from tensorgraft.checkpoint import Checkpoint
from tensorgraft.errors import Error, PatternError


def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, opening a location given for a checkpoint and refusing an empty list of patterns.

    Inside the package no patterns means every tensor. From a caller, an empty list is far more
    often a `find` that matched nothing, and editing every tensor would be a silent disaster.
    """
    signature = inspect.signature(function)
    checkpoints = [name for name, p in signature.parameters.items() if p.annotation == "Checkpoint"]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return function(*args, **kwargs)  # for Python's own message
        for name in bound.arguments.keys() & checkpoints:
            bound.arguments[name] = _as_checkpoint(bound.arguments[name], name)
        patterns = bound.arguments.get("patterns", ())
        if patterns and all(_is_empty_list(given) for given in patterns):
            raise PatternError("the list of patterns is empty; '*' matches every tensor")
        return function(*bound.args, **bound.kwargs)

    return call if checkpoints else function


def _as_checkpoint(value: Any, name: str) -> Checkpoint:
    if isinstance(value, (Checkpoint, str, os.PathLike, bytes)):
        return opening.opened(value)
    raise Error(
        f"`{name}` is a {type(value).__name__}, not a checkpoint"
        "\n  make one with tensorgraft.open, from_arrays or torch.from_module"
    )


def _is_empty_list(value: object) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str) and not value

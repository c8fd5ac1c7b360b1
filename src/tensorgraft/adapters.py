"""Records of expert adapters, for checkpoints and for live torch modules alike."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, TypeVar, Unpack

from tensorgraft.api.opening import opened
from tensorgraft.checkpoint import Checkpoint
from tensorgraft.errors import Findings, InputError
from tensorgraft.models.lora import records
from tensorgraft.models.lora.settings import Options

if TYPE_CHECKING:
    from torch.nn import Module

Model = TypeVar("Model", bound="Checkpoint | Module")

_STORED = (Checkpoint, str, os.PathLike, bytes)


def capture_lora(
    model: Checkpoint | Module, *, base_id: str | None = None, **options: Unpack[Options]
) -> Checkpoint:
    """The record of all expert adapters of an unmerged model, an adapter or a torch module.

    Without `base_id`, the base is read and its hash is the id. The `options` are
    `adapter_config`, `adapter_name`, `rank` and `alpha`.

    >>> name = "model.layers.0.mlp.experts.down_proj.lora_{}.weight".format
    >>> cubes = {name("A"): np.ones((12, 2, 16), "f4"), name("B"): np.ones((12, 8, 2), "f4")}
    >>> record = tg.capture_lora(tg.from_arrays(cubes), base_id="toy", rank=2, alpha=4)
    >>> tg.lora_info(record).targets[0].shape
    (12, 8, 16)
    """
    return records.capture_lora(_viewed(model, options), base_id=base_id, **options)


def check_lora(
    record: Checkpoint,
    *,
    against: Checkpoint | Module,
    base_id: str | None = None,
    **options: Unpack[Options],
) -> Findings:
    """Every way in which a record does not fit a checkpoint or a torch module.

    >>> name = "model.layers.0.mlp.experts.down_proj.lora_{}.weight".format
    >>> cubes = {name("A"): np.ones((12, 2, 16), "f4"), name("B"): np.ones((12, 8, 2), "f4")}
    >>> adapter = tg.from_arrays(cubes)
    >>> record = tg.capture_lora(adapter, base_id="toy", rank=2, alpha=4)
    >>> tg.check_lora(record, against=adapter, base_id="toy", rank=2, alpha=8).problems
    ['layer 0 down: scale: the record has 2.0, the target 4.0']
    """
    return records.check_lora(record, against=_viewed(against, options), base_id=base_id, **options)


def restore_lora(
    record: Checkpoint, *, into: Model, base_id: str | None = None, **options: Unpack[Options]
) -> Model:
    """Put a record's values back, unless `check_lora` finds a problem.

    A checkpoint gives a new checkpoint. A torch module is changed in place, and returned.

    >>> name = "model.layers.0.mlp.experts.down_proj.lora_{}.weight".format
    >>> cubes = {name("A"): np.ones((12, 2, 16), "f4"), name("B"): np.ones((12, 8, 2), "f4")}
    >>> given = {"base_id": "toy", "rank": 2, "alpha": 4}
    >>> record = tg.capture_lora(tg.from_arrays(cubes), **given)
    >>> fresh = tg.from_arrays({name: 0 * cube for name, cube in cubes.items()})
    >>> tg.hash(tg.restore_lora(record, into=fresh, **given)) == tg.hash(record)
    True
    """
    before = _viewed(into, options)
    after = records.restore_lora(record, into=before, base_id=base_id, **options)
    if isinstance(into, _STORED):
        return after  # type: ignore[return-value]
    from tensorgraft.torch.adapters import assign

    assign(into, before, after)
    return into


def _viewed(model: Checkpoint | Module, options: Options) -> Checkpoint:
    """A module as a checkpoint. Its adapter's name and config fill the gaps in `options`."""
    if isinstance(model, _STORED):
        return opened(model)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise InputError(f"expected a checkpoint or a torch module, not a {type(model).__name__}")
    from tensorgraft.torch import from_module
    from tensorgraft.torch.adapters import adapter_options, refuse_merged

    refuse_merged(model)
    options.update(adapter_options(model, options))
    return from_module(model)

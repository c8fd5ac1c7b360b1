"""Surgery on model checkpoints: any size, disk speed, exact bytes, and a result that loads.

>>> part = tg.select(tg.open("model/"), "model.layers.0")
>>> tg.save(part, "layer.safetensors").verified
True
"""

from __future__ import annotations

import importlib

__version__ = "0.1.0"

# Each name is imported on first use, so that a command pays only for what it runs.
_MODULES = {
    "adapters": ("capture_lora", "check_lora", "restore_lora"),
    "api.converting": ("convert",),
    "api.opening": ("open", "from_arrays"),
    "api.report": ("Report",),
    "api.saving": ("save",),
    "checkpoint": ("Checkpoint",),
    "dtypes": ("DType",),
    "errors": (
        *("Error", "InputError", "FormatError", "PatternError", "MissingTensorError"),
        *("EditError", "OutputError", "VerificationError", "Findings"),
    ),
    "families.roles": ("parse_name",),
    "models.components": ("components",),
    "models.diff": ("diff",),
    "models.domains": ("list_domains", "extract_domain", "paste_domains", "verify_domains"),
    "models.experts": ("experts",),
    "models.extraction": ("extract",),
    "models.factors": (
        *("list_factors", "check_factors", "equalize_factors"),
        *("decompose_factors", "merge_factors"),
    ),
    "models.layers": ("layers",),
    "models.lora.extracting": ("extract_lora",),
    "models.lora.merging": ("merge_lora",),
    "models.lora.records": ("lora_info",),
    "ops.algebra": ("matmul", "scale", "add"),
    "ops.casting": ("cast",),
    "ops.cleaning": ("clean_names",),
    "ops.configuring": ("configure",),
    "ops.dequantizing": ("dequantize",),
    "ops.expecting": ("expect",),
    "ops.fusing": ("split", "fuse"),
    "ops.grafting": ("graft",),
    "ops.hashing": ("hash",),
    "ops.indexing": ("slice", "take", "flip", "diagonal"),
    "ops.picking": ("find", "select", "drop"),
    "ops.rearranging": ("rearrange", "reduce"),
    "ops.renaming": ("rename",),
    "ops.stacking": ("stack", "unstack"),
    "ops.statistics": ("stats",),
    "recipes.matching": ("match",),
    "recipes.running": ("run",),
    "survey.checking": ("check",),
    "survey.info": ("info",),
    "survey.listing": ("ls",),
    "tensor": ("Tensor",),
    "tensor.work": ("limits",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if not isinstance(value, type):
        value = importlib.import_module(f"{__name__}.api.arguments").guarded(value)
    return globals().setdefault(name, value)


def __dir__() -> list[str]:
    return __all__

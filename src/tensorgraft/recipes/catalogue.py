"""The recipes and layouts that ship with the package, and which of them fit a checkpoint."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tensorgraft.errors import Error

if TYPE_CHECKING:
    from tensorgraft.checkpoint import Checkpoint

MAX_TENSORS = 5_000  # no model with a built-in layout comes near

# A name that each layout requires, so that most checkpoints rule it out without reading its file.
MARKS = {
    "hf-llama": "model.layers.0.mlp.gate_proj.weight",
    "hf-mamba": "backbone.layers.0.mixer.x_proj.weight",
    "hf-phi3": "model.layers.0.mlp.gate_up_proj.weight",
    "kizzasi-mamba": "layers.0.ssm.log_a",
    "kizzasi-rwkv6": "layers.0.time_mix.w_r",
    "rwkv6": "blocks.0.att.time_maa_w1",
}


def built_in(kind: str) -> dict[str, str]:
    """The path of each built-in "recipe" or "layout", by its name."""
    folder = os.path.join(os.path.dirname(__file__), "data", f"{kind}s")
    names = sorted(name for name in os.listdir(folder) if name.endswith(".toml"))
    return {name.removesuffix(".toml"): os.path.join(folder, name) for name in names}


def recognise(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """The built-in `layouts` that fit and the `recipes` that apply; empty if none fits."""
    likely = [name for name, mark in MARKS.items() if mark in checkpoint]
    if not likely or len(checkpoint) > MAX_TENSORS:
        return {}
    from tensorgraft.ops.expecting import config_conflicts
    from tensorgraft.recipes.layouts import check_layout
    from tensorgraft.recipes.reading import load

    try:
        files = built_in("layout")
        layouts = [name for name in likely if check_layout(checkpoint, files[name]).ok]
    except Error:
        return {}
    recipes = []
    for name, path in built_in("recipe").items():
        with open(path, encoding="utf-8") as file:
            text = file.read()
        if any(f'input_layout = "{layout}"' in text for layout in layouts):
            demands = [step.options.get("config", {}) for step in load(path).steps]
            if not any(config_conflicts(checkpoint, config) for config in demands):
                recipes.append(name)
    return {"layouts": layouts, "recipes": recipes} if layouts else {}

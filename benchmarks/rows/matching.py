"""Inferring a recipe, beside the one pass over each model that proving it takes."""

import tensorgraft as tg
from benchmarks import inputs
from benchmarks.harness import OURS, OUT, Row, tensorgraft


@inputs.built("model-fused")
def fused_model(path):
    """The model with its projections fused, as in Phi-3."""
    model = tg.fuse(tg.open(inputs.model()), "*.{q,k,v}_proj", to="*.qkv_proj")
    tg.save(tg.fuse(model, "*.{gate,up}_proj", to="*.gate_up_proj"), f"{path}/")


def matching():
    return {
        OURS: tensorgraft("match", inputs.model(), fused_model(), "-o", OUT / "recipe.toml"),
        "cat": ["cat", *inputs.shards(inputs.model()), *inputs.shards(fused_model())],
    }


ROWS = [Row("match", "`match` of two layouts of 3 GB", matching, peak_mb=150)]

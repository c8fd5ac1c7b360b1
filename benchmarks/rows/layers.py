"""Dropping layers, against mergekit's passthrough merge."""

import json
import subprocess
import sys

from benchmarks import inputs
from benchmarks.harness import OURS, OUT, ROOT, Row, tensorgraft

# Left to choose, pip would take a torch that brings gigabytes of CUDA libraries.
TORCH = "torch==2.13.0"


def mergekit():
    """The `mergekit-yaml` of a venv of its own, because its pins conflict with the tests'."""
    venv = ROOT / "mergekit"
    program = venv / "bin" / "mergekit-yaml"
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        for packages in ([TORCH], [TORCH, "mergekit"]):
            subprocess.run([venv / "bin" / "pip", "install", "--quiet", *packages], check=True)
    return program


def drop_two_layers():
    model, count = inputs.model(), inputs.CONFIG["num_hidden_layers"]
    first = (count - 1) // 2
    slices = [
        {"sources": [{"model": str(model), "layer_range": kept}]}
        for kept in ([0, first], [first + 2, count])
        if kept[0] < kept[1]
    ]
    # JSON is YAML.
    recipe = model.with_name("passthrough.yml")
    recipe.write_text(
        json.dumps({"merge_method": "passthrough", "dtype": "bfloat16", "slices": slices})
    )
    return {
        OURS: tensorgraft("layers", model, "--drop", f"{first}..{first + 1}", "-o", OUT / "model"),
        "mergekit": [mergekit(), recipe, OUT / "model", "--no-write-model-card"],
    }


ROWS = [Row("layers", "Drop two layers of 3 GB", drop_two_layers, {}, {"mergekit": 4}, 64)]

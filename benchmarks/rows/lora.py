"""Merging an adapter."""

import json

import tensorgraft as tg
from benchmarks import inputs
from benchmarks.harness import OURS, OUT, Row, script, tensorgraft
from examples.toy_model import llama_shapes

RANK = 16
PEFT = """
    import sys
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base, adapter, output = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(base, dtype="auto")
    PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)
"""


@inputs.built("adapter")
def adapter(path):
    """Rank 16 in fp32 on every linear layer of the blocks, as PEFT's `all-linear` gives."""
    shapes = {}
    for name, shape in llama_shapes(inputs.CONFIG).items():
        if name.endswith("_proj.weight"):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            shapes[f"{module}.lora_A.weight"] = (RANK, shape[1])
            shapes[f"{module}.lora_B.weight"] = (shape[0], RANK)
    tensors = tg.from_arrays(inputs.random_arrays(shapes, "fp32", 2))
    tg.save(tensors, path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 32, "target_modules": "all-linear"}
    (path / "adapter_config.json").write_text(json.dumps(config))


def merge():
    return {
        OURS: tensorgraft("lora", "merge", inputs.model(), adapter(), "-o", OUT / "merged"),
        "peft": script(PEFT, inputs.model(), adapter(), OUT / "merged"),
    }


ROWS = [Row("lora-merge", "Merge a rank-16 adapter", merge, faster={"peft": 5}, peak_mb=300)]

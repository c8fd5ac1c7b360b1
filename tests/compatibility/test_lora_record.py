"""A record of version 1, which every later release must read. Never write the file anew.

It was captured from `model(1)` below, with rank 2 and alpha 3.
"""

from pathlib import Path

import numpy as np

import tensorgraft as tg

RECORD = Path(__file__).with_name("lora_record_v1.safetensors")
SETTINGS = {"rank": 2, "alpha": 3}
EXPERTS = "model.layers.1.mlp.experts"


def model(sign):
    """Three experts in the second of two layers; gate and up share their A."""
    arrays = {"model.layers.0.mlp.weight": np.ones(4, "float32")}
    for i, (projection, shape) in enumerate({"gate": (6, 4), "up": (6, 4), "down": (4, 6)}.items()):
        module, (outputs, inputs) = f"{EXPERTS}.{projection}_proj", shape
        arrays[f"{module}.weight"] = np.ones((3, *shape), "float32")
        arrays[f"{module}.lora_A.weight"] = ramp(sign * (i + 1), (3, 2, inputs), "float32")
        arrays[f"{module}.lora_B.weight"] = ramp(sign * (i + 4), (3, outputs, 2), "float16")
    arrays[f"{EXPERTS}.up_proj.lora_A.weight"] = arrays[f"{EXPERTS}.gate_proj.lora_A.weight"]
    return tg.from_arrays(arrays)


def ramp(step, shape, dtype):
    return (step * np.arange(np.prod(shape)).reshape(shape) / 8).astype(dtype)


def test_it_is_described():
    info = tg.lora_info(tg.open(RECORD))
    assert (info.version, info.layers, info.tensors, info.parameters) == (1, 2, 5, 156)
    assert [(t.layer, t.projection, t.rank, t.scale, t.storage) for t in info.targets] == [
        (1, projection, 2, 1.5, "F32") for projection in ("gate", "up", "down")
    ]


def test_it_restores_into_the_base_that_its_hash_names():
    restored = tg.restore_lora(tg.open(RECORD), into=model(-1), **SETTINGS)
    assert tg.hash(restored) == tg.hash(model(1))
    assert restored.ties == model(1).ties


def test_it_merges():
    state = model(1).numpy()
    merged = tg.merge_lora(tg.drop(model(1), "*.lora_?"), tg.open(RECORD)).numpy()
    for module in (f"{EXPERTS}.{projection}_proj" for projection in ("gate", "up", "down")):
        delta = 1.5 * state[f"{module}.lora_B.weight"] @ state[f"{module}.lora_A.weight"]
        np.testing.assert_array_equal(merged[f"{module}.weight"], 1 + delta)

from pathlib import Path

import numpy as np

import tensorgraft as tg


def test_a_version_1_recipe_keeps_its_meaning():
    w = np.arange(8, dtype="f4").reshape(2, 4)
    v = np.array([1, 2, 3, 4], "f4")
    model = {"e.0.w": w, "e.1.w": w * 0, "v": v, "unused": v * 0, "other": v * 2}
    result = tg.run(
        Path(__file__).with_name("recipe_v1.toml"),
        model=tg.from_arrays(model),
        donor=tg.from_arrays({"e.1.w": w + 8}),
    )
    # The rows of the product are [7,5,6,4], [15,13,14,12], [0,2,1,3] and [8,10,9,11], times v.
    assert {name: array.tolist() for name, array in result.numpy().items()} == {
        "r0": [41, 55, 89],
        "r1": [21, 37, 33],
        "top": [97],
    }
    assert {tensor.dtype for tensor in result.values()} == {"F16"}
    assert result.config == {"name": "toy", "width": 3, "pad": None}

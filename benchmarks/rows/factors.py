"""Equalising and making factor pairs."""

import tensorgraft as tg
from benchmarks import inputs
from benchmarks.harness import OURS, OUT, Row, script, tensorgraft

OUTPUT = OUT / "factors.safetensors"

# With "report", it also measures what `factors equalize` reports, on a sample of the same size.
EQUALIZE = """
    import sys, torch
    from safetensors.torch import load_file, save_file

    def int8(sample, factor):
        step = factor.abs().max() / 127
        return (sample / step).round() * step

    source, output, report = sys.argv[1:]
    tensors = load_file(source)
    for layer in [name[:-2] for name in tensors if name.endswith(".0")]:
        dtype = tensors[layer + ".0"].dtype
        left, right = tensors[layer + ".0"].float(), tensors[layer + ".1"].float()
        a, b = left.abs().amax(0), right.abs().amax(1)
        scales = torch.where((a > 0) & (b > 0), (b / a).sqrt(), 1)
        new = (left * scales).to(dtype), (right / scales[:, None]).to(dtype)
        tensors[layer + ".0"], tensors[layer + ".1"] = new
        if report:
            rows, columns = torch.randperm(len(left))[:128], torch.randperm(right.shape[1])[:128]
            product = left[rows].double() @ right[:, columns].double()
            for l, r in ((left, right), new):
                a, b = l[rows].double(), r[:, columns].double()
                moved, error = a @ b - product, int8(a, l) @ int8(b, r) - product
                print(layer, moved.norm() / product.norm(), error.norm() / product.norm())
    save_file(tensors, output)
"""
DECOMPOSE = """
    import sys, torch
    from safetensors.torch import load_file, save_file

    source, output = sys.argv[1:]
    u, s, vh = torch.linalg.svd(load_file(source)["layer.weight"], full_matrices=False)
    roots = s[:128].sqrt()
    factors = {"layer.nodes.0.0": u[:, :128] * roots, "layer.nodes.0.1": roots[:, None] * vh[:128]}
    save_file({name: factor.contiguous() for name, factor in factors.items()}, output)
"""


@inputs.built("pairs.safetensors")
def pairs(path):
    """2 GB of rank-512 bf16 factors of 8192 x 2048 matrices."""
    shapes = {
        f"model.layers.{i}.mlp.up_proj.nodes.0.{member}": shape
        for i in range(round(192 * inputs.SCALE))
        for member, shape in enumerate([(8192, 512), (512, 2048)])
    }
    tg.save(tg.from_arrays(inputs.random_arrays(shapes)), path)


@inputs.built("matrix.safetensors")
def matrix(path):
    """Gaussian noise in fp32. Its flat spectrum is the slowest for an iterative method."""
    tg.save(tg.from_arrays(inputs.random_arrays({"layer.weight": (8192, 2048)}, "fp32")), path)


def equalize():
    return {
        OURS: tensorgraft("factors", "equalize", pairs(), "-o", OUTPUT),
        "script": script(EQUALIZE, pairs(), OUTPUT, "report"),
        "script, no report": script(EQUALIZE, pairs(), OUTPUT, ""),
    }


def decompose():
    return {
        OURS: tensorgraft("factors", "decompose", matrix(), "layer", "--rank", 128, "-o", OUTPUT),
        "torch.linalg.svd": script(DECOMPOSE, matrix(), OUTPUT),
    }


ROWS = [
    Row("equalize", "Equalise 2 GB of factor pairs", equalize, faster={"script": 2}, peak_mb=200),
    Row(
        "decompose", "Decompose 8192 x 2048 at rank 128", decompose, faster={"torch.linalg.svd": 5}
    ),
]

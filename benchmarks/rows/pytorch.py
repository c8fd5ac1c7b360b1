"""PyTorch files and distributed checkpoints."""

from benchmarks import inputs
from benchmarks.harness import OURS, OUT, Row, script, tensorgraft

TO_SAFETENSORS = """
    import sys, torch
    from safetensors.torch import save_file

    save_file(torch.load(sys.argv[1])["model"], sys.argv[2])
"""
TO_PT = """
    import glob, sys, torch
    from safetensors.torch import load_file

    tensors = {}
    for shard in sorted(glob.glob(sys.argv[1] + "/*.safetensors")):
        tensors.update(load_file(shard))
    torch.save(tensors, sys.argv[2])
"""
GRAFT = """
    import sys, torch

    base, donor = torch.load(sys.argv[1]), torch.load(sys.argv[2])
    base["model"].update({k: v for k, v in donor["model"].items() if ".mlp." in k})
    torch.save(base, sys.argv[3])
"""
DCP_TO_PT = """
    import sys
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(sys.argv[1], sys.argv[2])
"""


def _state(folder):
    from safetensors.torch import load_file

    tensors = {n: t for shard in inputs.shards(folder) for n, t in load_file(shard).items()}
    return {"step": 9000, "model": tensors}


def _training_checkpoint(name, folder):
    @inputs.built(name)
    def build(path):
        import torch

        torch.save(_state(folder()), path)

    return build


model_pt = _training_checkpoint("model.pt", inputs.model)
other_pt = _training_checkpoint("other.pt", inputs.other_model)


@inputs.built("model-dcp")
def model_dcp(path):
    """The model as two gloo processes save it: by rows, by columns and replicated, in turn."""
    from tests.support.pytorch import distributed

    distributed(path.parent, {path.name: _state(inputs.model())})


def convert(source, name, baseline, label="script"):
    return lambda: {
        OURS: tensorgraft("convert", source(), "-o", OUT / name),
        label: script(baseline, source(), OUT / name),
    }


def graft():
    base, donor, output = model_pt(), other_pt(), OUT / "grafted.pt"
    return {
        OURS: tensorgraft("graft", base, "*.mlp", "--from", donor, "-o", output),
        "script": script(GRAFT, base, donor, output),
    }


ROWS = [
    Row(
        "pt-to-safetensors",
        ".pt to safetensors",
        convert(model_pt, "model.safetensors", TO_SAFETENSORS),
        faster={"script": 2.5},
        peak_mb=128,
    ),
    Row(
        "safetensors-to-pt",
        "safetensors to .pt",
        convert(inputs.model, "model.pt", TO_PT),
        faster={"script": 2.5},
        peak_mb=128,
    ),
    Row("graft-pt", "Graft between two .pt files", graft, faster={"script": 2.5}, peak_mb=128),
    Row(
        "dcp",
        "Distributed checkpoint to .pt",
        convert(model_dcp, "model.pt", DCP_TO_PT, "dcp_to_torch_save"),
        faster={"dcp_to_torch_save": 2},
        peak_mb=200,
    ),
]

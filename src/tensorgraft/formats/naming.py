"""How a Hugging Face folder names its weights, and which of them a loader takes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

# In the order in which they are looked for, with the stem that each is written under.
STEMS = {
    "model": "model",
    "pytorch_model": "model",
    "diffusion_pytorch_model": "diffusion_pytorch_model",
    "adapter_model": "adapter_model",
}
_STEM = "|".join(STEMS)
_VARIANT = r"\.(?P<variant>[^./]+?)"
_FILE = re.compile(
    rf"(?P<stem>{_STEM})(?P<early>-\d+-of-\d+)?(?:{_VARIANT})??(?P<late>-\d+-of-\d+)?"
    r"\.(?P<kind>safetensors|bin)",
    re.IGNORECASE,
)
_INDEX = re.compile(
    rf"(?P<stem>{_STEM})\.(?P<kind>safetensors|bin)\.index(?:{_VARIANT})?\.json", re.IGNORECASE
)
_ANY_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|gguf|npz|h5|msgpack|ot|onnx|onnx_data|tflite|keras|distcp"
    r"|index(\.[^.]+)?\.json)",
    re.IGNORECASE | re.DOTALL,
)


class WeightFile(NamedTuple):
    name: str
    stem: str
    variant: str | None
    kind: str  # safetensors or bin
    role: str  # single, index or shard

    @property
    def precedence(self) -> tuple[int, bool, bool]:
        # transformers takes a single file before an index; diffusers does the opposite.
        late_role = "single" if self.stem.startswith("diffusion") else "index"
        return list(STEMS).index(self.stem), self.kind == "bin", self.role == late_role


def parse(name: str) -> WeightFile | None:
    """What a conventional name says of a file."""
    if found := _INDEX.fullmatch(name):
        role = "index"
    elif found := _FILE.fullmatch(name):
        role = "shard" if found["early"] or found["late"] else "single"
    else:
        return None
    return WeightFile(name, found["stem"].lower(), found["variant"], found["kind"].lower(), role)


def weight_files(names: Iterable[str]) -> list[WeightFile]:
    """The conventionally named files, the one that a loader would take first."""
    return sorted(filter(None, map(parse, names)), key=lambda file: file.precedence)


def holds_weights(name: str) -> bool:
    """Whether a file holds or indexes weights, for any framework."""
    return bool(_ANY_WEIGHTS.fullmatch(name))


def shard_names(stem: str, variant: str | None, count: int) -> list[str]:
    start = f"{stem}.{variant}" if variant else stem
    if count == 1:
        return [f"{start}.safetensors"]
    return [f"{start}-{i:05}-of-{count:05}.safetensors" for i in range(1, count + 1)]


def index_name(stem: str, variant: str | None) -> str:
    return (
        f"{stem}.safetensors.index.{variant}.json" if variant else f"{stem}.safetensors.index.json"
    )


def indexes_hidden_by(name: str) -> list[str]:
    """The index that a single file of this name would silently compete with."""
    file = parse(name)
    return [index_name(file.stem, file.variant)] if file and file.role == "single" else []

"""Tensors that a config implies but a Hugging Face folder does not store."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

FLAG = "tie_word_embeddings"


class Family(NamedTuple):
    tied: bool  # what an absent flag means
    head: str
    embedding: str  # the end of the embedding's name
    aliases: tuple[str, ...] = ()  # other names of the embedding, whatever the flag says
    flag_scales_logits: bool = False


class Tie(NamedTuple):
    name: str
    embedding: str
    alias: bool


_HEAD = "lm_head.weight"
_WORDS = "embeddings.word_embeddings.weight"
_STACKS = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_TIED_DECODER = Family(True, _HEAD, "model.embed_tokens.weight")
_ROBERTA = Family(True, "lm_head.decoder.weight", _WORDS)
_T5 = Family(True, _HEAD, "shared.weight", _STACKS, flag_scales_logits=True)
_BART = Family(True, _HEAD, "shared.weight")

FAMILIES = {
    "llama": Family(False, _HEAD, "model.embed_tokens.weight"),
    "qwen3": Family(False, _HEAD, "model.embed_tokens.weight"),
    "gemma": _TIED_DECODER,
    "gemma2": _TIED_DECODER,
    "gemma3": _TIED_DECODER,
    "gemma3_text": _TIED_DECODER,
    "smollm3": _TIED_DECODER,
    "gpt2": Family(True, _HEAD, "wte.weight"),
    "mamba": Family(True, _HEAD, "backbone.embeddings.weight"),
    "whisper": Family(True, "proj_out.weight", "decoder.embed_tokens.weight"),
    "bart": _BART,
    "mbart": _BART,
    "t5": _T5,
    "bert": Family(True, "cls.predictions.decoder.weight", _WORDS),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": Family(True, "vocab_projector.weight", _WORDS),
}

_PREDICTS_TOKENS = re.compile("LM|Generation|PreTraining|TextToText|Seq2Seq")
_TOKEN_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|tok_embeddings)\.weight$")

ShapeOf = Callable[[str], tuple[int, ...]]


def family_of(config: Mapping[str, Any]) -> Family | None:
    return FAMILIES.get(str(config.get("model_type")))


def _setting(config: Mapping[str, Any], key: str) -> Any:
    text = config.get("text_config")
    return config.get(key, text.get(key) if isinstance(text, Mapping) else None)


def is_tied(config: Mapping[str, Any]) -> bool:
    """Whether the config ties the head to the embedding."""
    flag, family = _setting(config, FLAG), family_of(config)
    return bool(family and family.tied if flag is None else flag)


def has_head(config: Mapping[str, Any]) -> bool:
    """Whether the config's architecture predicts tokens; one that names none may."""
    architectures = config.get("architectures")
    return not architectures or bool(_PREDICTS_TOKENS.search(str(architectures)))


def untied(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config with its tie cleared."""
    text = config.get("text_config")
    inner = {"text_config": {**text, FLAG: False}} if isinstance(text, Mapping) else {}
    return {**config, **inner, FLAG: False}


def ties(config: Mapping[str, Any] | None, names: Collection[str], shape_of: ShapeOf) -> list[Tie]:
    """The names that the config ties to one of `names`, whether they are stored or not."""
    if config is None:
        return []
    family = family_of(config)
    head_is_tied = is_tied(config) and has_head(config)
    if not (head_is_tied or (family and family.aliases)):
        return []
    embedding = _embedding(config, names, shape_of)
    if embedding is None:
        return []
    found = [
        Tie(alias, embedding, alias=True)
        for alias in (family.aliases if family else ())
        if any(name != alias and name.startswith(alias.partition(".")[0] + ".") for name in names)
    ]
    if head_is_tied:
        # A multimodal model keeps its head beside its language model.
        tower = "language_model." if embedding.startswith("language_model.model.") else ""
        found.append(Tie(tower + (family.head if family else _HEAD), embedding, alias=False))
    return found


def _embedding(config: Mapping[str, Any], names: Collection[str], shape_of: ShapeOf) -> str | None:
    # Names come first, because a shape costs the header of a shard that may not be needed.
    if family := family_of(config):
        found = [name for name in names if f".{name}".endswith(f".{family.embedding}")]
    else:
        found = [name for name in names if _TOKEN_EMBEDDING.search(name)]
        if len(found) != 1:
            vocabulary = (_setting(config, "vocab_size"),)
            likely = found or [name for name in names if "emb" in name or "shared" in name]
            found = [n for n in likely if len(shape_of(n)) == 2 and shape_of(n)[:1] == vocabulary]
    return found[0] if len(found) == 1 else None

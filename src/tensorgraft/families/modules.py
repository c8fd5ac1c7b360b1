"""What kind of module holds a weight, and what it is called once the model is loaded."""

from __future__ import annotations

import re

# Weights that are looked up by row, not multiplied by.
LOOKUP = re.compile(
    r"(^|\.)(\w*embeddings?|embed(_tokens|_positions|_in)?|\w+_emb(ed)?|emb|wte|wpe|shared"
    r"|relative_attention_bias)\.weight$"
)

# The module that holds all but the head. Some published files leave it out of their names.
BODIES = {
    "gpt2": "transformer",
    "gpt_neo": "transformer",
    "bloom": "transformer",
    "opt": "model",
    "bart": "model",
}

# From the names on disk to those in memory, by model type; "" is for all.
LOADED_NAMES = {
    "": ((r"\bLayerNorm\.gamma$", "LayerNorm.weight"), (r"\bLayerNorm\.beta$", "LayerNorm.bias")),
}

# PEFT's task for an architecture. The other tasks add modules of their own to `modules_to_save`.
TASKS = {"ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM"}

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

_LEGACY = ((r"\bLayerNorm\.gamma$", "LayerNorm.weight"), (r"\bLayerNorm\.beta$", "LayerNorm.bias"))
_MIXTRAL = ((r"\.block_sparse_moe\.", ".mlp."),)
_VIT = (
    (r"\bencoder\.layer\.", "layers."),
    (r"\battention\.attention\.(?:(q)uery|(k)ey|(v)alue)\.", r"attention.\1\2\3_proj."),
    (r"\battention\.output\.dense\.", "attention.o_proj."),
    (r"\bintermediate\.dense\.", "mlp.fc1."),
    (r"\boutput\.dense\.", "mlp.fc2."),
)
_LLAVA = (
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^language_model\.model\.", "model.language_model."),
    (r"^vision_tower\.vision_model\.", "vision_tower."),
    (r"^(vision_tower|vision_model|multi_modal_projector)\.", r"model.\1."),
)
_QWEN_VL = (
    (r"^model\.(?!language_model\.|visual\.)", "model.language_model."),
    (r"^visual\.", "model.visual."),
)

# How transformers 5 renames tensors as it loads them, by model type; "" is for all.
LOADED_NAMES: dict[str, tuple[tuple[str, str], ...]] = {
    "": _LEGACY,
    "gpt_neox": ((r"^embed_out\.", "lm_head."),),
    **dict.fromkeys(("mixtral", "minimax", "minimax_m2"), _MIXTRAL),
    **dict.fromkeys(("vit", "deit", "ijepa", "vit_mae", "vit_msn", "vivit"), _VIT),
    **dict.fromkeys(("llava", "llava_next", "llava_onevision", "vipllava", "mllama"), _LLAVA),
    **dict.fromkeys(("gemma3", "paligemma", "mistral3", "internvl", "aya_vision"), _LLAVA),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), _QWEN_VL),
}

# Model types whose modules keep their names as they load, but for the fusing of experts.
UNRENAMED = frozenset(
    {
        *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi", "phi3"),
        *("gpt2", "gpt_neo", "gptj", "gpt_bigcode", "starcoder2", "opt", "bloom", "falcon", "mpt"),
        *("olmo", "olmo2", "olmo3", "cohere", "cohere2", "granite", "smollm3", "stablelm", "glm4"),
        *("qwen2_moe", "qwen3_moe", "olmoe", "deepseek_v2", "deepseek_v3", "glm4_moe", "gpt_oss"),
        *("bert", "roberta", "xlm-roberta", "distilbert", "albert", "electra", "deberta-v2"),
        *("modernbert", "mpnet", "t5", "mt5", "bart", "mbart", "marian", "whisper"),
        *("mamba", "mamba2", "falcon_mamba", "qwen3_vl", "idefics3", "smolvlm"),
    }
)

# Matrices on which PEFT cannot run a pair, since their modules are not called in the usual way.
UNPAIRED = re.compile(
    r"\.((mixer|mamba)\.(out_proj|dt_proj)|mlp\.router|embed_positions|rel_embeddings)\.weight$"
)

# A matrix of one expert. transformers fuses these, so PEFT takes a mixture's all or none.
EXPERT = re.compile(r"(.+\.experts)\.[0-9]+\.(w[123]|(?:gate|up|down)_proj)\.weight")

# PEFT's task for an architecture. The other tasks add modules of their own to `modules_to_save`.
TASKS = {"ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM"}

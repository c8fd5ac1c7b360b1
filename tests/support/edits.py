"""Tiny random models of many families, and the oracles for edits to their structure."""

import json

import torch
import transformers

from support.oracles import perturbed

TEXT = {
    "num_hidden_layers": 12,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 100,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_heads": 2, "vocab_size": 100}
TOKENS = torch.arange(24)[None] * 7 % 97 + 3  # longer than any sliding window in the tests


def build(class_name, **settings):
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    return perturbed(model_class(model_class.config_class(**settings)))


def causal(family, **settings):
    return build(f"{family}ForCausalLM", **TEXT | settings)


def saved(model, folder, without=(), settings=None, **options):
    """Save a model, with its config as an earlier release would have written it."""
    model.save_pretrained(folder, **options)
    config = {k: v for k, v in config_of(folder).items() if k not in without}
    write_config(folder, config | (settings or {}))
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))


def output(model, **inputs):
    with torch.no_grad():
        return model(input_ids=TOKENS, use_cache=False, **inputs).logits


def run_in_order(model, order):
    """Make a decoder run its own layer objects in another order, each with its own mask."""
    config = model.config
    model.model.layers = torch.nn.ModuleList(model.model.layers[i] for i in order)
    config.num_hidden_layers = len(order)
    if getattr(config, "layer_types", None):
        config.layer_types = [config.layer_types[i] for i in order]
    return model

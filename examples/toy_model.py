"""Write a small sharded Llama with random weights: `python examples/toy_model.py model/`."""

import sys

import numpy as np

import tensorgraft as tg


def llama_config(*, layers, hidden, inner, heads, kv_heads, vocabulary, tied):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
    }


def llama_shapes(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden)}
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    shapes["model.norm"] = (hidden,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def toy_model(seed=0):
    """Four layers of width 8, in bf16, with the head tied to the embedding."""
    config = llama_config(
        layers=4, hidden=8, inner=16, heads=2, kv_heads=1, vocabulary=32, tied=True
    )
    random = np.random.default_rng(seed)
    arrays = {
        name: random.normal(0, 0.2, shape).astype(tg.DType.BF16.numpy)
        for name, shape in llama_shapes(config).items()
    }
    return tg.from_arrays(arrays, config=config)


if __name__ == "__main__":
    for seed, folder in enumerate(sys.argv[1:]):
        tg.save(toy_model(seed), folder, shard_size="2kB", force=True)

"""GGUF files as the gguf package writes and reads them, and what llama.cpp makes of them."""

import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
WIDTH, HEADS = 64, 4
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
TOOLS = os.pathsep.join([os.environ["PATH"], str(Path(__file__).parents[2] / ".tools" / "bin")])


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_llama(path, layers=range(12), quant=Type.Q8_0, arch="llama", **writer_options):
    """A Llama that llama.cpp runs, or a "deci", which is one with sizes of its own in each layer.

    A layer's values and sizes depend on its number alone.
    """
    varied = arch == "deci"
    inner = [32 * (1 + layer % 3 * varied) for layer in layers]
    kv_heads = [1 + layer % 2 * varied for layer in layers]
    writer = gguf.GGUFWriter(path, arch, **writer_options)
    writer.add_name("tiny")
    writer.add_file_type(
        gguf.LlamaFileType[f"MOSTLY_{quant.name}".replace("MOSTLY_F32", "ALL_F32")]
    )
    writer.add_block_count(len(layers))
    writer.add_context_length(128)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(inner if varied else inner[0])
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(kv_heads if varied else kv_heads[0])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([0.0] * len(TOKENS))
    writer.add_token_types([2, 3, 3, *[6] * 256])

    def add(prefix, seed, shapes):
        random = np.random.default_rng(seed)
        for name, shape in shapes.items():
            values = random.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
            kind = quant if len(shape) > 1 else Type.F32
            writer.add_tensor(f"{prefix}{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)

    table = (len(TOKENS), WIDTH)
    add("", 1000, {"token_embd": table, "output_norm": (WIDTH,), "output": table})
    for i, layer in enumerate(layers):
        kv = WIDTH // HEADS * kv_heads[i]
        shapes = {
            **dict.fromkeys(("attn_norm", "ffn_norm"), (WIDTH,)),
            **dict.fromkeys(("attn_q", "attn_output"), (WIDTH, WIDTH)),
            **dict.fromkeys(("attn_k", "attn_v"), (kv, WIDTH)),
            **dict.fromkeys(("ffn_gate", "ffn_up"), (inner[i], WIDTH)),
            "ffn_down": (WIDTH, inner[i]),
        }
        add(f"blk.{i}.", layer, shapes)
    finish(writer)
    return path


def tensors_in(path):
    """Each tensor's type, shape and bytes."""
    return {
        t.name: (t.tensor_type.name, tuple(t.shape.tolist())[::-1], t.data.tobytes())
        for t in gguf.GGUFReader(path).tensors
    }


def decoded(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def pairs_in(path):
    """Each key's types and value, without the provenance."""
    return {
        key: ([kind.name for kind in field.types], field.contents())
        for key, field in gguf.GGUFReader(path).fields.items()
        if not key.startswith("GGUF.") and key != "tensorgraft"
    }


def llama_cpp(tool, *arguments):
    program = shutil.which(tool, path=TOOLS)
    assert program, f"{tool} is not installed: micromamba install llama.cpp"
    done = subprocess.run(
        [program, *map(str, arguments)],
        capture_output=True,
        timeout=300,
        env={**os.environ, "OMP_THREAD_LIMIT": "1"},
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout


def generated(path):
    """The bytes that llama.cpp generates, greedily."""
    text = llama_cpp("llama-simple", "-m", path, "-n", 24, "-ngl", 0, "Once").partition(b"Once")[2]
    assert len(text) >= 12
    return text

"""Listing a GGUF file, whose header holds a whole tokenizer."""

from benchmarks import inputs
from benchmarks.harness import OURS, Row, script, tensorgraft

TOKENS = 150_000
LIST = """
    import sys, gguf

    for tensor in gguf.GGUFReader(sys.argv[1]).tensors:
        print(tensor.name, tensor.tensor_type.name, tensor.shape)
"""


@inputs.built("vocabulary.gguf")
def with_vocabulary(path):
    """300 small tensors, after as many tokens and merges as Qwen has."""
    import gguf

    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_token_list([f"token{i}" for i in range(TOKENS)])
    writer.add_token_types([1] * TOKENS)
    writer.add_token_merges([f"tok en{i}" for i in range(TOKENS)])
    shapes = {f"blk.{i}.part_{j}.weight": (64, 64) for i in range(30) for j in range(10)}
    for name, values in inputs.random_arrays(shapes, "fp16").items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def listing():
    return {
        OURS: tensorgraft("ls", with_vocabulary()),
        "GGUFReader": script(LIST, with_vocabulary()),
    }


ROWS = [Row("gguf-ls", "`ls` of a GGUF with 150,000 tokens", listing, faster={"GGUFReader": 10})]

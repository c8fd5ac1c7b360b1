"""What a tensor's name says of its place in a model."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

STACKS = ("layers", "layer", "blocks", "block", "blk", "h", "resblocks", "core_blocks")

# The first row that matches decides. Each is searched for as whole segments of the name.
ROLES = {
    "norm": r"\w*norm\w*|ln(_?\w{1,4})?|\w+_ln",
    "attention_qkv": r"qkv(_proj)?|attn_qkv|c_attn|query_key_value|wqkv|in_proj_(weight|bias)",
    "attention_q": r"q(_proj|_lin|_[ab]_proj)?|query|wq|to_q|attn_q",
    "attention_k": r"(?<!ffn\.)(k(_proj|_lin)?|key|wk|to_k|attn_k)",
    "attention_v": r"(?<!ffn\.)(v(_proj|_lin)?|value|wv|to_v|attn_v)",
    "attention_o": (
        r"o(_proj)?|out_lin|to_out|attn_output"
        r"|\w*(attn|attention|att)\.(out_proj|c_proj|proj|dense|wo|output)"
    ),
    "router": r"router|ffn_gate_inp|(mlp|\w*moe)\.gate",
    "mlp_gate_up": r"gate_up_proj",
    "mlp_gate": r"gate_proj|w1|wi_0|ffn_gate(_exps)?",
    "mlp_up": (
        r"up_proj|w3|wi(_1)?|\w*fc1|c_fc|lin1|dense_h_to_4h|intermediate\.dense|ffn_up(_exps)?"
    ),
    "mlp_down": (
        r"down_proj|w2|wo|\w*fc2|mlp\.c_proj|lin2|dense_4h_to_h|output\.dense|ffn_down(_exps)?"
    ),
    "head": r"lm_head|proj_out|(pre_)?classifier|score|head|qa_outputs|vocab_\w+|cls|^output",
    "embedding": r"\w*emb\w*|wte|wpe|shared",
}

_LAYER = re.compile(rf"(?:^|\.)(?:{'|'.join(STACKS)})\.([0-9]{{1,9}})(?=\.|$)")
_NODE = re.compile(r"(?:^|\.)nodes\.([0-9]{1,9})(?=\.|$)")
_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


class NameParts(NamedTuple):
    layer: int | None
    role: str
    node: int | None


def parse_name(name: str) -> NameParts:
    """The layer number, role and factor node in a name. An unknown role is `other`.

    >>> tg.parse_name("model.layers.3.self_attn.q_proj.nodes.0.1")
    NameParts(layer=3, role='attention_q', node=0)
    """
    layer, node = _LAYER.search(name), _NODE.search(name)
    return NameParts(
        int(layer[1]) if layer else None, role_of(name), int(node[1]) if node else None
    )


def stack_of(name: str) -> str | None:
    """The name of the stack of layers that a tensor is in, such as `model.layers`."""
    layer = _LAYER.search(name)
    return name[: layer.start(1) - 1] if layer else None


def role_of(name: str) -> str:
    return _role(_NUMBER.sub("0", name).lower())


@lru_cache(maxsize=4096)
def _role(name: str) -> str:
    found = (
        r for r, regex in ROLES.items() if re.search(rf"(?:^|(?<=\.))(?:{regex})(?=\.|$)", name)
    )
    return next(found, "other")

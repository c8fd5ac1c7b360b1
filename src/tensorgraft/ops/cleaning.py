"""Removing what training wrappers add to names."""

from __future__ import annotations

import re

from tensorgraft.checkpoint import Checkpoint
from tensorgraft.ops.renaming import renamed

# torch.compile, FSDP, activation checkpointing and Lightning's strategies wrap any submodule.
_ANYWHERE = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module"
    r"|_forward_module)\."
)
# DataParallel and DDP wrap the whole model. Further in, `module` may be a name of its own.
_IN_FRONT = re.compile(r"^(module\.)+")


def clean_name(name: str) -> str:
    """One name without its wrappers."""
    return _IN_FRONT.sub("", _ANYWHERE.sub("", name))


def clean_names(checkpoint: Checkpoint) -> Checkpoint:
    """Remove `module.` in front, and the wrappers of compile and FSDP anywhere.

    >>> list(tg.clean_names(tg.from_arrays({"module.0._orig_mod.weight": np.ones(2)})))
    ['0.weight']
    """
    names = {name: new for name in checkpoint if (new := clean_name(name)) != name}
    return renamed(checkpoint, names, {"op": "clean_names"})

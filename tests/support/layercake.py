"""A small torch model with LayerCake's layout."""

import torch
from torch import nn

from support.oracles import perturbed


class Lite(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.log_alpha = nn.Parameter(torch.zeros(1))
        self.ln = nn.LayerNorm(width)
        self.gate_proj, self.up_proj = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.down_proj = nn.Linear(2 * width, width)

    def forward(self, h):
        x = self.ln(h)
        return self.log_alpha.exp() * self.down_proj(self.gate_proj(x).sigmoid() * self.up_proj(x))


class Full(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.log_alpha = nn.Parameter(torch.zeros(1))
        layers = (nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True) for _ in "01")
        self.blocks = nn.Sequential(*layers)

    def forward(self, h):
        return self.log_alpha.exp() * (self.blocks(h) - h)


class LayerCake(nn.Module):
    def __init__(self, domains, d_model=24, d_abi=8, brick=Lite, router=True, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.token_emb = nn.Embedding(30, d_model)
        self.core_blocks = nn.Sequential(nn.Linear(d_model, d_model), nn.GELU())
        self.core_to_abi = nn.Linear(d_model, d_abi, bias=False)
        self.abi_ln = nn.LayerNorm(d_abi)
        self.domain_modules = nn.ModuleDict([(name, brick(d_abi)) for name in domains])
        self.router = None
        if router:
            net = nn.Sequential(nn.Linear(d_abi, 256), nn.GELU(), nn.Linear(256, len(domains)))
            self.router = nn.ModuleDict({"net": net})
        self.abi_to_core = nn.Linear(d_abi, d_model, bias=False)
        self.lm_head = nn.Linear(d_model, 30, bias=False)
        perturbed(self, seed)

    @torch.no_grad()
    def forward(self):
        core = self.core_blocks(self.token_emb(torch.arange(12)[None]))
        h = self.abi_ln(self.core_to_abi(core))
        bricks = list(self.domain_modules.values())
        gates = self.router.net(h).sigmoid() if self.router else torch.ones(len(bricks))
        h = h + sum(gates[..., i, None] * brick(h) for i, brick in enumerate(bricks))
        return self.lm_head(core + self.abi_to_core(h))

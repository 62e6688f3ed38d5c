"""The model, written once: a decoder block with Hugging Face's names and static shapes.

Llama, Qwen2 and Qwen3 are settings of it. With T new tokens and S cache slots:

    x        [1, 1, T, hidden]             cos, sin   [1, 1, T, head_dim / 2]
    mask     [1, 1, T, S + T], added       k, v cache [1, kv_heads, S, head_dim]
"""

import torch
from torch import Tensor, nn

from llm.checkpoint.config import ModelConfig
from llm.model.marks import cached, named


def linear(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    """A layer without storage: one block serves all layers, each of which brings its weights."""
    return nn.Linear(inputs, outputs, bias, device="meta")


def norm(width: int, config: ModelConfig) -> nn.RMSNorm:
    return nn.RMSNorm(width, config.norm_eps, device="meta")


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = c = config
        self.q_proj = linear(c.hidden, c.heads * c.head_dim, c.qkv_bias)
        self.k_proj = linear(c.hidden, c.kv_heads * c.head_dim, c.qkv_bias)
        self.v_proj = linear(c.hidden, c.kv_heads * c.head_dim, c.qkv_bias)
        self.o_proj = linear(c.heads * c.head_dim, c.hidden, c.o_bias)
        if c.qk_norm:
            self.q_norm = norm(c.head_dim, c)
            self.k_norm = norm(c.head_dim, c)

    def heads(self, x: Tensor, count: int) -> Tensor:
        return x.reshape(1, -1, count, self.config.head_dim).permute(0, 2, 1, 3)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor, name: str) -> Tensor:
        a, b = x.split(self.config.head_dim // 2, dim=-1)
        return torch.cat([named(a * cos - b * sin, name), b * cos + a * sin], dim=-1)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, k_cache: Tensor, v_cache: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        c, tokens = self.config, x.shape[2]
        q = self.heads(self.q_proj(x), c.heads)
        k = self.heads(self.k_proj(x), c.kv_heads)
        v = self.heads(self.v_proj(x), c.kv_heads)
        if c.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q = self.rope(q, cos, sin, "q_rope")
        k = named(cached(self.rope(k, cos, sin, "k_rope")), "keys")
        v = named(cached(v), "values")

        rows = c.heads // c.kv_heads * tokens
        keys = torch.cat([k_cache, k], dim=2).permute(0, 1, 3, 2)
        scores = named(q.reshape(1, c.kv_heads, rows, c.head_dim) @ keys, "scores")
        scores = named(scores.reshape(1, c.heads, tokens, -1) + mask, "masked")
        shares = scores.softmax(-1).reshape(1, c.kv_heads, rows, -1)
        mixed = named(shares @ torch.cat([v_cache, v], dim=2), "mixed")
        mixed = mixed.reshape(1, c.heads, tokens, c.head_dim).permute(0, 2, 1, 3)
        return self.o_proj(mixed.reshape(1, 1, tokens, -1)), k, v


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = linear(config.hidden, config.mlp, config.mlp_bias)
        self.up_proj = linear(config.hidden, config.mlp, config.mlp_bias)
        self.down_proj = linear(config.mlp, config.hidden, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(named(named(gate * gate.sigmoid(), "silu") * up, "product"))


class Block(nn.Module):
    """Returns the new residual stream, and the keys and values of the new tokens alone."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_layernorm = norm(config.hidden, config)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = norm(config.hidden, config)
        self.mlp: nn.Module = MLP(config)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, k_cache: Tensor, v_cache: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        attended, k, v = self.self_attn(self.input_layernorm(x), cos, sin, mask, k_cache, v_cache)
        x = named(x + attended, "residual")
        return named(x + self.mlp(self.post_attention_layernorm(x)), "output"), k, v


class Head(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = norm(config.hidden, config)
        self.lm_head = linear(config.hidden, config.vocab)

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.lm_head(self.norm(x)),)


def load_block(weights: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Puts attention's 1/sqrt(head_dim) into a checkpoint's layer: the block has no op for it."""
    last = "self_attn.q_norm." if config.qk_norm else "self_attn.q_proj."
    scale = config.head_dim**-0.5
    return {name: w * scale if name.startswith(last) else w for name, w in weights.items()}

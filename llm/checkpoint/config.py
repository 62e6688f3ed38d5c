"""The shape of a model, whatever file format it came in. Importing this does not import torch."""

from dataclasses import MISSING, dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from llm.errors import UserError

if TYPE_CHECKING:
    from transformers import PretrainedConfig

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"
# Linear layers that no checkpoint has. The methods `centre_keys` and `rotate_mlp` make them.
KEY_SHIFT, HADAMARD = ADDED_LAYERS = "self_attn.k_shift", "mlp.hadamard"

# Granite 4 stores gate_proj and up_proj as one matrix, in that order, and down_proj as the other.
FUSED_MLP_FAMILY = "granitemoehybrid"
FUSED_INPUT, FUSED_OUTPUT = "shared_mlp.input_linear.weight", "shared_mlp.output_linear.weight"

_ROWS = 8192
# Far above any model that fits an NPU. Planning takes time and memory in proportion to some.
_LIMITS = {
    "layers": ("number of layers", 256),
    "hidden": ("hidden size", 1 << 15),
    "mlp": ("MLP size", 1 << 17),
    "heads": ("number of heads", 128),
    "head_dim": ("head size", 512),
    "vocab": ("vocabulary size", 1 << 20),
}
_IDENTITY = (
    "ModelConfig(family='{family}', hidden={hidden}, mlp={mlp}, layers={layers}, heads={heads}, "
    "kv_heads={kv_heads}, head_dim={head_dim}, vocab={vocab}, norm_eps={norm_eps}, "
    "rope_theta={rope_theta}, rope_scaling={rope_scaling}, max_positions={max_positions}, "
    "qkv_bias={qkv_bias}, o_bias={o_bias}, mlp_bias={mlp_bias}, qk_norm={qk_norm}, tied={tied})"
)
_SCALING = (
    "Llama3Scaling(factor={factor}, low_freq_factor={low_freq_factor}, "
    "high_freq_factor={high_freq_factor}, original_max_positions={original_max_positions})"
)


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_max_positions: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    attention_factor: float  # scales both the queries and the keys


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    attention: float | None = None  # of the scores; `None` is the usual 1 / sqrt(head_dim)
    residual: float = 1.0  # of what attention and the MLP add to the residual stream
    logits: float = 1.0


@dataclass(frozen=True)
class ModelConfig:
    """It is stored in the manifest. A new field needs a default: what older files meant."""

    family: str  # the `model_type` of transformers
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    max_positions: int
    qkv_bias: bool
    o_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    linear_rope: float = 1.0  # divides the positions
    yarn: Yarn | None = None
    no_rope_layers: tuple[int, ...] = ()
    rope: bool = True  # false only in what `of_layer` gives for those layers
    sliding_window: int | None = None  # `max_positions` is no longer, so it never hides a token
    multipliers: Multipliers = Multipliers()

    def __post_init__(self) -> None:
        fix = "check the model's configuration against its original"
        for field, (name, limit) in _LIMITS.items():
            if (value := getattr(self, field)) > limit:
                raise UserError(f"the model's {name} is {value:,}, and the limit is {limit:,}", fix)
        if self.heads % self.kv_heads:
            raise UserError(f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly", fix)
        if self.head_dim < 2 or self.head_dim % 2:
            raise UserError(f"RoPE needs an even head size, not {self.head_dim}", fix)

    def of_layer(self, layer: int) -> "ModelConfig":
        """What this layer's block is built from."""
        return replace(self, rope=False) if layer in self.no_rope_layers else self

    def identity(self) -> str:
        """For the weights' fingerprint, which released files hold. So it spells the first fields
        as format 1 did, and a later field only where that differs from its default."""
        later = [f.name for f in fields(self) if f.default not in (MISSING, getattr(self, f.name))]
        scaling = self.rope_scaling and _SCALING.format(**vars(self.rope_scaling))
        values = vars(self) | {"rope_scaling": scaling}
        return _IDENTITY.format(**values) + "".join(f", {n}={values[n]}" for n in sorted(later))

    def vocabulary_parts(self) -> list[slice]:
        """The embedding and the head are too large to hold in float, and go in these rows."""
        return [slice(i, min(i + _ROWS, self.vocab)) for i in range(0, self.vocab, _ROWS)]

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors of one layer, by their names in `Checkpoint.layer`."""
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: dict[str, tuple[int, ...]] = {}
        for name, outputs, inputs, bias in (
            ("self_attn.q_proj", q, self.hidden, self.qkv_bias),
            ("self_attn.k_proj", kv, self.hidden, self.qkv_bias),
            ("self_attn.v_proj", kv, self.hidden, self.qkv_bias),
            ("self_attn.o_proj", self.hidden, q, self.o_bias),
            ("mlp.gate_proj", self.mlp, self.hidden, self.mlp_bias),
            ("mlp.up_proj", self.mlp, self.hidden, self.mlp_bias),
            ("mlp.down_proj", self.hidden, self.mlp, self.mlp_bias),
        ):
            shapes[f"{name}.weight"] = (outputs, inputs)
            if bias:
                shapes[f"{name}.bias"] = (outputs,)
        if self.qk_norm:
            shapes["self_attn.q_norm.weight"] = (self.head_dim,)
            shapes["self_attn.k_norm.weight"] = (self.head_dim,)
        shapes["input_layernorm.weight"] = (self.hidden,)
        shapes["post_attention_layernorm.weight"] = (self.hidden,)
        return shapes

    def stored_layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The same tensors as the checkpoint holds them."""
        shapes = self.layer_shapes()
        if self.family != FUSED_MLP_FAMILY:
            return shapes
        rest = {name: shape for name, shape in shapes.items() if not name.startswith("mlp.")}
        fused = {FUSED_INPUT: (2 * self.mlp, self.hidden), FUSED_OUTPUT: (self.hidden, self.mlp)}
        return rest | fused

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of the model, by Hugging Face's full name. A tied head is not listed."""
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocab, self.hidden)}
        for index in range(self.layers):
            for name, shape in self.stored_layer_shapes().items():
                shapes[f"model.layers.{index}.{name}"] = shape
        shapes[FINAL_NORM] = (self.hidden,)
        if not self.tied:
            shapes[HEAD] = (self.vocab, self.hidden)
        return shapes

    def to_transformers(self) -> "PretrainedConfig":
        from transformers import AutoConfig

        rope: dict[str, Any] = {"rope_type": "default", "rope_theta": self.rope_theta}
        if scaling := self.rope_scaling:
            rope |= {
                "rope_type": "llama3",
                "factor": scaling.factor,
                "low_freq_factor": scaling.low_freq_factor,
                "high_freq_factor": scaling.high_freq_factor,
                "original_max_position_embeddings": scaling.original_max_positions,
            }
        elif yarn := self.yarn:
            rope |= vars(yarn) | {"rope_type": "yarn"}
            rope["original_max_position_embeddings"] = rope.pop("original_max_positions")
        elif self.linear_rope != 1:
            rope |= {"rope_type": "linear", "factor": self.linear_rope}
        biases = {"attention_bias": self.qkv_bias, "mlp_bias": self.mlp_bias}
        has_rope = [int(self.of_layer(layer).rope) for layer in range(self.layers)]
        no_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        multipliers = {
            "embedding_multiplier": self.multipliers.embedding,
            "attention_multiplier": self.multipliers.attention,
            "residual_multiplier": self.multipliers.residual,
            "logits_scaling": 1 / self.multipliers.logits,
        }
        own: dict[str, dict[str, Any]] = {
            "granite": biases | multipliers,
            FUSED_MLP_FAMILY: {
                **multipliers,
                "attention_bias": self.qkv_bias,
                "layer_types": ["full_attention"] * self.layers,
                "mamba_n_heads": 1,  # unused, but it must divide the width
                "num_local_experts": 0,
                "position_embedding_type": "rope",
                "shared_intermediate_size": self.mlp,
            },
            "llama": biases,
            "mistral": {"sliding_window": None},
            "qwen2": {},
            "qwen3": {"attention_bias": self.qkv_bias},
            "smollm3": {**biases, **no_ids, "no_rope_layers": has_rope},
        }
        return AutoConfig.for_model(
            self.family,
            hidden_size=self.hidden,
            intermediate_size=self.mlp,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_dim,
            vocab_size=self.vocab,
            rms_norm_eps=self.norm_eps,
            rope_parameters=rope,
            max_position_embeddings=self.max_positions,
            tie_word_embeddings=self.tied,
            **own[self.family],
        )

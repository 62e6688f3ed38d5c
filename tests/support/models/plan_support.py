"""Real models' shapes, and their plans."""

from dataclasses import replace

from llm.planning.fit import fit
from llm.planning.recipe import Recipe
from llm.spec.config import ModelConfig
from llm.spec.socs import Target, find_soc

QWEN = ModelConfig(
    family="qwen3", hidden=2048, mlp=6144, layers=28, heads=16, kv_heads=8, head_dim=128,
    vocab=151936, norm_eps=1e-6, rope_theta=1e6, rope_scaling=None, max_positions=40960,
    qkv_bias=False, o_bias=False, mlp_bias=False, qk_norm=True, tied=True,
)  # fmt: skip
QWEN_4B = replace(QWEN, hidden=2560, mlp=9728, layers=36, heads=32)
SMOL = replace(
    QWEN,
    hidden=576,
    mlp=1536,
    layers=30,
    heads=9,
    kv_heads=3,
    head_dim=64,
    vocab=49152,
    qk_norm=False,
)
NO_RECIPE = Recipe("x", "x")


def planned(config, soc="SM8650", emulator=False, recipe=NO_RECIPE, **options):
    recipe, target = recipe.changed("the test", **options), Target(find_soc(soc), emulator)
    return fit(recipe, config, target)

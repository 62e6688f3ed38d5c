"""What a recipe comes to for one model on one SoC: defaults filled in, conflicts refused."""

from collections.abc import Iterable
from dataclasses import fields, replace

from llm.base import console
from llm.checkpoint.families import family_of
from llm.errors import UserError
from llm.planning.recipe import Recipe
from llm.quant.tuning.budget import CostModel
from llm.spec import scheme as schemes
from llm.spec.config import ModelConfig
from llm.spec.methods import Methods
from llm.spec.scheme import EMBEDDING, HEAD, SCHEMES, WEIGHT_FORMATS
from llm.spec.settings import READERS, Settings, chunk_tokens, matrix_shapes, parameters
from llm.spec.socs import Soc

_LARGE = 450e6  # parameters, from which 4-bit weights are the default: "0.5B" models and up
_LARGE_READER = 2.5e9  # for the other tasks, whose chunks gain less from narrow weights
_CONTEXTS_SHARED = (512, 1024, 2048, 4096, 8192)  # docs/benchmarks.md has the cycles of each
_CONTEXTS_READER = (256, 512, 1024, 2048)  # passages are short, and the longest sets the memory
_CONTEXT = 1024
_PREFILL = 128
# A tree of 32 gives more tokens than one of 16 by more than it adds cycles: benchmarks/README.md.
_VERIFY = (32, 16, 8)


def resolve_settings(
    recipe: Recipe, config: ModelConfig, soc: Soc, shared_weights: bool
) -> Settings:
    shapes = matrix_shapes(config)
    task = recipe.task or "generate"
    large = _LARGE if task == "generate" else _LARGE_READER
    scheme = recipe.scheme or ("16a4w" if parameters(config) >= large else "16a8w")
    for table in (recipe.weights, recipe.inputs):
        for pattern in table.get(scheme, {}):
            if not recipe.shipped and not any(schemes.matches(name, pattern) for name in shapes):
                raise UserError(
                    f"the recipe's pattern '{pattern}' matches no layer",
                    f"layers have names like layers.0.mlp.down_proj, {EMBEDDING} and {HEAD}",
                )
    context = _context(recipe, config, shared_weights)
    prefill = recipe.prefill or min(_PREFILL, max(context[0] // 2, 1))
    if prefill >= context[0]:
        raise UserError(
            f"a prefill chunk of {prefill} tokens does not fit a context of {context[0]}",
            f"use --prefill {context[0] // 2}, or a longer --context",
        )
    verify = recipe.verify if task == "generate" else 0
    if verify is None:
        sizes = _VERIFY[1:] if config.recurrent_layers else _VERIFY  # these pay for each row
        fitting = (size for size in sizes if size < prefill)
        verify = next(fitting, 0) if shared_weights else 0
    elif verify >= prefill:
        raise UserError(
            f"verify ({verify}) must be less than prefill ({prefill})",
            "use a larger --prefill, or --verify 0",
        )
    methods = _methods(recipe, scheme)
    weights = {name: _format(name, i, recipe, scheme, soc) for name, (_, i) in shapes.items()}
    settings = Settings(
        scheme=scheme,
        kv_bits=_kv_bits(recipe, scheme, config, soc),
        context=context,
        prefill=chunk_tokens(prefill, verify, context[0]),
        verify=verify,
        verify_decodes=verify > 0,
        shards=recipe.shards or 0,
        calibration_tokens=recipe.calibration_tokens or (16384 if scheme == "16a4w" else 8192),
        mix_calibration=recipe.mix_calibration,
        effort=recipe.effort,
        block=recipe.block,
        plugins=recipe.plugins,
        methods=methods,
        weights=weights,
        inputs={name: _input_bits(name, weights[name], recipe, scheme) for name in shapes},
        open_layers=_open_layers(recipe, scheme, shapes),
        cycle_budget=recipe.cycle_budget,
        opening=recipe.raw_text,
        task=task,
    )
    if not settings.open_layers:
        return settings
    cost_model, equal = CostModel(config, settings), dict.fromkeys(settings.open_layers, 1.0)
    chosen = cost_model.allocate(equal, cost_model.usual_budget(), soc.lpbq)
    return replace(settings, weights=chosen)


def _open_layers(recipe: Recipe, scheme: str, layers: Iterable[str]) -> tuple[str, ...]:
    """Choosing needs gradients, which a block of the user's own may not have."""
    if scheme != "16a4w" or recipe.block != "standard":
        return ()
    patterns = [*recipe.weights.get(scheme, {}), schemes.GATES]
    blocks = (name for name in layers if name not in (EMBEDDING, HEAD))
    return tuple(name for name in blocks if not any(schemes.matches(name, p) for p in patterns))


def _context(recipe: Recipe, config: ModelConfig, shared_weights: bool) -> tuple[int, ...]:
    if recipe.context is None:
        several = _CONTEXTS_READER if recipe.task in READERS else _CONTEXTS_SHARED
        lengths = several if shared_weights else (_CONTEXT,)
        *shorter, longest = sorted({min(length, config.max_positions) for length in lengths})
        return (*(length for length in shorter if length > (recipe.prefill or 0)), longest)
    if recipe.context[-1] > config.max_positions:
        limit = family_of(config).context_limit(config)
        raise UserError(
            f"a context of {recipe.context[-1]} is more than the model's {limit}",
            f"use --context {config.max_positions} or less",
        )
    return recipe.context


def _methods(recipe: Recipe, scheme: str) -> Methods:
    # A transform keeps the function of the standard block; of another, only its author can tell.
    defaults = {f.name: recipe.block == "standard" for f in fields(Methods)}
    named = schemes.last_match(HEAD, {"*": "int4"}, recipe.weights.get(scheme, {}))
    defaults["rescore_head"] = scheme == "16a4w" and WEIGHT_FORMATS[named].bits == 4
    defaults["gptq"] = scheme != "16a16w"
    defaults["rotate_mlp"] &= scheme == "16a4w"  # wider weights gain less than it costs
    headless = {"rescore_head": False} if recipe.task in READERS else {}
    methods = Methods(**defaults | dict(recipe.methods) | headless)
    if methods.rotate_residual and not methods.fold_norms:
        raise UserError(
            "rotate_residual needs fold_norms", "switch both on or off in the recipe's [methods]"
        )
    if recipe.effort == "high" and not methods.gptq:
        raise UserError(
            f"--effort high improves the method gptq, which this {scheme} build does not use",
            "use --effort normal",
        )
    return methods


def _kv_bits(recipe: Recipe, scheme: str, config: ModelConfig, soc: Soc) -> int:
    if soc.wide_matmul:
        # Qwen2's key biases reach the hundreds, and leave 8 bits too few for what varies.
        return recipe.kv_bits or (16 if config.qkv_bias else SCHEMES[scheme].kv_bits)
    if recipe.kv_bits == 16:
        raise UserError(f"{soc} cannot multiply by a 16-bit cache", "use --kv-bits 8")
    if recipe.kv_bits is None and SCHEMES[scheme].kv_bits == 16:
        console.say(f"{soc} needs an 8-bit cache, so that is what it gets")
    return 8


def _format(layer: str, width: int, recipe: Recipe, scheme: str, soc: Soc) -> str:
    default = schemes.last_match(layer, SCHEMES[scheme].weights)
    if layer == HEAD and _methods(recipe, scheme).rescore_head:
        default = "int4"
    name = schemes.last_match(layer, {"*": default}, recipe.weights.get(scheme, {}))
    format = WEIGHT_FORMATS[name]
    if layer == EMBEDDING:
        return name if format.bits >= 8 else "int8"  # the table is looked up, not streamed
    if format.bits == 16 and not soc.wide_matmul:
        raise UserError(f"{soc} has no 16-bit weights ({layer})", "use --scheme 16a8w")
    if format.block and (not soc.lpbq or width % format.block):
        if name != default and not recipe.shipped:
            why = f"{soc} has no LPBQ" if not soc.lpbq else f"it has {width} inputs"
            raise UserError(
                f"{layer} cannot be {name}: {why}", 'use "int4" or "int8" in the recipe'
            )
        return "int4"
    return name


def _input_bits(layer: str, format: str, recipe: Recipe, scheme: str) -> int:
    # An 8-bit input makes the output 8 bits too, which is too few for logits. And times 16-bit
    # weights it compiles, but HTP computes garbage where the simulation sees nothing wrong.
    needs_16 = layer == HEAD or (layer != EMBEDDING and WEIGHT_FORMATS[format].bits == 16)
    defaults = {"*": 16} if needs_16 else SCHEMES[scheme].inputs
    bits = schemes.last_match(layer, defaults, recipe.inputs.get(scheme, {}))
    if needs_16 and bits == 8:
        why = "its logits need 16" if layer == HEAD else "HTP cannot multiply it by int16 weights"
        raise UserError(
            f"{layer} cannot have an input of 8 bits: {why}",
            f'end [inputs.{scheme}] in the recipe with "{layer}" = 16',
        )
    return bits

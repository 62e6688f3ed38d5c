"""Makes a build fit the NPU's memory. Defaults give way, and the user's own choices do not."""

from dataclasses import replace

from llm.base import console
from llm.base.console import size
from llm.errors import UserError
from llm.planning.plan import Plan, make_plan
from llm.planning.recipe import Recipe
from llm.planning.settings import resolve_settings
from llm.spec.config import ModelConfig
from llm.spec.device_memory import BUFFER_LIMIT, PROCESS_LIMIT, DeviceMemory
from llm.spec.settings import Settings
from llm.spec.socs import Target

# The context lengths to fall back to, in order. Beside the weights, the longest takes the most.
_LEANER = ((1024, 4096), (4096,), (1024, 2048), (512, 1024), (1024,), (512,))
# Each length adds to the compiler's memory, and so to the shards, which every step pays for. The
# lengths that gain least, the better one first, may together cost this many.
_DISPENSABLE, _SHARDS = (2048, 512), 2


def fit(
    recipe: Recipe, config: ModelConfig, target: Target, adapter_ranks: dict[str, int] | None = None
) -> tuple[Settings, Plan]:
    wanted = resolve_settings(recipe, config, target.soc, target.shared_weights)
    wanted = replace(wanted, adapter_ranks=adapter_ranks or {})

    def build(context: tuple[int, ...]) -> tuple[Settings, Plan]:
        plan = make_plan(config, settings := replace(wanted, context=context), target)
        return replace(settings, shards=len(plan.shards)), plan

    optional = [n for n in _DISPENSABLE if n in wanted.context[:-1] and not recipe.context]
    settings, plan = build(tuple(n for n in wanted.context if n not in optional))
    most = settings.shards + _SHARDS
    for length in optional:
        if (richer := build(tuple(sorted((*settings.context, length)))))[0].shards <= most:
            settings, plan = richer
    if target.emulator or plan.device.fits:
        return settings, plan
    needed = size(plan.device.qnn + plan.device.session)
    for context in () if recipe.context else _LEANER:
        if context[0] <= wanted.prefill or context[-1] > wanted.context[-1]:
            continue
        if (leaner := build(context))[1].device.fits:
            console.say(
                f"fit        the defaults need {needed} of the NPU's {size(PROCESS_LIMIT)}, so the "
                f"build gets context {','.join(map(str, context))}"
            )
            return leaner
        if context == _LEANER[0]:  # a longer default is only for builds that fit
            settings, plan = leaner
    accept_or_refuse(plan.device, settings, target)
    return settings, plan


def accept_or_refuse(memory: DeviceMemory, settings: Settings, target: Target) -> None:
    """For a build that one DSP session cannot hold."""
    if memory.session >= BUFFER_LIMIT:
        cause = (
            f"the cache and buffers take {size(memory.session)}, and one buffer shared with the "
            f"NPU must be under {size(BUFFER_LIMIT)}"
        )
    else:
        cause = (
            f"the model needs {size(memory.qnn + memory.session)} on {target.soc}, where a DSP "
            f"session gets about {size(PROCESS_LIMIT)}"
        )
    remedies = {
        "--scheme 16a4w": settings.scheme != "16a4w",
        "fewer or shorter --context lengths": settings.context != _LEANER[-1],
        "--kv-bits 8": settings.kv_bits > 8,
        "--no-raw-text": settings.opening and not target.shared_weights,
        "a SoC with HTP V73 or newer, which stores weights once": not target.shared_weights,
        "a smaller model": True,
    }
    fix = f"use {', or '.join(remedy for remedy, helps in remedies.items() if helps)}"
    if memory.session >= BUFFER_LIMIT or not target.soc.several_sessions:
        raise UserError(cause, fix)
    console.warn(
        f"{cause}. Some SoCs of this kind spread a model over several sessions, but Qualcomm does "
        f"not say which. If the file does not load, {fix}"
    )

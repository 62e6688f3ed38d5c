"""Makes a build fit the NPU's memory: defaults give way, and the user's own choices are refused."""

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

# The context lengths to fall back to, in order. The longest is kept as long as possible.
_LEANER = ((4096,), (1024, 2048), (512, 1024), (1024,), (512,))


def fit(recipe: Recipe, config: ModelConfig, target: Target) -> tuple[Settings, Plan]:
    wanted = resolve_settings(recipe, config, target.soc, target.shared_weights)
    plan = first = make_plan(config, wanted, target)
    if target.emulator or plan.device.fits:
        return replace(wanted, shards=len(plan.shards)), plan
    settings = wanted
    for context in () if recipe.context else _LEANER:
        if context[0] <= wanted.prefill or context[-1] > wanted.context[-1]:
            continue
        settings = replace(wanted, context=context)
        plan = make_plan(config, settings, target)
        if plan.device.fits:
            console.say(
                f"fit        the defaults need {size(first.device.qnn + first.device.session)} of "
                f"the NPU's {size(PROCESS_LIMIT)}, so the build gets context "
                f"{','.join(map(str, context))}"
            )
            return replace(settings, shards=len(plan.shards)), plan
    raise too_large(plan.device, settings, target)


def too_large(memory: DeviceMemory, settings: Settings, target: Target) -> UserError:
    if memory.session >= BUFFER_LIMIT:
        cause = (
            f"the cache and buffers take {size(memory.session)}, and one buffer shared with the "
            f"NPU must be under {size(BUFFER_LIMIT)}"
        )
    else:
        cause = (
            f"the model needs {size(memory.qnn + memory.session)} on {target.soc}, where a process "
            f"gets about {size(PROCESS_LIMIT)}"
        )
    remedies = {
        "--scheme 16a4w": settings.scheme != "16a4w",
        "fewer or shorter --context lengths": settings.context != _LEANER[-1],
        "--kv-bits 8": settings.kv_bits > 8,
        "--no-raw-text": settings.opening and not target.shared_weights,
        "a SoC with HTP V73 or newer, which stores weights once": not target.shared_weights,
        "a smaller model": True,
    }
    return UserError(cause, f"use {', or '.join(r for r, helps in remedies.items() if helps)}")

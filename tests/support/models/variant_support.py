"""Blocks with an MLP of the test's own, and `transformers` with the same MLP as their reference."""

import functools
import itertools

import torch
from runner_support import sqnr
from tiny import START_OF_TURN, tiny_text, tiny_tokenizer
from transformers import AutoModelForCausalLM

import llm
from llm.device.remote.choice import choose_target
from llm.export import export
from llm.planning.job import plan_job
from llm.planning.lookup import find_recipe
from llm.simulation.model import Model
from llm.stages.inspection import inspect_and_fetch

SMALL = {"scheme": "16a16w", "context": 64, "prefill": 32, "calibration_tokens": 2048}
_numbers = itertools.count()


def variant(forward):
    """Registers a block whose MLP runs `forward(mlp, x)`, and returns its name."""
    name = f"variant{next(_numbers)}"

    @llm.register_block(name)
    class Variant(llm.Block):
        def __init__(self, config):
            super().__init__(config)
            self.mlp = type("VariantMLP", (llm.MLP,), {"forward": forward})(config)

    return name


def gated(activation):
    return lambda mlp, x: mlp.down_proj(activation(mlp.gate_proj(x)) * mlp.up_proj(x))


def opened(checkpoint, folder, block="standard", strict=False, emulator=True, **settings):
    """An export up to its long stages."""
    recipe = find_recipe(str(checkpoint)).changed("the test", block=block, **SMALL | settings)
    job = plan_job(recipe, choose_target("SM8650", emulator), folder / "x.pte", [])
    model = Model(job.name, job.checkpoint, job.settings, ())
    inspect_and_fetch(model, emulator, strict)
    return model


def exported(checkpoint, folder, **options):
    options = SMALL | {"soc": "SM8650", "emulator": True, "check": False} | options
    return export(checkpoint, folder / "x.pte", **options)


def agreement(path, checkpoint, forward):
    """The emulator's SQNR against `transformers`, in the worse of the prefill and decode graphs."""
    ids = tiny_tokenizer().encode(" ".join(tiny_text(5, seed=3)))[:24]
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    for layer in model.model.layers:
        layer.mlp.forward = forward.__get__(layer.mlp)
    with torch.no_grad():
        reference = model(torch.tensor([[START_OF_TURN, *ids]])).logits[0, 1:].numpy()
    figures = []
    for step_tokens, count in ((32, len(ids)), (1, 3)):
        with llm.Session(path, step_tokens=step_tokens) as session:
            figures.append(sqnr(reference[:count], session.logits([START_OF_TURN, *ids[:count]])))
    return min(figures)


@functools.cache
def _mish():
    return variant(gated(torch.nn.functional.mish))


def cpu_op_pte(tiny_pte):
    """A build whose activation has no rule, and so runs on the CPU."""
    return tiny_pte(block=_mish(), shards=2)

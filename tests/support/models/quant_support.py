"""A tiny model's way through the stages that need no QNN, and its float reference."""

import numpy as np
import torch
from tiny import START_OF_TURN, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM

from llm.checkpoint import open_checkpoint
from llm.planning.recipe import Recipe
from llm.planning.settings import resolve_settings
from llm.simulation.model import Model
from llm.spec.socs import find_soc
from llm.stages.calibrate import calibrate
from llm.stages.choose import choose_formats
from llm.stages.opening import fit_opening
from llm.stages.quantize import quantize

IDS = np.random.default_rng(1).integers(0, 500, 80).tolist()


def simulation_of(folder, calibration=(), **settings):
    checkpoint = open_checkpoint(str(folder))
    defaults = {"context": 128, "calibration_tokens": 2048}
    recipe = Recipe("tiny", str(folder)).changed("the test", **defaults | settings)
    settled = resolve_settings(recipe, checkpoint.config, find_soc("SA8255"), False)
    model = Model("tiny", checkpoint, settled, tuple(calibration))
    return fit_opening(calibrate(quantize(choose_formats(model, lpbq=True))))


def planted(folder, family, hazard, **config):
    """A tiny checkpoint, after `hazard(model)` has changed its weights."""
    model = tiny_model(family, eos_token_id=0, **config)
    with torch.no_grad():
        hazard(model)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def simulated_logits(simulation, ids=IDS):
    """Of `ids` in a chat, where they follow the prefix."""
    return simulation.logits(simulation.hidden([[START_OF_TURN, *ids]])[0][-len(ids) :]).numpy()


def float_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def float_logits(folder, prefix, ids=IDS):
    return float_model(folder)(torch.tensor([[prefix, *ids]])).logits[0, 1:].numpy()

"""Each scheme's accuracy on a trained model. On random weights a worse quantizer hardly shows."""

import numpy as np
import pytest
import torch
from quant_support import float_logits, simulated_logits, simulation_of
from tiny import START_OF_TURN, tiny_model, tiny_tokenizer
from torch.nn import functional
from torchao.quantization.utils import compute_error

from llm.corpus.files import default_files, held_out_files

pytestmark = pytest.mark.slow


def ids_of(files):
    prose = (path for path in files if path.name.startswith(("prose", "web")))
    return tiny_tokenizer().encode("\n".join(path.read_text("utf-8") for path in prose))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A few hundred steps on the kit's prose. Then, as in real models, a few channels are made
    large, in a way that leaves the function as it is."""
    torch.manual_seed(0)
    model = tiny_model("llama", eos_token_id=START_OF_TURN + 1).train()
    model.apply(
        lambda m: torch.nn.init.normal_(m.weight, std=0.05) if hasattr(m, "in_features") else None
    )
    text, steps = torch.tensor(ids_of(default_files())), 400
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for starts in torch.randint(len(text) - 64, (steps, 12, 1)):
        batch = functional.pad(text[starts + torch.arange(63)], (1, 0), value=START_OF_TURN)
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    assert loss < 3.5  # of 6.2 at the start
    with torch.no_grad():
        for layer in model.model.layers:
            layer.mlp.up_proj.weight[:2] *= 30
            layer.mlp.down_proj.weight[:, :2] /= 30
            layer.self_attn.k_proj.weight[0::8] *= 10
            layer.self_attn.q_proj.weight[0::8] /= 10
    folder = tmp_path_factory.mktemp("trained")
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def figures(folder, **settings):
    """SQNR and KL against transformers, on held-out prose."""
    ids, simulation = ids_of(held_out_files()), simulation_of(folder, **settings)
    windows = [ids[start : start + 63] for start in range(0, min(len(ids), 1008), 63)]
    ideal = torch.tensor(np.concatenate([float_logits(folder, START_OF_TURN, w) for w in windows]))
    real = torch.tensor(np.concatenate([simulated_logits(simulation, w) for w in windows]))
    kl = functional.kl_div(
        real.double().log_softmax(1), ideal.double().softmax(1), reduction="batchmean"
    )
    return compute_error(ideal, real).item(), kl.item()


# The least SQNR and the most KL. They leave room for another CPU's rounding in training: about
# 2 dB, and half of the KL again.
LIMITS = {
    "16a16w": (70.7, 4.3e-7),
    "16a8w": (50.5, 4.3e-5),
    "8a8w": (40.5, 4.7e-4),
    "16a4w": (34.2, 1.9e-3),
}


@pytest.mark.parametrize("scheme", LIMITS)
def test_each_scheme_keeps_its_accuracy(trained, scheme):
    sqnr, kl = figures(trained, scheme=scheme)
    assert sqnr > LIMITS[scheme][0] and kl < LIMITS[scheme][1]


@pytest.mark.parametrize(
    ("scheme", "method"),
    [("16a8w", "gptq"), ("8a8w", "scale_mlp"), ("8a8w", "scale_keys")],
)
def test_the_limits_notice_a_missing_method(trained, scheme, method):
    assert figures(trained, scheme=scheme, methods={method: False})[1] > LIMITS[scheme][1]


def test_high_effort_beats_normal(trained):
    normal, high = (figures(trained, scheme="16a4w", effort=e)[1] for e in ("normal", "high"))
    assert high < normal


def test_int4_keeps_its_accuracy_and_needs_gptq_for_it(trained):
    narrow = {"scheme": "16a4w", "weights": {"16a4w": {"layers.*": "int4"}}}
    fitted, nearest = (figures(trained, methods={"gptq": on}, **narrow)[1] for on in (True, False))
    assert LIMITS["16a4w"][1] < fitted < 7e-3 < nearest

"""LoRA adapters of tiny models, written and run by peft itself."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from llm.export import export

SIZES = {"soc": "SA8255", "context": 128, "prefill": 32, "calibration_tokens": 2048}
ADAPTERS = {
    "wide": {"r": 8, "lora_alpha": 12},
    "narrow": {"seed": 1, "size": 0.15, "r": 3, "target_modules": ["q_proj", "v_proj"]},
}


def write_adapter(base, folder, seed=0, size=0.05, **settings):
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def export_with_adapters(base, folder):
    adapters = {name: write_adapter(base, folder / name, **own) for name, own in ADAPTERS.items()}
    export(base, folder / "x.pte", emulator=True, verify=8, adapters=adapters, **SIZES)


def peft_logits(base, adapter, ids):
    model = AutoModelForCausalLM.from_pretrained(base)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()

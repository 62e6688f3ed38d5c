"""What each quantization method adds: switches them on one after another, in the simulation.

    python benchmarks/methods.py smollm2-135m TEXT

It uses 16a8w with an 8-bit cache, where every method has something to do, and then int4.
"""

import sys
from dataclasses import fields
from pathlib import Path

from llm.checkpoint import open_checkpoint
from llm.planning.lookup import find_recipe
from llm.planning.settings import resolve_settings
from llm.quality.measure.compare import compare
from llm.quality.measure.reference import Reference
from llm.quality.measure.text import read_windows, window_length
from llm.quality.report.summary import one_line
from llm.simulation.model import Model
from llm.spec.methods import Methods
from llm.spec.socs import DEFAULT_SOC, find_soc
from llm.stages.calibrate import calibrate
from llm.stages.quantize import quantize

CALIBRATION_TOKENS = 3600
TOKENS = 512


def main(name: str, text: Path) -> None:
    recipe = find_recipe(name)
    checkpoint = open_checkpoint(recipe.source)
    checkpoint.fetch()
    methods = [field.name for field in fields(Methods)]
    trials = [("16a8w", methods[:count]) for count in range(len(methods) + 1)]
    trials += [("16a4w", on) for _, on in trials[methods.index("rotate_mlp") :]]
    for scheme, on in trials:
        trial = recipe.changed(
            "the trial",
            scheme=scheme,
            kv_bits=8,
            raw_text=False,
            calibration_tokens=CALIBRATION_TOKENS,
            weights={"16a4w": {"layers.*": "int4"}},
            methods={method: method in on for method in methods},
        )
        settings = resolve_settings(trial, checkpoint.config, find_soc(DEFAULT_SOC), False)
        model = Model(recipe.name, checkpoint, settings, ())
        windows = read_windows(model, [text], window_length(model), TOKENS)
        figures = compare(Reference(model), calibrate(quantize(model)), windows)
        print(f"{scheme}, up to {on[-1] if on else 'none'}: {one_line(figures)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

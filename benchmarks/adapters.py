"""Sets adapters that one build switches between beside a merged build of each, in the simulation.

    python benchmarks/adapters.py smollm2-135m book.txt adapters/shout adapters/swap --scheme 16a8w

Each KL is from the float model with that adapter: on the text, and on the adapter's held-out.txt.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from llm.checkpoint import open_checkpoint
from llm.planning.adapters import needed_ranks, open_adapters
from llm.planning.lookup import find_recipe
from llm.planning.settings import resolve_settings
from llm.quality.measure.compare import compare
from llm.quality.measure.reference import Reference
from llm.quality.measure.text import read_windows, window_length
from llm.simulation.layerwise import Simulation
from llm.simulation.model import Model
from llm.spec.socs import find_soc
from llm.stages.adapters import add_adapters
from llm.stages.calibrate import calibrate
from llm.stages.choose import choose_formats
from llm.stages.opening import fit_opening
from llm.stages.quantize import quantize


def simulate(model: Model) -> Simulation:
    return fit_opening(calibrate(add_adapters(quantize(choose_formats(model, lpbq=True)))))


def kl(simulation: Simulation, text: Path, tokens: int) -> float:
    model = simulation.quantized.model
    windows = read_windows(model, [text], window_length(model), tokens)
    return float(compare(Reference(model), simulation, windows)["kl"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("adapters", type=Path, nargs="+")
    parser.add_argument("--scheme", default="16a8w")
    parser.add_argument("--tokens", type=int, default=2048)
    args = parser.parse_args()
    recipe = replace(find_recipe(args.model), scheme=args.scheme)
    base = open_checkpoint(recipe.source)
    adapters = open_adapters({path.name: str(path) for path in args.adapters}, base, recipe.name)
    settings = resolve_settings(recipe, base.config, find_soc("SM8650"), shared_weights=False)
    ranked = replace(settings, adapter_ranks=needed_ranks(adapters.values()))
    switched = simulate(Model(recipe.name, base, ranked, (), adapters))
    for name, checkpoint in {None: base, **adapters}.items():
        merged = simulate(Model(recipe.name, checkpoint, settings, ()))
        for text in [args.text, *([Path(checkpoint.source, "held-out.txt")] if name else [])]:
            ours, own = (kl(s, text, args.tokens) for s in (switched.with_adapter(name), merged))
            print(
                f"{args.scheme} {name or 'base'} on {text.name}: KL {ours:.5f} switched, "
                f"{own:.5f} in its own build, {ours / own:.2f} times",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""Finds the layers of a 4-bit model that most need more bits, and writes a recipe for a budget."""

import math
from dataclasses import replace
from pathlib import Path

import llm.base.exporter_only  # noqa: F401
from llm.artifact.costs import millions
from llm.base import cache, cli, console, files, noise
from llm.checkpoint import open_checkpoint
from llm.errors import UserError
from llm.planning.lookup import find_recipe
from llm.planning.recipe import Recipe
from llm.planning.settings import resolve_settings
from llm.planning.task import with_task
from llm.planning.tuned_recipe import SCHEME, write_tuned
from llm.quant.tuning.budget import Budget, CostModel, Formats, expected_kl
from llm.spec.socs import DEFAULT_SOC, Soc, find_soc

_BITS = 4.8
_TOKENS = 4096
_SLOWER = (1, 1.04, 1.08, 1.15, 1.3, math.inf)  # the budgets to show, over the least cycles


def _cycles(text: str) -> float:
    return float(text[:-1]) * 1e6 if text.endswith(("M", "m")) else float(text)


def _tune(
    recipe: Recipe, soc: Soc, budget: Budget, lpbq: bool, calibration: list[Path], output: Path
) -> None:
    with noise.importing():
        from llm.simulation.model import Model
        from llm.stages.choose import layer_costs, say_choice
        from llm.stages.inspection import inspect_and_fetch
    checkpoint = open_checkpoint(recipe.source)
    recipe = with_task(recipe, checkpoint)
    settings = resolve_settings(replace(recipe, scheme=SCHEME), checkpoint.config, soc, False)
    cost_model = CostModel(checkpoint.config, settings)
    cost_model.require_room(budget)
    model = Model(recipe.name, checkpoint, settings, tuple(calibration))
    inspect_and_fetch(model, emulator=True, strict=False)
    costs = layer_costs(model, _TOKENS)
    chosen = cost_model.allocate(costs, budget, lpbq)
    console.say(_trade_off(cost_model, costs, chosen, lpbq))
    say_choice({name: chosen[name] for name in costs}, cost_model.of(chosen).bits)
    limits = {f"{millions(budget.cycles)} cycles": budget.cycles}
    limits[f"{budget.bits:g} bits a weight"] = budget.bits
    wording = " and ".join(text for text, limit in limits.items() if limit < math.inf)
    write_tuned(replace(recipe, source=checkpoint.source), chosen, wording, output)


def _trade_off(cost_model: CostModel, costs: dict[str, float], chosen: Formats, lpbq: bool) -> str:
    least = cost_model.of(cost_model.narrowest(costs)).cycles
    others = (cost_model.allocate(costs, Budget(least * slower), lpbq) for slower in _SLOWER)
    rows = {cost_model.of(formats): formats for formats in (*others, chosen)}
    table = console.table(
        ("", "est. cycles", "bits", "est. KL"),
        *(
            (
                "chosen" if rows[price] is chosen else "",
                millions(price.cycles),
                f"{price.bits:.2f}",
                f"{expected_kl(costs, rows[price]):#.2g}",
            )
            for price in sorted(rows, key=lambda price: price.cycles)
        ),
    )
    return (
        f"{table}\nCycles are those of a decode step on SA8255 at context 1,024. "
        "KL is what the blocks' weights add on the calibration text."
    )


def main() -> int:
    parser = cli.parser("tune", __doc__, "qwen3-0.6b --bits 4.8 -o tuned.toml")
    add = parser.add_argument
    add("model", help="a recipe's name or file, a Hugging Face id, or a folder")
    add("-o", "--output", type=Path, required=True, metavar="X.toml", help="the recipe to write")
    add("--cycles", type=_cycles, metavar="N", help="for a decode step, such as 4.2M")
    add("--bits", type=float, help=f"for a weight of the blocks ({_BITS} without --cycles)")
    add(
        "--no-lpbq",
        dest="lpbq",
        action="store_false",
        help="per-channel int4 and int8 only",
    )
    add("--soc", default=DEFAULT_SOC, metavar="NAME", help="use only formats that it has")
    add("--checkpoint", metavar="PATH", help="other weights for the recipe")
    cli.add_calibration(add)
    args = parser.parse_args()
    if args.output.suffix != ".toml":
        raise UserError(f"{args.output} would not be taken for a recipe", "end its name in .toml")
    files.require_writable(args.output, "-o", ".toml")
    recipe = find_recipe(args.model).changed(
        "the options", source=args.checkpoint, mix_calibration=args.mix_calibration
    )
    soc = find_soc(args.soc)
    limits = {key: value for key in ("cycles", "bits") if (value := vars(args)[key]) is not None}
    budget = Budget(**limits or {"bits": _BITS})
    with cache.in_use():
        _tune(recipe, soc, budget, args.lpbq and soc.lpbq, args.calibration, args.output)
    console.show(args.output)
    return 0


if __name__ == "__main__":
    cli.run(main)

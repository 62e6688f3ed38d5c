"""The check that ends an export: the simulation against float, and HTP against the simulation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from llm.artifact.figures import one_line
from llm.artifact.manifest import Accuracy, Figures
from llm.base import console
from llm.errors import UserError
from llm.quality.diagnose import advice, state
from llm.quality.diagnose.layers import tensor_errors
from llm.quality.diagnose.lowering import check_lowering
from llm.quality.diagnose.outlook import outlook
from llm.quality.diagnose.verdict import max_kl
from llm.quality.measure.compare import compare
from llm.quality.measure.reference import Reference
from llm.quality.measure.text import Window, read_windows, window_length
from llm.simulation.layerwise import Simulation
from llm.simulation.model import Model
from llm.spec.socs import Soc

_TOKENS = 1024


def check_windows(model: Model) -> list[Window]:
    return read_windows(model, (), window_length(model), _TOKENS)


def against_float(simulation: Simulation, windows: Sequence[Window]) -> dict[str, Any]:
    """The figures of the adapter that is on, or else of the base model."""
    model = simulation.quantized.model
    result = compare(Reference(model), simulation, windows, stage="check")
    whose = f"{model.adapter}: " if model.adapter else ""
    console.say(f"accuracy   {whose}{one_line(result)} of held-out text, simulated")
    return {key: result[key] for key in (*Figures.__annotations__, "files")}


def against_htp(simulation: Simulation, soc: Soc, windows: Sequence[Window]) -> float:
    agreement = check_lowering(simulation, soc, windows[-1].ids)
    console.say(
        f"lowering   the extreme layers follow the simulation, to {agreement:.1f} dB or more"
    )
    return agreement


def measure(simulation: Simulation, soc: Soc) -> Accuracy:
    """Only a failure costs the search for its cause."""
    model = simulation.quantized.model
    windows, limit = check_windows(model), max_kl(model.settings)
    accuracy = against_float(simulation, windows)
    adapted = {
        name: against_float(simulation.with_adapter(name), windows) for name in model.adapters
    }
    accuracy |= {"adapters": adapted} if adapted else {}
    furthest, kl = _furthest(accuracy)
    accuracy |= {"max_kl": limit, "passed": kl <= limit}
    on_htp = simulation.with_adapter(simulation.quantized.tested_adapter)
    accuracy["lowering_db"] = against_htp(on_htp, soc, windows)
    if model.config.recurrent_layers:
        worst = state.check_state(on_htp, soc, [i for window in windows for i in window.ids[1:]])
        accuracy["state_db"] = worst
        console.say(f"state      after {state.TOKENS:,} tokens, the worst head has {worst:.1f} dB")
    if accuracy["passed"]:
        with console.busy("verdict"):
            accuracy["outlook"] = lines = outlook(simulation, soc, windows, accuracy["kl"])
        console.say("verdict    sound; " + "\n           ".join(lines))
    else:
        errors = tensor_errors(simulation.with_adapter(furthest), windows)
        accuracy |= {"worst": advice.culprits(errors), "advice": advice.remedies(model, errors)}
    return cast(Accuracy, accuracy)


def _furthest(accuracy: Mapping[str, Any]) -> tuple[str | None, float]:
    """The adapter that is furthest from float, or `None` for the base model, and its KL."""
    variants = {None: accuracy, **accuracy.get("adapters", {})}
    return max(((name, own["kl"]) for name, own in variants.items()), key=lambda pair: pair[1])


def require_passed(accuracy: Accuracy, path: Path) -> None:
    if accuracy["passed"]:
        return
    adapter, kl = _furthest(accuracy)
    flag = f" --adapter {adapter}" if adapter else ""
    raise UserError(
        f"{path} was written, but fails the accuracy check: its KL from float is "
        f"{kl:.3g}{flag and f' with{flag}'}, and a sound build of this scheme stays under "
        f"{accuracy['max_kl']:g}. The worst tensors:\n    " + "\n    ".join(accuracy["worst"]),
        "\n   or: ".join([*accuracy["advice"], "skip the check with --no-check"])
        + f"\n  see: python -m llm.eval {path}{flag} --layers",
    )

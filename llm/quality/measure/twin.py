"""An emulator build that stands in for a device build, which the emulator cannot load."""

from dataclasses import replace
from pathlib import Path

from llm.artifact.manifest import Manifest
from llm.base import console
from llm.planning.job import Job
from llm.planning.plan import check_disk, make_plan
from llm.simulation.layerwise import Simulation
from llm.spec.socs import Target, find_soc
from llm.stages.assemble import assemble, text_parts
from llm.stages.compile import compile_binaries
from llm.stages.lower import lower_model


def build_twin(simulation: Simulation, manifest: Manifest, positions: int, path: Path) -> Manifest:
    """Compiles a device build's weights and encodings into a file that loads on the emulator.

    Every graph of such a file has its own copy of the weights, so it gets only the prefill and the
    decode graph of the shortest context that holds `positions`.
    """
    model = simulation.quantized.model
    lengths = model.settings.context
    context = min((length for length in lengths if length >= positions), default=max(lengths))
    console.say(
        f"twin       a device build does not load on the emulator: compiling an emulator twin "
        f"with its weights and encodings, at context {context}"
    )
    verify = model.settings.verify if model.settings.verify_decodes else 0
    model = replace(model, settings=replace(model.settings, context=(context,), verify=verify))
    target = Target(find_soc(manifest.target.soc), emulator=True)
    plan = make_plan(model.config, model.settings, target)
    check_disk(plan, model.name, path, download=0)
    job = Job(model.name, model.checkpoint, model.settings, (), target, plan, path)
    simulation = replace(simulation, quantized=replace(simulation.quantized, model=model))
    lowered = lower_model(simulation, job)
    return assemble(job, simulation, lowered, compile_binaries(lowered, job), text_parts(model))

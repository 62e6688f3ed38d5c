"""An export from end to end. Each stage is the module of its name, and reuses the cache."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from llm.artifact.manifest import Accuracy, Manifest, VectorFigures
from llm.base.console import busy, say, size
from llm.guessing.drafter import Packed
from llm.guessing.table import tabulate
from llm.planning.job import Job
from llm.planning.plan import make_plan
from llm.qnn.compiling.probe import require_compiler, require_fp16
from llm.runtime.native import library_path
from llm.simulation.layerwise import Simulation
from llm.simulation.model import Model
from llm.spec.socs import Soc
from llm.stages.adapters import add_adapters
from llm.stages.assemble import assemble, text_parts
from llm.stages.calibrate import calibrate
from llm.stages.choose import choose_formats
from llm.stages.compile import compile_binaries
from llm.stages.drafter import OpenSession, make_drafter
from llm.stages.inspection import inspect_and_fetch
from llm.stages.lower import lower_model
from llm.stages.opening import fit_opening
from llm.stages.quantize import quantize
from llm.stages.replies import write_replies

Check = Callable[[Simulation, Soc], Accuracy | VectorFigures]


def run_stages(
    job: Job, check: Check | None, strict: bool, open_session: OpenSession | None = None
) -> Manifest:
    """With `open_session`, which the drafter's trial needs, high effort also trains a drafter."""
    model = Model(job.name, job.checkpoint, job.settings, job.calibration, job.adapters)
    if job.settings.drafts:
        library_path()  # which the drafter's trial needs
    with busy("trying QNN"):
        require_compiler(job.target.soc)
        if model.config.recurrent_layers:
            require_fp16(job.target.soc)
    inspect_and_fetch(model, job.target.emulator, strict)
    with busy("checking the tokenizer"):  # early, since it or the chat template may be refused
        text = text_parts(model)
    model = choose_formats(model, job.target.soc.lpbq)
    job = replace(job, plan=make_plan(model.config, model.settings, job.target))
    quantized = add_adapters(quantize(model))
    simulation = fit_opening(calibrate(quantized))
    simulation = replace(simulation, half_scales=job.target.soc.half_scales)
    with busy("lower"):
        lowered = lower_model(simulation, job, strict)
    accuracy = check(simulation, job.target.soc) if check else None
    replies = write_replies(model, text[0])
    binaries = compile_binaries(lowered, job)
    parts = simulation, lowered, binaries, text, accuracy, tabulate(replies)

    def write(path: Path, drafter: Packed | None) -> Manifest:
        return assemble(replace(job, output=path), *parts, drafter)

    drafter = None
    if open_session and job.settings.drafts:
        drafter = make_drafter(simulation, replies, text[0], write, open_session)
    with busy("assemble"), job.writing():
        manifest = write(job.output, drafter)
    say(f"wrote      {job.output} ({size(job.output.stat().st_size)})")
    return manifest

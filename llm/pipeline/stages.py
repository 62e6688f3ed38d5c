"""An export from end to end. Each stage is the module of its name, and reuses the cache."""

from collections.abc import Callable
from dataclasses import replace

from llm.artifact.manifest import Accuracy, Manifest
from llm.pipeline.assemble import assemble, text_parts
from llm.pipeline.calibrate import calibrate
from llm.pipeline.choose import choose_formats
from llm.pipeline.compile import compile_binaries
from llm.pipeline.fit_opening import fit_opening
from llm.pipeline.guesses import guess_table
from llm.pipeline.inspection import inspect_and_fetch
from llm.pipeline.lower import lower_model
from llm.pipeline.model import Model
from llm.pipeline.quantize import quantize
from llm.pipeline.simulation import Simulation
from llm.planning.job import Job
from llm.qnn.socs import Soc

Check = Callable[[Simulation, Soc], Accuracy]


def run_stages(job: Job, check: Check | None, strict: bool) -> Manifest:
    model = Model(job.name, job.checkpoint, job.settings, job.calibration)
    inspect_and_fetch(model, job.target.emulator, strict)
    text = text_parts(model)  # early, since a tokenizer or a chat template may be refused
    model = choose_formats(model, job.target.soc.lpbq)
    quantized = quantize(model)
    simulation = fit_opening(calibrate(quantized))
    simulation = replace(simulation, half_scales=job.target.soc.half_scales)
    lowered = lower_model(simulation, job, strict)
    accuracy = check(simulation, job.target.soc) if check else None
    guesses = guess_table(quantized)
    binaries = compile_binaries(lowered, job)
    with job.writing():
        return assemble(job, simulation, lowered, binaries, text, accuracy, guesses)

"""An evaluation from end to end."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from llm import device
from llm.artifact.manifest import Manifest
from llm.base import cache, console
from llm.quality.diagnose import advice
from llm.quality.diagnose.layers import tensor_errors
from llm.quality.diagnose.outlook import outlook
from llm.quality.diagnose.verdict import judge
from llm.quality.gate import Gate
from llm.quality.measure import host
from llm.quality.measure.calls import CallCheck
from llm.quality.measure.compare import Build, score
from llm.quality.measure.generation import generate, greedy
from llm.quality.measure.htp import Htp
from llm.quality.measure.inputs import Inputs, Opened, shared_inputs
from llm.quality.measure.reference import Reference
from llm.quality.measure.twin import build_twin
from llm.quality.options import DECODE_TOKENS, Options
from llm.quality.report.side_by_side import Evaluated, float_model, side_by_side
from llm.runtime import native
from llm.spec.socs import find_soc
from llm.stages.reopen import WeightsGoneError, exported_model, simulate, with_exported_adapter

_PLACES = {"sim": "the simulation", "htp": "the HTP emulator", "device": "a device"}
_LOWERING = (
    "no recipe mends a lowering fault: check any op rule of your own, run python -m llm.doctor, "
    "and if both are in order, report it with this output"
)


def evaluate(
    files: Sequence[tuple[Path, Manifest]], options: Options, gate: Gate, calls: CallCheck
) -> dict[str, Any]:
    """The result that docs/evaluation.md describes. The caller keeps the cache in use."""
    if options.backend == "htp":
        native.runner_path()  # its absence should not wait for the long work

    def announce(path: Path) -> None:
        if len(files) > 1:
            console.say(f"build      {path}")

    opened = []
    for path, manifest in files:
        announce(path)
        opened.append(open_build(path, manifest, options))
    inputs = shared_inputs(opened, options)
    windows, prompts = inputs.windows, inputs.prompts
    decode = options.decode_tokens
    decode = DECODE_TOKENS[options.backend] if decode is None else decode
    lengths = [len(w.sequence) for w in windows] + [len(p.ids) + p.tokens for p in prompts]
    longest = max(*lengths, calls.positions)

    # The builds of one float model run together, and keep their place among the files.
    groups: dict[object, dict[int, Opened]] = defaultdict(dict)
    for i, own in enumerate(opened):
        groups[float_model(own.manifest)][i] = own
    done = {}
    for group in groups.values():
        first = next(iter(group.values()))
        reference = Reference(first.model)
        with contextlib.ExitStack() as stack:
            builds = [
                Build(own.simulation, stack.enter_context(open_htp(own, options, longest)))
                for own in group.values()
            ]
            scores = score(reference, builds, windows, decode)
            ideal = greedy(reference, prompts, first.manifest.text, "float text") if prompts else []
            runs = [
                (o.path, o.manifest, b.htp) for o, b in zip(group.values(), builds, strict=True)
            ]
            called = iter(calls.compare(reference, first.model, runs))
            for (i, own), build, sums in zip(group.items(), builds, scores, strict=True):
                announce(own.path)
                text = own.manifest.text
                generation = generate(ideal, own.model, build, prompts, text) if prompts else []
                result = _judged(own, sums.figures(), generation, inputs, options)
                result["calls"] = next(called)
                result["missed"] = gate.misses(result)
                done[i] = Evaluated(own.path, own.manifest, result, sums.blocks)
    if len(done) == 1:
        return done[0].result
    return side_by_side([done[i] for i in sorted(done)], _subject(options))


def open_build(path: Path, manifest: Manifest, options: Options) -> Opened:
    """Without the file's weights there is no simulation, but the file itself may still run."""
    model = exported_model(manifest, options.checkpoint, options.calibration)
    if options.adapter:
        model = with_exported_adapter(model, manifest, options.adapter)
    try:
        return Opened(path, manifest, model, simulate(path, manifest, model))
    except WeightsGoneError as error:
        if options.backend == "sim" or _needs_twin(manifest, options.backend):
            raise
        console.warn(f"there is no simulation, since {error.cause}: comparing HTP with float alone")
        return Opened(path, manifest, model, None)


def _judged(
    opened: Opened,
    result: dict[str, Any],
    generation: list[dict[str, Any]],
    inputs: Inputs,
    options: Options,
) -> dict[str, Any]:
    """One build's figures with their verdict, and what ran."""
    path, manifest, model, simulation = opened
    windows = inputs.windows
    verdict = judge(model.settings, result["graphs"], generation)
    verdict["advice"] = []
    errors = []
    if simulation and (options.layers or "quantization" in verdict["faults"]):
        errors = tensor_errors(simulation, windows)
    if "quantization" in verdict["faults"]:
        verdict["advice"] += advice.remedies(model, errors)
    elif simulation:
        kl = result["graphs"]["prefill"]["float_sim"]["kl"]
        verdict["findings"][1:1] = outlook(simulation, find_soc(manifest.target.soc), windows, kl)
    if "lowering" in verdict["faults"]:
        verdict["advice"].append(_LOWERING)

    twin = _needs_twin(manifest, options.backend)
    layers = [{"name": e.name, "order": i, **asdict(e)} for i, e in enumerate(errors)]
    return result | {
        "title": f"{path.name}, from {model.checkpoint.source}, {model.settings.scheme} with a "
        f"cache of {model.settings.kv_bits} bits for {manifest.target.soc}: {_subject(options)}"
        + (", on an emulator twin of this device build" if twin else ""),
        "file": str(path),
        "checkpoint": model.checkpoint.source,
        "text": _texts(options),
        "backend": options.backend,
        "twin": twin,
        "window": inputs.window,
        "generation": generation,
        "layers": sorted(layers, key=lambda error: error["alone_db"]),
        "verdict": verdict,
    }


def _texts(options: Options) -> list[str]:
    return list(dict.fromkeys(map(str, options.text)))


def _subject(options: Options) -> str:
    text = ", ".join(_texts(options)) or "the held-out text"
    system = "" if options.system is None else ", with a system prompt"
    adapter = f", with the adapter {options.adapter}" if options.adapter else ""
    return f"{_PLACES[options.backend]} against float on {text}{system}{adapter}"


def _needs_twin(manifest: Manifest, backend: str) -> bool:
    return backend == "htp" and not manifest.target.emulator


@contextlib.contextmanager
def open_htp(opened: Opened, options: Options, positions: int) -> Iterator[Htp | None]:
    path, manifest, model, simulation = opened
    if options.backend == "sim":
        yield None
    elif options.backend == "device":
        with cache.scratch() as folder, device.open_runner(path, options.device) as runner:
            yield Htp(runner, manifest, folder, model.adapter)
    else:
        with cache.scratch() as folder:
            if _needs_twin(manifest, options.backend):
                assert simulation
                manifest = build_twin(simulation, manifest, positions, path := folder / "twin.pte")
            console.say(
                "emulator   slow: a small model takes a minute a chunk, and seconds a token"
            )
            yield Htp(host.HostRunner(path), manifest, folder, model.adapter)

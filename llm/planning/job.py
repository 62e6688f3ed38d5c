"""From what the user asked for to a checked plan, before any weight is read."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

from llm.artifact import replacing
from llm.base import console, noise
from llm.base.files import require_utf8, require_writable
from llm.checkpoint import Checkpoint, open_checkpoint
from llm.checkpoint.formats.lora import LoraCheckpoint
from llm.planning.adapters import needed_ranks, open_adapters
from llm.planning.fit import fit
from llm.planning.plan import Plan, check_disk
from llm.planning.recipe import Recipe
from llm.planning.task import with_task
from llm.spec.settings import READERS, Settings, adapter_bytes
from llm.spec.socs import Target


@dataclass(frozen=True)
class Job:
    name: str
    checkpoint: Checkpoint
    settings: Settings
    calibration: tuple[Path, ...]
    target: Target
    plan: Plan
    output: Path
    replaces: str | None = None  # another build in `output`, of which the user has been warned
    adapters: Mapping[str, LoraCheckpoint] = field(default_factory=dict)

    def writing(self) -> AbstractContextManager[None]:
        build = _build(self.checkpoint, self.settings.task, self.target, self.adapters)
        return replacing.writing(self.output, build, self.replaces)


def plan_job(
    recipe: Recipe, target: Target, output: Path | None, calibration: Sequence[Path]
) -> Job:
    kind = "an emulator build, which also runs on" if target.emulator else "a device build for"
    console.say(f"target     {kind} {target.soc}")
    named, output = output is not None, output or Path(f"{recipe.name}.pte")
    require_writable(output, "-o", ".pte")
    checkpoint = open_checkpoint(recipe.source)
    files = tuple(path.absolute() for path in calibration)
    require_utf8(checkpoint.source, *files, *recipe.plugins)
    recipe = with_task(recipe, checkpoint)
    build = _build(checkpoint, recipe.task, target, recipe.adapters)
    other = replacing.announce(output, build, named)
    if _starts_with_prefix(checkpoint, recipe.task):
        recipe = replace(recipe, raw_text=False)
    adapters = open_adapters(recipe.adapters, checkpoint, recipe.name)
    settings, plan = fit(recipe, checkpoint.config, target, needed_ranks(adapters.values()))
    task = "" if settings.generates else f", to {settings.task}"
    console.say(
        f"model      {checkpoint.source}{task}: {settings.scheme}, {settings.kv_bits}-bit cache, "
        f"context {','.join(map(str, settings.context))}, prefill {settings.prefill}"
    )
    if ranks := settings.adapter_ranks:
        console.say(
            f"adapters   {', '.join(adapters)}: up to rank {max(ranks.values())} on {len(ranks)} "
            f"layers, in {console.size(adapter_bytes(checkpoint.config, settings))} each"
        )
    plan.show(head=settings.generates)
    check_disk(plan, recipe.name, output, checkpoint.download_size())
    with noise.importing():
        from llm.planning import duration  # which waits for torch
    speeds = duration.trial()
    seconds = duration.seconds(checkpoint.config, settings, plan.workers, speeds, len(adapters))
    console.say(f"time       {duration.describe(seconds)} on this computer, if nothing is cached")
    return Job(recipe.name, checkpoint, settings, files, target, plan, output, other, adapters)


def _starts_with_prefix(checkpoint: Checkpoint, task: str | None) -> bool:
    """Whether the prefix comes before all text, which then needs no opening step."""
    with noise.importing():
        from llm.text.chat import bos_id, prefix_id
        from llm.text.readout import Readout

        tokenizer = checkpoint.tokenizer()
    if task in READERS:
        readout = Readout.of(checkpoint, task)
        firsts = {
            readout.ids(text, prompt)[0] for prompt in readout.record.prompts for text in "aZ"
        }
        return firsts == {prefix_id(tokenizer)}
    return (bos := bos_id(tokenizer)) is not None and bos == prefix_id(tokenizer)


def _build(
    checkpoint: Checkpoint, task: str | None, target: Target, adapters: Iterable[str]
) -> replacing.Build:
    soc = target.soc.name, target.shared_weights
    return replacing.Build(checkpoint.source, task, *soc, dict.fromkeys(adapters))

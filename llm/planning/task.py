"""What a build is for: writing text, embedding it, or ranking it."""

from dataclasses import replace

from llm.checkpoint import Checkpoint
from llm.errors import UserError
from llm.planning.recipe import Recipe


def with_task(recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
    """The checkpoint tells the task, unless the recipe does. An embedder loses its head."""
    modules = None if recipe.task else checkpoint.sentence_modules()
    task = recipe.task or (modules.task if modules else "generate")
    conflicts = {
        "--adapter": (recipe.adapters, "name one adapter as the model, which merges it"),
        "--verify": (recipe.verify, "leave it out: no text is written"),
        "--no-raw-text": (not recipe.raw_text, "leave it out: the graph is added only if needed"),
        "a model with recurrent layers": (
            checkpoint.config.recurrent_layers,
            "use a model whose layers all attend, since texts in one chunk would share a state",
        ),
    }
    for what, (given, fix) in conflicts.items():
        if given and task != "generate":
            raise UserError(f"the task {task} does not go with {what}", fix)
    if task == "embed":
        checkpoint.drop_head()
    return replace(recipe, task=task)

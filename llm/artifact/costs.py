"""What each kind of step of a .pte is estimated to cost, from its manifest."""

from collections.abc import Mapping, Sequence
from typing import Any

from llm.artifact.manifest import Cost, Manifest
from llm.base import console
from llm.spec.head_sizes import query_bytes
from llm.spec.scheme import EMBEDDING, HEAD
from llm.spec.settings import matrix_shapes
from llm.spec.socs import BYTES_A_CYCLE

Row = dict[str, Any]

_CLOCK = (1.0e9, 1.5e9)
_BANDWIDTH = (45e9, 55e9)  # implied by published decode rates of Snapdragon 8 Elite phones


def step_costs(manifest: Manifest) -> list[Row]:
    """Each summed over all that the step runs. Chunks of a prompt skip the head, and any `finish`.

    A verify step that also decodes has a row for each use: with one token, and with all.
    """
    settings, program = manifest.recipe, manifest.program
    shapes = matrix_shapes(manifest.model.config)
    sizes = {name: settings.format(name).size(*shape) for name, shape in shapes.items()}
    blocks = sum(sizes.values()) - sizes[EMBEDDING] - sizes[HEAD]
    sizes[HEAD] += query_bytes(manifest.model.config, settings)
    slot = sum(cache.outer * cache.inner * cache.bytes for cache in program.cache)
    heads = {head.tokens: head for head in program.heads}
    uses = []
    for step in program.steps:
        decodes = settings.verify_decodes and step.tokens == settings.verify
        uses += [(step, 1)] * decodes + [(step, step.tokens)]
    rows = []
    for step, tokens in uses:
        kind = "decode" if tokens == 1 else "verify" if tokens == settings.verify else "prefill"
        kind = kind if settings.generates else "prefill"
        parts = [step] if kind == "prefill" else [step, heads[tokens]]
        row: Row = {"kind": kind, "tokens": tokens, "context": step.context}
        row |= add_up([{key: getattr(p, key) for key in Cost.__struct_fields__} for p in parts])
        least = blocks + (0 if kind == "prefill" else sizes[HEAD]) + slot * step.context
        row |= {"least_bytes": round(least), "floor_cycles": round(least / BYTES_A_CYCLE)}
        rows.append(row | {"est_tokens_per_second": _rate(row)})
    return rows


def add_up(parts: Sequence[Mapping[str, Any]]) -> dict[str, int | None]:
    """A sum is `None` if any of its terms is."""
    by_key = {key: [part[key] for part in parts] for key in Cost.__struct_fields__}
    return {key: None if None in values else sum(values) for key, values in by_key.items()}


def _rate(row: Row) -> list[float] | None:
    if row["kind"] == "verify":  # depends on how many guesses hold
        return None
    if row["est_cycles"]:
        return [row["tokens"] * clock / row["est_cycles"] for clock in _CLOCK]
    if row["ddr_bytes"] and row["kind"] == "decode":
        return [bandwidth / row["ddr_bytes"] for bandwidth in _BANDWIDTH]
    return None


def millions(cycles: float | None) -> str:
    return f"{cycles / 1e6:.2f} M" if cycles else "-"


def describe(rows: list[Row]) -> str:
    def size(count: int | None) -> str:
        return "-" if count is None else console.size(count)

    def rate(both: list[float] | None) -> str:
        return f"{both[0]:,.0f} to {both[1]:,.0f}" if both else "-"

    lines = console.table(
        ("step", "tokens", "context", "DDR", "spilled", "est. cycles", "est. tokens/s"),
        *(
            (
                *(str(row[key]) for key in ("kind", "tokens", "context")),
                size(row["ddr_bytes"]),
                size(row["spill_bytes"]),
                millions(row["est_cycles"]),
                rate(row["est_tokens_per_second"]),
            )
            for row in rows
        ),
    )
    if any(row["est_cycles"] for row in rows):
        basis = f"its cycles at {_CLOCK[0] / 1e9:g} to {_CLOCK[1] / 1e9:g} GHz, with no host time"
    elif any(row["ddr_bytes"] for row in rows):
        basis = (
            f"DDR at {_BANDWIDTH[0] / 1e9:g} to {_BANDWIDTH[1] / 1e9:g} GB/s, as on the fastest "
            "phones.\nNo cycle estimate could be read: QNN gives one for a few SoCs, such as SA8255"
        )
    else:
        return f"{lines}\nThe compiler's estimates could not be read from this release of QNN."
    return (
        f"{lines}\nThese are the compiler's estimates, not measurements. Tokens/s assume {basis}."
    )

"""Whether a build is sound, and if not, whether quantization or lowering is at fault."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from llm.artifact.manifest import Figures
from llm.spec.settings import Settings

# At least twice the worst KL that a sound build of a real model has had, since models differ.
_MAX_KL = {"16a16w": 0.01, "16a8w": 0.03, "8a8w": 0.12, "16a4w": 0.2}
_NARROW_CACHE_KL = 0.1  # the least limit with an 8-bit cache, which some models' keys fit badly

# HTP agrees with the simulation to 45 dB or more, unless 8-bit tensors blow up the smallest
# difference in rounding. Then the two part, but stay equally far from float.
_AGREEMENT_DB = 35.0
_LOSS_DB = 3.0
_FEW_TOKENS, _LOSS_ON_FEW_DB = 32, 9.0  # on so few, either may be lucky

_LOOP = 0.4  # more repetition than in the float model's reply


def max_kl(settings: Settings) -> float:
    """A simulation further from float than this is broken."""
    limit = _MAX_KL[settings.scheme]
    return max(limit, _NARROW_CACHE_KL) if settings.kv_bits == 8 else limit


def parts_from_simulation(agreement_db: float, loss_db: float, tokens: int) -> bool:
    """`loss_db` is how much further from float HTP is than the simulation."""
    allowed = _LOSS_ON_FEW_DB if tokens < _FEW_TOKENS else _LOSS_DB
    return agreement_db < _AGREEMENT_DB and loss_db > allowed


def judge(
    settings: Settings,
    graphs: Mapping[str, Mapping[str, Figures]],
    generation: Sequence[Mapping[str, Any]],
) -> dict[str, Any]:
    if "float_sim" in graphs["prefill"]:
        pair, whose, fault = "float_sim", "the simulation's", "quantization"
    else:
        pair, whose, fault = "float_htp", "HTP's", "quantization or lowering"
    kl, limit = graphs["prefill"][pair]["kl"], max_kl(settings)
    faults = [] if kl <= limit else [fault]
    findings = [
        f"{whose} KL from float is {kl:.3g}, {'above' if faults else 'within'} "
        f"the limit of {limit:g} for this {settings.scheme} build"
    ]
    for graph, pairs in graphs.items():
        if "sim_htp" not in pairs:
            continue
        agreement = pairs["sim_htp"]["sqnr_db"]
        loss = pairs["float_sim"]["sqnr_db"] - pairs["float_htp"]["sqnr_db"]
        if parts_from_simulation(agreement, loss, pairs["sim_htp"]["tokens"]):
            faults.append("lowering")
            findings.append(
                f"the {graph} graph does not compute what the simulation does: they agree to "
                f"{agreement:.1f} dB, and HTP is {loss:.1f} dB further from float"
            )
        else:
            findings.append(f"the {graph} graph follows the simulation, to {agreement:.1f} dB")
    return {
        "faults": list(dict.fromkeys(faults)),
        "max_kl": limit,
        "findings": findings,
        "warnings": list(_symptoms(generation)),
    }


def headline(verdict: Mapping[str, Any]) -> str:
    return " and ".join(f"{fault} fault" for fault in verdict["faults"]) or "sound"


def _symptoms(generation: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Only warnings: after a near-tie, even a sound model goes its own way."""
    for number, turn in enumerate(generation, 1):
        ideal = turn["replies"]["float"]
        for backend, reply in turn["replies"].items():
            much_longer = len(reply["ids"]) > 2 * len(ideal["ids"])
            if reply["repetition"] > ideal["repetition"] + _LOOP:
                yield f"reply {number} loops in {backend}, and not in float"
            elif ideal["stopped"] and not reply["stopped"] and much_longer:
                yield f"reply {number} runs on in {backend}, and stops in float"

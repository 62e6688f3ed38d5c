"""The SoCs that ExecuTorch knows, their limits, and the names that people have for them."""

import difflib
import re
from dataclasses import dataclass

from llm.errors import UserError


@dataclass(frozen=True)
class Soc:
    name: str  # ExecuTorch's
    htp: int
    vtcm_mb: int  # the NPU's own memory; what does not fit is spilled to DDR
    ids: tuple[int, ...] = ()  # Linux's, in /sys/devices/soc0/soc_id
    chips: tuple[str, ...] = ()  # its brand name, and other parts with the same NPU
    products: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name} (HTP V{self.htp})"

    @property
    def wide_matmul(self) -> bool:
        """Whether both sides of a product may have 16 bits: the cache, or the weights."""
        return self.htp >= 73

    @property
    def half_scales(self) -> bool:
        """Whether it turns a product's integer sums into outputs by a factor of only 11 bits."""
        return self.htp < 73

    @property
    def stacks_heads(self) -> bool:
        """V69 multiplies the wrong values where attention's heads are stacked as rows."""
        return self.htp != 69

    @property
    def lpbq(self) -> bool:
        """The compiler accepts it for V68 too, but Qualcomm documents it from V69."""
        return self.htp >= 69

    @property
    def shares_weights(self) -> bool:
        """The compiler accepts it for V68 and V69 too, but Qualcomm documents it from V73."""
        return self.htp >= 73


@dataclass(frozen=True)
class Target:
    soc: Soc
    emulator: bool

    @property
    def shared_weights(self) -> bool:
        """A binary whose graphs share their weights does not load on the emulator."""
        return self.soc.shares_weights and not self.emulator


def _galaxy(series: str, *models: str) -> tuple[str, ...]:
    return tuple(f"Galaxy {series}{model}" for model in ("", "+", " Ultra", *models))


# fmt: off
SOCS = (
    # Phones
    Soc("SM8350", 68, 4, (415, 439), ("888", "888+"), (*_galaxy("S21"), "OnePlus 9")),
    Soc("SM8450", 69, 8, (457, 480, 482), ("8 Gen 1",),
        (*_galaxy("S22"), "OnePlus 10 Pro", "Xiaomi 12")),
    Soc("SM8475", 69, 8, (530, 531, 540), ("8+ Gen 1",), ("Galaxy Z Fold4", "Galaxy Z Flip4")),
    Soc("SM8550", 73, 8, (519, 603, 604), ("8 Gen 2", "QCS8550", "QCM8550"),
        (*_galaxy("S23"), "Galaxy Z Fold5", "Galaxy Z Flip5", "OnePlus 11", "Xiaomi 13")),
    Soc("SM8650", 75, 8, (557,), ("8 Gen 3",),
        (*_galaxy("S24"), "Galaxy Z Fold6", "Galaxy Z Flip6", "OnePlus 12", "Xiaomi 14")),
    Soc("SM8750", 79, 8, (618, 639), ("8 Elite", "8 Gen 4"),
        (*_galaxy("S25", " Edge"), "Galaxy Z Fold7", "OnePlus 13", "Xiaomi 15")),
    Soc("SM8845", 81, 8, (), ("8 Gen 5",)),
    Soc("SM8850", 81, 8, (660,), ("8 Elite Gen 5",), (*_galaxy("S26"), "OnePlus 15", "Xiaomi 17")),
    # Boards, cars and laptops
    Soc("QCM6490", 68, 2, (497, 498), ("QCS6490",), ("RB3 Gen 2", "Rubik Pi 3")),
    Soc("QCS9100", 73, 8, (667, 676), ("QCS9075", "IQ-9075")),
    Soc("SA8295", 68, 8, (460,)),
    Soc("SA8255", 73, 8, (532, 533, 534), ("SA8650P", "SA8775P")),
    Soc("SA8797", 81, 16, (690,)),
    Soc("SC8380XP", 73, 8, (555,), ("X Elite", "X1E80100")),
    # Headsets, glasses and watches
    Soc("SXR2230P", 69, 8, (), ("XR2 Gen 2",), ("Quest 3", "Quest 3S")),
    Soc("SXR2330P", 79, 8),
    Soc("SXR1230P", 73, 2),
    Soc("SSG2115P", 73, 2),
    Soc("SSG2125P", 73, 2),
    Soc("SAR2230P", 81, 4),
    Soc("SW6100", 81, 4),
)
# fmt: on
DEFAULT_SOC = "SM8650"
BYTES_A_CYCLE = 29  # what SA8255's estimate gives a graph that only streams weights

# Phones that are sold with a Snapdragon in some countries, and with an Exynos in others.
_ALSO_EXYNOS = (
    *_galaxy("S21"),
    *_galaxy("S22"),
    *(f"Galaxy S{series}{model}" for series in (24, 26) for model in ("", "+")),
)
# These look like typos of names in the table, and a suggestion would lead to the wrong chip.
_LOOKALIKES = {
    "8s Gen 3": "is SM8635",
    "8s Gen 4": "is SM8735",
    "7 Gen 1": "is SM7450",
    "7+ Gen 2": "is SM7475",
    "7 Gen 3": "is SM7550",
    "7+ Gen 3": "is SM7675",
    "7 Gen 4": "is SM7750",
    "Galaxy S24 FE": "has an Exynos",
    "Galaxy S25 FE": "has an Exynos",
    "Galaxy Z Flip7": "has an Exynos",
}
_OTHER_MAKERS = re.compile("exynos|tensor|dimensity|mediatek|kirin|apple|iphone")
_BRANDS = re.compile(r"qualcomm|snapdragon|dragonwing|samsung|(for )?galaxy|meta |^sd(?= ?\d)")
_PART = re.compile(r"([a-z]{2,3}\d{4})(x?p|q)?(-.*)?")  # SA8255P, SM8650-AB
_ASK_DEVICE = "`adb shell getprop ro.soc.model` tells a phone's SoC"


def _key(name: str) -> str:
    """What all spellings of a name have in common."""
    name = _BRANDS.sub("", name.lower()).strip()
    part = _PART.fullmatch(name)
    return part[1] if part else re.sub(r"[\W_]", "", name.replace("+", "plus"))


_NAMES = {_key(name): (name, soc) for soc in SOCS for name in (soc.name, *soc.chips, *soc.products)}


def identify(name: str = "", soc_id: str = "") -> Soc | None:
    """The SoC of a device that reports this name or this id, if the table has it."""
    if _key(name) in _NAMES:
        return _NAMES[_key(name)][1]
    return next((soc for soc in SOCS if soc_id in map(str, soc.ids)), None)


def find_soc(name: str) -> Soc:
    """By its part number, its brand name, or a product that has it."""
    if soc := identify(name):
        return soc
    key = _key(name)
    choices = f"choose from {', '.join(sorted(soc.name for soc in SOCS))}"
    for lookalike, fact in _LOOKALIKES.items():
        if key == _key(lookalike):
            raise UserError(f"{lookalike} {fact}, which ExecuTorch cannot compile for", choices)
    if _OTHER_MAKERS.search(name.lower()):
        raise UserError(f"'{name}' is no Snapdragon, so it has no HTP", choices)
    near = [_NAMES[match] for match in difflib.get_close_matches(key, _NAMES, cutoff=0.7)]
    if near:
        spelled = (known if known == soc.name else f"'{known}' ({soc.name})" for known, soc in near)
        choices = f"did you mean {' or '.join(spelled)}? A similar name may be another chip"
    raise UserError(f"unknown SoC '{name}'", f"{choices}; {_ASK_DEVICE}")


def caveat(name: str) -> str | None:
    """What a user should know who names a SoC this way."""
    if _key(name) not in map(_key, _ALSO_EXYNOS):
        return None
    phone = _NAMES[_key(name)][0]
    return f"in many countries the {phone} has an Exynos, which has no HTP; {_ASK_DEVICE}"

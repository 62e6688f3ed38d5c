"""The SoCs that ExecuTorch knows."""

from dataclasses import dataclass

from llm.errors import UserError


@dataclass(frozen=True)
class Soc:
    name: str  # ExecuTorch's
    htp: int

    def __str__(self) -> str:
        return f"{self.name} (HTP V{self.htp})"

    @property
    def wide_matmul(self) -> bool:
        """Whether both sides of a product may have 16 bits."""
        return self.htp >= 73

    @property
    def lpbq(self) -> bool:
        return self.htp >= 69

    @property
    def shares_weights(self) -> bool:
        return self.htp >= 73


SOCS = (Soc("SA8295", 68), Soc("SA8255", 73), Soc("SM8650", 75), Soc("SA8797", 81))
DEFAULT_SOC = "SM8650"


def find_soc(name: str) -> Soc:
    for soc in SOCS:
        if soc.name == name.upper():
            return soc
    raise UserError(f"unknown SoC '{name}'", f"choose from {', '.join(s.name for s in SOCS)}")

"""QNN op packages of the user's own. An export takes those that its rules use."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from llm.base.elf import read_elf
from llm.base.files import StrPath
from llm.errors import UserError
from llm.qnn.ir import BUILT_IN, CpuOp, Op
from llm.runtime.native import NAMED_LIBRARIES, named_libraries

_MACHINES = {"host": "x86_64", "cpu": "aarch64", "htp": "hexagon"}


@dataclass(frozen=True)
class OpPackage:
    name: str
    interface: str
    libraries: dict[str, Path]  # by the keys of _MACHINES


PACKAGES: dict[str, OpPackage] = {}


def register_op_package(
    name: str,
    interface: str,
    *,
    host: StrPath,
    cpu: StrPath | None = None,
    htp: StrPath | None = None,
) -> None:
    """Lets rules say `package=name`. Each library exports the function `interface`.

    `host` serves the compiler and the emulator; `cpu` and `htp` are the device's.
    """
    if name == BUILT_IN:
        raise UserError(f"the package name '{name}' is QNN's own", "use your package's name")
    given = {"host": host, "cpu": cpu, "htp": htp}
    paths = {kind: Path(p).expanduser().absolute() for kind, p in given.items() if p is not None}
    PACKAGES[name] = OpPackage(name, interface, paths)
    named = dict.fromkeys(map(str, [*paths.values(), *named_libraries()]))
    os.environ[NAMED_LIBRARIES] = ":".join(named)  # for the runner, in this process or a child


def packages_for(ops: Iterable[Op | CpuOp], emulator: bool) -> list[OpPackage]:
    """The packages that `ops` use, checked as far as reading their libraries allows."""
    names = sorted({op.package for op in ops if isinstance(op, Op)} - {BUILT_IN})
    for name in names:
        if name not in PACKAGES:
            raise UserError(
                f"a rule uses the op package '{name}', which is not registered",
                "call llm.register_op_package in the plugin",
            )
        if not emulator and "htp" not in PACKAGES[name].libraries:
            raise UserError(
                f"op package {name} has no htp library, which a device needs",
                "give it to register_op_package as htp=, or export with --emulator",
            )
        for kind in PACKAGES[name].libraries:
            _check_library(PACKAGES[name], kind)
    packages = [PACKAGES[name] for name in names]
    sent = Counter(
        path.name for p in packages for kind, path in p.libraries.items() if kind != "host"
    )
    if twice := [name for name, count in sent.items() if count > 1]:
        raise UserError(
            f"two libraries of op packages are named {twice[0]}, and would share a folder",
            f"rename one, as in {Path(twice[0]).stem}_HTP.so",
        )
    return packages


def _check_library(package: OpPackage, kind: str) -> None:
    path = package.libraries[kind]
    what = f"{path}, the {kind} library of op package {package.name},"
    if not path.is_file():
        raise UserError(f"{what} is missing", "build it, or correct register_op_package's path")
    if (machine := read_elf(path).machine) != _MACHINES[kind]:
        raise UserError(f"{what} is for {machine}", f"name the build for {_MACHINES[kind]}")
    with path.open("rb") as file:
        tables = (p for p in ELFFile(file).iter_segments() if isinstance(p, DynamicSegment))
        symbols = [s for table in tables for s in table.iter_symbols()]
    exported = [s.name for s in symbols if s["st_shndx"] != "SHN_UNDEF"]
    if package.interface not in exported:
        likely = [name for name in exported if "InterfaceProvider" in name]
        raise UserError(
            f"{what} does not export {package.interface}",
            f"it exports {', '.join(likely)}" if likely else 'declare that function extern "C"',
        )
    if kind == "host" and "op_pkg_init" not in exported:
        raise UserError(f"{what} does not export op_pkg_init", "build it as an op package for HTP")

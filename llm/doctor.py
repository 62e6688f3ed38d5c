"""Checks this installation and the attached devices, and says how to mend what is wrong."""

import importlib.metadata
import multiprocessing
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import textwrap
import tomllib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from llm import __version__
from llm.base import cli, console, noise
from llm.base.files import cache_folder
from llm.device.build.needs import needs
from llm.device.build.toolchains import require_gcc
from llm.device.platforms import ANDROID, LINUX
from llm.device.remote.links import adb_states, connect
from llm.device.remote.probe import probe
from llm.errors import UserError
from llm.qnn import sdk
from llm.runtime import native
from llm.spec.socs import DEFAULT_SOC

_GLIBC = "2.35"
_PAIRED = ("executorch", "onnxruntime-qnn", "torch")
_REINSTALL = "reinstall qnn-llm in a new virtual environment"
_PROMPT = "The NPU works."
_SQNR_DB = 20  # a sound installation gives about 40, and a broken one about 0


def check_system() -> str:
    system = f"{platform.system()} {platform.machine()}"
    libc, version = platform.libc_ver()
    if system != "Linux x86_64" or libc != "glibc" or Version(version) < Version(_GLIBC):
        raise UserError(
            f"this is {system} with {libc or 'no glibc'} {version}",
            f"Qualcomm's compiler needs Linux x86_64 with glibc {_GLIBC} or newer, such as Ubuntu "
            "22.04; use a container, WSL or a virtual machine",
        )
    return f"{system}, glibc {version}, Python {platform.python_version()}"


def check_packages() -> str:
    wanted = [r for r in _requirements() if not r.marker or r.marker.evaluate({"extra": ""})]
    if os.environ.get("QNN_SDK_ROOT"):
        wanted = [r for r in wanted if r.name != "onnxruntime-qnn"]
    found = {r: _installed(r.name) for r in wanted}
    wrong = [r for r, have in found.items() if not (have and r.specifier.contains(have, True))]
    if wrong:
        raise UserError(
            "; ".join(f"{r} is needed, and {found[r] or 'none'} is installed" for r in wrong),
            f"pip install {shlex.join(map(str, wrong))}",
        )
    if _installed("llm"):
        raise UserError("the package 'llm' is installed, and has our import name", _REINSTALL)
    return ", ".join(f"{r.name} {have}" for r, have in found.items() if r.name in _PAIRED)


def check_qnn() -> str:
    folder, version = sdk.library_folder().resolve(), sdk.version()
    mapped = (
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    )
    loaded = {path for path in map(Path, mapped) if path.name.startswith("libQnn")}
    if strangers := sorted(path for path in loaded if path != (folder / path.name).resolve()):
        raise UserError(
            f"{strangers[0]} is loaded, though QNN should come from {folder}",
            "take it out of LD_PRELOAD and LD_LIBRARY_PATH, or set QNN_SDK_ROOT to its SDK",
        )
    chosen = " (QNN_SDK_ROOT)" if os.environ.get("QNN_SDK_ROOT") else ""
    return f"{version}, loaded from {folder}{chosen}"


def check_flatc() -> str:
    from executorch.exir._serialize._flatbuffer import _get_flatc_path

    fix = "pip install --force-reinstall --no-deps executorch, at its present version"
    return _output([_get_flatc_path(), "--version"], fix)


def check_runner() -> str:
    fix = "build it again with `make build`, or reinstall qnn-llm"
    version = _output([native.runner_path(), "--version"], fix).split()[-1]
    if version != __version__:
        raise UserError(f"the runner has version {version}, and the package {__version__}", fix)
    return f"{version}, {native.runner_path()}"


def check_compile(work: Path) -> str:
    """In a cache of its own, so that it really compiles. Leaves the float model's logits too."""
    import numpy as np
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    from llm.export import export

    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>"]
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    end = len(letters) - 1
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    shape |= {"num_hidden_layers": 1, "vocab_size": len(letters), "eos_token_id": end}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", bos_token_id=None, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(work / "tiny")
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")
    wrapped.save_pretrained(work / "tiny")
    with torch.no_grad():
        logits = model(torch.tensor([tokenizer.encode(_PROMPT).ids])).logits
    np.save(work / "float.npy", logits[0].numpy())

    cache, os.environ["LLM_CACHE_DIR"] = cache_folder(), str(work / "cache")
    try:
        export(
            work / "tiny",
            work / "tiny.pte",
            soc=DEFAULT_SOC,
            emulator=True,
            context=64,
            calibration_tokens=1024,
            check=False,
        )
    except UserError as error:
        own_sdk = "unset QNN_SDK_ROOT, whose QNN may not pair with this ExecuTorch"
        fix = own_sdk if os.environ.get("QNN_SDK_ROOT") else _REINSTALL
        raise UserError(error.cause, fix) from error
    finally:
        os.environ["LLM_CACHE_DIR"] = str(cache)
    return f"a one-layer model for {DEFAULT_SOC}"


def check_run(work: Path) -> str:
    import numpy as np

    flags = ["--raw", "--prompt", _PROMPT, "--max-tokens", "1", f"--dump-logits={work / 'htp.npy'}"]
    _output([native.runner_path(), "--model", work / "tiny.pte", *flags], _REINSTALL)
    expected, got = (np.load(work / name) for name in ("float.npy", "htp.npy"))
    sqnr = 10 * np.log10(np.square(expected).sum() / np.square(expected - got).sum())
    if not sqnr >= _SQNR_DB:
        raise UserError(f"the emulator's logits are wrong: {sqnr:.0f} dB against float", _REINSTALL)
    return f"on the emulator, {sqnr:.0f} dB against float"


def check_device(name: str) -> str:
    """Whether all is at hand that a deployment to it needs."""
    with connect(name) as link:
        found = probe(link, timeout=60)
    if found.reported and not found.soc:
        raise UserError(f"{found}: ExecuTorch cannot compile for this SoC", "use another device")
    if missing := [
        error for error in needs(found.platform, found.soc).values() if isinstance(error, UserError)
    ]:
        rest = "".join(f"\n{error}" for error in missing[1:])
        raise UserError(f"{found}: {missing[0]}{rest}")
    return str(found)


def _requirements() -> list[Requirement]:
    project = Path(__file__).resolve().parents[1] / "pyproject.toml"
    if project.is_file():  # a checkout
        lines = tomllib.loads(project.read_text())["project"]["dependencies"]
    else:
        lines = importlib.metadata.requires("qnn-llm") or []
    return [Requirement(line) for line in lines]


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _output(command: list[str | Path], fix: str) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=300
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"cannot run {command[0]}: {error}", fix) from error
    if done.returncode:
        raise UserError(f"{command[0]} failed ({done.returncode}): {done.stderr.strip()}", fix)
    return done.stdout.strip()


def _quietly(check: Callable[..., str], *args: object) -> str:
    with noise.logged():
        try:
            return check(*args)
        except UserError:
            raise
        except Exception as error:  # a broken installation can raise anything
            raise UserError(f"{type(error).__name__}: {error}", _REINSTALL) from error


class Checks:
    """Runs checks in another process, since a broken native library takes its process with it."""

    def __init__(self) -> None:
        self.failed: set[str] = set()
        self._pool = self._start()

    def run(self, name: str, check: Callable[..., str], *args: object, needs: str = "") -> None:
        if missing := [other for other in needs.split() if other in self.failed]:
            self.failed.add(name)
            _show("skip", name, f"needs {' and '.join(missing)}")
            return
        try:
            _show("ok", name, self._pool.submit(_quietly, check, *args).result())
        except UserError as error:
            self.fail(name, error)
        except BrokenProcessPool:
            self._pool = self._start()
            crash = f"the check crashed; its output is in {cache_folder() / 'libraries.log'}"
            self.fail(name, UserError(crash, f"unset QNN_SDK_ROOT if it is set, or {_REINSTALL}"))

    def fail(self, name: str, error: UserError) -> None:
        self.failed.add(name)
        _show("FAIL", name, str(error))

    def close(self) -> None:
        self._pool.shutdown()

    @staticmethod
    def _start() -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _show(verdict: str, name: str, text: str) -> None:
    console.show(f"{verdict:<6}{name:<10}{textwrap.indent(text, ' ' * 14).lstrip()}")


def _show_needs() -> None:
    for system, name in ((ANDROID, "Android"), (LINUX, "boards")):
        for piece, found in needs(system, None).items():
            _show("note" if isinstance(found, UserError) else "ok", name, f"{piece}: {found}")
    try:
        require_gcc()
    except UserError as error:
        _show("note", "boards", str(error))


def _check_devices(checks: Checks, named: str | None) -> None:
    """A computer with no device is sound: it exports, and runs the emulator."""
    if not named and not shutil.which("adb"):
        _show("note", "devices", "adb is not installed; a phone needs it (apt install adb)")
        _show_needs()
        return
    try:
        names = [named] if named else list(adb_states())
    except UserError as error:
        checks.fail("devices", error)
        return
    if not names:
        _show("note", "devices", "adb sees none; check a board with --device ssh://user@host")
        _show_needs()
    for name in names:
        checks.run("device", check_device, name)


def main() -> int:
    parser = cli.parser("doctor", __doc__, "--device ssh://root@board")
    cli.add_device(parser.add_argument)
    options = parser.parse_args()
    checks = Checks()
    checks.run("system", check_system)
    checks.run("packages", check_packages)
    checks.run("flatc", check_flatc)  # first, so that torch loads before QNN, as in an export
    checks.run("QNN", check_qnn)
    checks.run("runner", check_runner)
    with tempfile.TemporaryDirectory() as work:
        checks.run("compile", check_compile, Path(work), needs="QNN flatc")
        checks.run("run", check_run, Path(work), needs="compile runner")
    _check_devices(checks, options.device)
    checks.close()
    return 1 if checks.failed else 0


if __name__ == "__main__":
    cli.run(main)

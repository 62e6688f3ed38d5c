"""Serves .pte files over HTTP, in OpenAI's API. See docs/server.md.

Other flags go to the runner (see qnn_llama_runner --help), such as --system, --restore and
--temperature. The simulation also takes --checkpoint, --calibration and --plugin.
"""

import argparse
import functools
import os
import secrets
from pathlib import Path

from llm.artifact.manifest import read_manifest
from llm.artifact.packs import find_build
from llm.base import cli, console, host
from llm.runtime.native import RUNNER
from llm.server.backends import BACKENDS, Backend, flags_of, local_backend, runner_flags
from llm.server.options import KEY_VARIABLE, Options


def _parser() -> argparse.ArgumentParser:
    parser = cli.parser("serve", __doc__, "x.pte --backend sim --port 8000")
    add = parser.add_argument
    add("ptes", nargs="+", metavar="X.pte", help=f"{cli.BUILD}; they come first")
    add(
        "--backend",
        choices=BACKENDS,
        help="this computer's NPU, or else the HTP emulator (slow; the default if the file loads "
        "on it); the simulation (fast; the default otherwise); or a phone or board",
    )
    cli.add_device(add)
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, metavar="N", help="0 is any free one (default: 8000)")
    add(
        "--api-key",
        default=os.environ.get(KEY_VARIABLE),
        metavar="KEY",
        help=f"require this key (default: ${KEY_VARIABLE}, which other users cannot see)",
    )
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a name of this computer that clients use; may be repeated",
    )
    add(
        "--allow-origin",
        action="append",
        default=[],
        type=lambda origin: origin.removesuffix("/"),
        metavar="ORIGIN",
        help="let web pages of this origin call the server; may be repeated",
    )
    add(
        "--queue",
        type=cli.positive,
        default=32,
        metavar="N",
        help="take at most this many requests at a time for each file (default: %(default)s)",
    )
    return parser


def _build_for_device(source: str, device: str | None) -> Path:
    host.require_exporter("--backend device")
    from llm.device.remote.choice import device_soc

    return find_build(source, "device", functools.partial(device_soc, device))


def _device_backend(pte: Path, device: str | None, flags: list[str]) -> Backend:
    from llm.device import runner_command
    from llm.device.remote.diagnosis import diagnose
    from llm.device.remote.links import remote_status

    job = f"server-{secrets.token_hex(4)}"
    launch = functools.partial(runner_command, pte, device, flags, job)
    return Backend("device", launch, lambda status, text: diagnose(remote_status(status), text))


def main(bundle: Path | None = None) -> int:
    """`bundle` is the folder of a server that llm.deploy has put on a device."""
    parser = _parser()
    args, others = parser.parse_known_args()
    if not 0 <= args.port < 2**16:
        parser.error("--port takes a number from 0 to 65535")
    if args.device and args.backend not in (None, "device"):
        parser.error("--device goes with --backend device")
    if bundle and (args.device or args.backend not in (None, "htp")):
        parser.error("a bundle's server runs only the runner beside it")
    options = Options(
        args.host, args.port, args.api_key, args.allow_host, args.queue, args.allow_origin
    )
    flags = runner_flags(others, options.heartbeat_ms)
    remote = args.device or args.backend == "device"
    paths = [
        _build_for_device(source, args.device) if remote else find_build(source, args.backend)
        for source in args.ptes
    ]
    if wrong := [path for path in paths if path.suffix != ".pte"]:
        parser.error(f"{wrong[0]} is not a .pte: export it with python -m llm.export")
    if len(paths) > 1 and {"--checkpoint", "--calibration"} & {f.partition("=")[0] for f in flags}:
        parser.error("--checkpoint and --calibration take one file: give the others as packs")
    manifests, backends = [*map(read_manifest, paths)], []
    for index, (pte, manifest) in enumerate(zip(paths, manifests, strict=True)):
        own = flags_of(flags, index, manifests)
        if remote:
            backends.append(_device_backend(pte, args.device, own))
        elif bundle:
            backends.append(local_backend("htp", pte, manifest, own, bundle / RUNNER))
        else:
            backends.append(local_backend(args.backend, pte, manifest, own))
    for name in dict.fromkeys(backend.name for backend in backends):
        console.say(f"backend    {name}: {BACKENDS[name]}")

    from llm.server.models import File  # these two are slow to import
    from llm.server.service import serve

    serve([*map(File, paths, manifests, backends)], options, key_folder=bundle)
    return 0


if __name__ == "__main__":
    cli.run(main)

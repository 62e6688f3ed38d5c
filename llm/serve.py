"""Serves a .pte over HTTP, in OpenAI's API. See docs/server.md.

Other flags go to the runner (see qnn_llama_runner --help), such as --system, --restore and
--temperature. The simulation also takes --checkpoint, --calibration and --plugin.
"""

import argparse
import functools
import os
import secrets
from pathlib import Path

from llm.artifact.manifest import read_manifest
from llm.base import cli, console
from llm.server.backends import BACKENDS, Backend, local_backend, runner_flags
from llm.server.options import KEY_VARIABLE, Options


def _parser() -> argparse.ArgumentParser:
    parser = cli.parser("serve", __doc__, "x.pte --backend sim --port 8000")
    add = parser.add_argument
    add("pte", type=Path, metavar="X.pte", help="from python -m llm.export; it comes first")
    add(
        "--backend",
        choices=BACKENDS,
        help="the HTP emulator (slow; the default if the file loads on it), the simulation (fast; "
        "the default otherwise), or a phone or board",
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
        help="take at most this many requests at a time (default: %(default)s)",
    )
    return parser


def _device_backend(pte: Path, device: str | None, flags: list[str]) -> Backend:
    from llm.device import runner_command
    from llm.device.remote.diagnosis import diagnose
    from llm.device.remote.links import remote_status

    job = f"server-{secrets.token_hex(4)}"
    launch = functools.partial(runner_command, pte, device, flags, job)
    return Backend("device", launch, lambda status, text: diagnose(remote_status(status), text))


def main() -> int:
    parser = _parser()
    args, others = parser.parse_known_args()
    if args.pte.suffix != ".pte":
        parser.error(f"{args.pte} is not a .pte: export it with python -m llm.export")
    if not 0 <= args.port < 2**16:
        parser.error("--port takes a number from 0 to 65535")
    if args.device and args.backend not in (None, "device"):
        parser.error("--device goes with --backend device")
    options = Options(
        args.host, args.port, args.api_key, args.allow_host, args.queue, args.allow_origin
    )
    flags, manifest = runner_flags(others, options.heartbeat_ms), read_manifest(args.pte)
    if args.device or args.backend == "device":
        backend = _device_backend(args.pte, args.device, flags)
    else:
        backend = local_backend(args.backend, args.pte, manifest, flags)
    console.say(f"backend    {backend.name}: {BACKENDS[backend.name]}")

    from llm.server.service import serve  # slow to import

    serve(backend, manifest, options)
    return 0


if __name__ == "__main__":
    cli.run(main)

"""Stands in for adb. Each folder in $PHONES is a phone, whose commands really run, in that folder.

A phone has `state`, its tools in `bin/`, and perhaps a `fault` that spoils the push of a .pte.
If its file `drop` is part of a command or its script, the link drops as in adb 29: with status 0.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PHONES = Path(os.environ["PHONES"])


def inside(phone, text):
    for folder in ("/data/local/tmp", "/sys/devices"):
        text = text.replace(folder, f"{phone}{folder}")
    return text


def drops(phone, text):
    return (phone / "drop").exists() and (phone / "drop").read_text() in text


def shell(phone, *words):
    line = " ".join(words[words[0] == "-T" :])  # adb escapes nothing
    script = (
        os.fsencode(inside(phone, os.fsdecode(sys.stdin.buffer.read())))
        if line[:5] == "sh &&"
        else None
    )
    if drops(phone, line + os.fsdecode(script or b"")):
        return 0
    command = [phone / "bin/sh", "-c", inside(phone, line)]
    return subprocess.run(
        command, input=script, cwd=phone, env={"PATH": str(phone / "bin")}
    ).returncode


def push(phone, local, remote):
    remote = inside(phone, remote)
    shutil.copyfile(local, remote)
    with (phone / "pushed").open("a") as log:
        print(Path(local).name, file=log)
    if not (local.endswith(".pte") and (phone / "fault").exists()):
        return 0
    os.truncate(remote, os.path.getsize(remote) // 2)
    return "adb: error: failed to copy: EOF" if (phone / "fault").read_text() == "unplug" else 0


def pull(phone, remote, local):
    shutil.copyfile(inside(phone, remote), local)
    if drops(phone, "adb pull"):
        os.truncate(local, 1)
    return 0


def main(*args):
    if args == ("devices",):
        print("List of devices attached")
        for phone in sorted(PHONES.iterdir()):
            print(f"{phone.name}\t{(phone / 'state').read_text()}")
        return print()
    flag, serial, verb, *rest = args
    assert flag == "-s"
    if (PHONES / serial / "state").read_text() != "device":
        return f"adb: device '{serial}' is not ready"
    return {"shell": shell, "push": push, "pull": pull}[verb](PHONES / serial, *rest)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

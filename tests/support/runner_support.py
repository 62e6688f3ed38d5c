"""What the runner's tests share."""

import json
import subprocess
from pathlib import Path

import msgspec
import numpy as np
from paths import GOLDEN, ROOT

from llm.artifact.container import read_trailer, write_container
from llm.artifact.manifest import Manifest, SectionRecord
from llm.runtime.native import runner_path

INCLUDE = ROOT / "runner_cpp/include"


def command(model, *arguments):
    return [runner_path(), "--model", model, *map(str, arguments)]


def run(model, *arguments, stdin="", status=0, **options):
    done = subprocess.run(
        command(model, *arguments), input=stdin, capture_output=True, encoding="utf-8", **options
    )
    assert done.returncode == status, done.stderr
    return done


def turns(model, *arguments, **options):
    lines = run(model, "--json", *arguments, **options).stdout.split("\n")
    return [json.loads(line) for line in lines if line]


def refusal(model, *arguments, status=1, **options):
    """The message of a run that must fail, with a cause and a fix and nothing on stdout."""
    done = run(model, *arguments, status=status, **options)
    assert not done.stdout and "error: " in done.stderr and "\n  fix: " in done.stderr
    return done.stderr


def message_of(completion):
    return completion["choices"][0]["message"]


def streamed(chunks):
    """The message that the chunks add up to."""
    message, calls = {}, []
    for chunk in chunks:
        delta = dict(chunk["choices"][0]["delta"])
        for piece in map(dict, delta.pop("tool_calls", [])):
            if (index := piece.pop("index")) == len(calls):
                calls.append(piece | {"function": piece["function"] | {"arguments": ""}})
            calls[index]["function"]["arguments"] += piece["function"]["arguments"]
        for key, value in delta.items():
            message[key] = message.get(key, "") + value
    return (
        message | {"content": message["content"] or None, "tool_calls": calls} if calls else message
    )


def ids_file(folder, ids):
    (folder / "ids.txt").write_text(" ".join(map(str, ids)))
    return folder / "ids.txt"


def sqnr(reference, logits):
    return 10 * np.log10((reference**2).sum() / max(((reference - logits) ** 2).sum(), 1e-30))


def read_section(path, name):
    return SectionRecord(**read_trailer(path)["sections"][name]).read(path)


def rewritten(source, path, sections=None, **changes):
    """A sound copy of a .pte, with other `sections`, and other keys in the manifest's parts."""
    manifest = read_trailer(source)
    own = {name: read_section(source, name) for name in manifest["sections"]}
    sections = own | (sections or {})
    for part, values in changes.items():
        manifest[part].update(values)
    write_container(path, lambda file: file.write(program_bytes(source)), sections, manifest)
    return path


def program_bytes(path):
    end = min(place["offset"] for place in read_trailer(path)["sections"].values())
    return path.read_bytes()[:end]


def build_app(folder, library, compiler="cc", source="app.c", include=INCLUDE):
    """A C program of the tests, linked to the libqnn_llama.so in the folder `library`."""
    flags = ["-Wall", "-Wextra", "-Werror", f"-I{include}", f"-L{library}", f"-Wl,-rpath,{library}"]
    flags.append("-Wl,--allow-shlib-undefined")
    command = [
        compiler,
        Path(__file__).parent / source,
        *flags,
        "-lqnn_llama",
        "-o",
        folder / "app",
    ]
    subprocess.run(command, check=True)
    return folder / "app"


def golden_manifest(**parts):
    """The released file's manifest, with other keys in its parts."""
    raw = read_trailer(GOLDEN / "format1.pte")
    return msgspec.convert(raw | {name: raw[name] | new for name, new in parts.items()}, Manifest)

"""What the tests of the harness share."""

import json
import sys
from html.parser import HTMLParser

import pytest
from runner_support import read_section, rewritten

import llm.eval
from llm.artifact.manifest import read_manifest
from llm.stages.reopen import reopen


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


def command(*arguments):
    """Runs `llm.eval` in this process, which has its imports already. Returns the exit status."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["eval", *map(str, arguments)])
        return llm.eval.main()


def evaluated(capfd, *arguments, status=0):
    capfd.readouterr()
    assert command("--generate", 0, *arguments, "--json") == status
    out, err = capfd.readouterr()
    return json.loads(out) | {"stderr": err}


def reopened(path):
    return reopen(path, read_manifest(path))


def altered(source, path, section, change):
    """A sound copy of a .pte with `change(bytes)` for one section."""
    return rewritten(source, path, {section: change(read_section(source, section))})


def spoiled(source, path, part, tensor, factor):
    """A copy in whose simulation one tensor's scale is `factor` times what it was."""

    def change(data):
        encodings = json.loads(data)
        encodings[part][tensor][1] *= factor
        return json.dumps(encodings).encode()

    return altered(source, path, "encodings", change)

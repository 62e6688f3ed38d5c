import functools
import os
import signal

import pytest
from tiny import tiny_checkpoint
from tool_support import export_tool_model

from llm.export import export

# A background job inherits an ignored SIGINT, and would hand it on to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """No test touches the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "LLM_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny checkpoint, made once for each set of arguments."""

    @functools.cache
    def make(family, **overrides):
        return tiny_checkpoint(tmp_path_factory.mktemp(family), family, **overrides)

    return lambda family="llama", **overrides: make(family, **overrides)


@pytest.fixture(scope="session")
def tiny_pte(tmp_path_factory, tiny_model):
    """An emulator build of a tiny checkpoint, made once for each set of `export`'s arguments."""
    defaults = {
        "soc": "SA8255",
        "emulator": True,
        "context": 128,
        "prefill": 32,
        "calibration_tokens": 2048,
        "check": False,
    }
    built = {}

    def make(family="llama", scheme="16a8w", **options):
        key = repr((family, scheme, sorted((defaults | options).items())))
        if key not in built:
            output = tmp_path_factory.mktemp("pte") / f"{family}-{scheme}.pte"
            built[key] = export(tiny_model(family), output, scheme=scheme, **defaults | options)
        return built[key]

    return make


@pytest.fixture(scope="session")
def tool_pte(tmp_path_factory):
    return export_tool_model(tmp_path_factory.mktemp("tools"))

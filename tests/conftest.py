import os
import signal

import portalocker
import pytest
import xxhash
from tiny import tiny_checkpoint
from tool_support import export_tool_model

from llm.export import export

# A background job inherits an ignored SIGINT, and would hand it on to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """The folder of the whole run. With pytest-xdist, each worker has its own inside it."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def cache(run_folder):
    """All workers share it. No test touches the user's cache."""
    (folder := run_folder / "cache").mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLM_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session")
def made_once(run_folder, cache):
    """`made_once(name, key, make)` is a folder that `make(folder)` has filled, in any worker."""
    environment = {"LLM_CACHE_DIR": str(cache), "HOME": os.environ.get("HOME", str(run_folder))}

    def made(name, key, make):
        folder = run_folder / f"{name}-{xxhash.xxh32_hexdigest(repr(key).encode())}"
        with open(f"{folder}.lock", "a") as lock, pytest.MonkeyPatch.context() as patch:
            portalocker.lock(lock, portalocker.LOCK_EX)
            if not os.path.getsize(lock.name):
                for variable, value in environment.items():  # the test that asks may have its own
                    patch.setenv(variable, value)
                folder.mkdir(exist_ok=True)
                make(folder)
                lock.write("made")
        return folder

    return made


@pytest.fixture(scope="session")
def tiny_model(made_once):
    """The folder of a tiny checkpoint, made once for each set of arguments."""

    def make(family="llama", **overrides):
        key = sorted(overrides.items())
        return made_once(family, key, lambda folder: tiny_checkpoint(folder, family, **overrides))

    return make


@pytest.fixture(scope="session")
def tiny_pte(made_once, tiny_model):
    """An emulator build of a tiny checkpoint, made once for each set of `export`'s arguments."""
    defaults = {
        "soc": "SA8255",
        "emulator": True,
        "context": 128,
        "prefill": 32,
        "calibration_tokens": 2048,
        "check": False,
    }

    def make(family="llama", scheme="16a8w", **given):
        name, options = f"{family}-{scheme}.pte", defaults | given | {"scheme": scheme}
        key = family, sorted(options.items())
        source = tiny_model(family)
        return made_once("pte", key, lambda folder: export(source, folder / name, **options)) / name

    return make


@pytest.fixture(scope="session")
def tool_pte(made_once):
    return made_once("tools", (), export_tool_model) / "x.pte"


@pytest.fixture(scope="session")
def embedder_pte(made_once):
    """Its checkpoint is the folder of the same name."""
    from embedder_support import export_embedder  # slow to import

    return made_once("embedder", (), export_embedder) / "embedder.pte"


@pytest.fixture(scope="session")
def reranker_pte(tiny_pte):
    return tiny_pte("qwen3", task="rerank", context=384, check=True)


@pytest.fixture(scope="session")
def adapters_pte(made_once, tiny_model):
    """Its adapters are the folders beside it."""
    from adapter_support import export_with_adapters  # slow to import

    base = tiny_model("qwen3")
    return made_once("adapters", (), lambda folder: export_with_adapters(base, folder)) / "x.pte"

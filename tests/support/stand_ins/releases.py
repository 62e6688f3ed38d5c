"""Other releases of QNN than the installed one, each laid out as an SDK for QNN_SDK_ROOT."""

import pytest
from paths import ROOT

from llm.device.build import wheels

# QNN's version, and that of the wheel which holds it.
RELEASES = {"2.49.40": "2.5.0", "2.50.40": "2.6.0", "2.51.0": "2.7.0"}


def use_release(version, folder, monkeypatch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLM_CACHE_DIR", str(ROOT / "build/test-cache"))  # which later runs share
        files = wheels._unpacked(f"onnxruntime-qnn=={RELEASES[version]}", None, "")
    (folder / "sdk/lib").mkdir(parents=True)
    (folder / "sdk/lib/x86_64-linux-clang").symlink_to(files / "onnxruntime_qnn")
    monkeypatch.setenv("QNN_SDK_ROOT", str(folder / "sdk"))

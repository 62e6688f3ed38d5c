"""The Java binding, on this computer's JVM and the emulator. SessionTest.java checks the rest."""

import json
import shutil
import subprocess

from devices import require
from paths import GOLDEN, ROOT
from runner_support import message_of, streamed

import llm
from llm.runtime.native import library_path

PTE = GOLDEN / "format1.pte"
TEXT = "hello 🌍 é"


def test_java_gets_what_python_does(tmp_path):
    libraries = library_path().parent
    built = shutil.which("javac") and (libraries / "libqnn_llama_jni.so").exists()
    require(built, "default-jdk-headless, and then `make test-cpp`")
    sources = [
        *(ROOT / "runner_cpp/android").rglob("*.java"),
        ROOT / "tests/support/SessionTest.java",
    ]
    strict = ["--release", "11", "-Xlint:all,-try", "-Werror"]
    subprocess.run(["javac", *strict, "-d", tmp_path, *sources], check=True)

    (tmp_path / "apk").write_bytes(b"x" * 5004 + PTE.read_bytes() + b"y")
    with (tmp_path / "apk").open("rb") as apk:
        java = ["java", "-Xcheck:jni", f"-Djava.library.path={libraries}", "-cp", tmp_path]
        place = map(str, (apk.fileno(), 5004, PTE.stat().st_size))
        printed = subprocess.check_output(
            [*java, "SessionTest", PTE, tmp_path, *place], pass_fds=[apk.fileno()], cwd=tmp_path
        )
    # The JVM prints its warnings on JNI here too, and they are not JSON.
    reply, chunks, ids, restored = map(json.loads, printed.splitlines())

    with llm.Session(PTE, system=TEXT) as session:
        expected = session.chat([{"role": "user", "content": TEXT}], max_tokens=8)
        assert ids == session.tokenize(f"{TEXT}\0<|im_end|>", controls=True)
    assert message_of(reply) == streamed(chunks) == message_of(restored) == message_of(expected)
    assert reply["runner"]["prompt_ids"] == expected["runner"]["prompt_ids"]
    assert restored["usage"]["prompt_tokens_details"]["cached_tokens"] > 10
    assert (tmp_path / TEXT).is_file()

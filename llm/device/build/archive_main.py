"""The `__main__` of a bundle's server.zip. It unpacks the archive once, and serves from there.

Python cannot import compiled libraries from an archive. An old Python must be able to read this.
"""

import hashlib
import importlib
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

PYTHONS = ("3.11", "3.12", "3.13", "3.14")  # whose compiled libraries the archive holds


def unpacked(archive: Path) -> Path:
    folder = archive.with_name(".server-" + hashlib.sha256(archive.read_bytes()).hexdigest()[:16])
    if folder.is_dir():
        return folder
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=archive.parent) as work:
        with zipfile.ZipFile(archive) as source:
            source.extractall(Path(work, "files"))
        try:
            Path(work, "files").rename(folder)
        except OSError:
            if not folder.is_dir():  # else another server was faster
                raise
    for earlier in set(archive.parent.glob(".server-" + "[0-9a-f]" * 16)) - {folder}:
        shutil.rmtree(earlier, ignore_errors=True)
    return folder


def main() -> None:
    if f"{sys.version_info.major}.{sys.version_info.minor}" not in PYTHONS:
        sys.exit(
            f"error: the server needs Python {PYTHONS[0]} to {PYTHONS[-1]}, and this is "
            f"{sys.version.split()[0]}\n  fix: install one, and name it in the variable PYTHON"
        )
    archive = Path(sys.argv[0]).absolute()
    try:
        sys.path[0] = str(unpacked(archive))
    except OSError as error:
        sys.exit(f"error: cannot unpack {archive}: {error}\n  fix: make its folder writable")

    serve = importlib.import_module("llm.serve")
    serve.cli.run(lambda: serve.main(bundle=archive.parent))


if __name__ == "__main__":
    main()

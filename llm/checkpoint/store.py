"""Where a checkpoint's files are: in a folder here, or in one on the Hugging Face hub."""

import codecs
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import jiter

from llm.base import hub
from llm.checkpoint.config_file import ConfigFile
from llm.errors import UserError

AGAIN = "download or copy the checkpoint again"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"  # the one name with a subfolder
_HUB_SOURCE = re.compile(rf"({hub.ID})((?:/\w[^/]*)*)/?")
_LFS_POINTER = b"version https://git-lfs.github.com/"


class Store(ABC):
    """The files of one folder, by name."""

    location: str
    names: frozenset[str]

    @abstractmethod
    def _locate(self, name: str) -> Path: ...

    def download_size(self, names: Iterable[str]) -> int:
        return 0

    def lacks(self, what: str, fix: str = AGAIN) -> UserError:
        return UserError(f"{self.location} lacks {what}", fix)

    def path(self, name: str) -> Path:
        """Where the file is on this machine, after downloading it if need be."""
        if name not in self.names:
            raise self.lacks(name)
        path = self._locate(name)
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise UserError(
                    f"{path} is a Git LFS pointer, not the file itself",
                    f"install Git LFS and run `git lfs pull` in {path.parent}",
                )
        return path

    def json(self, name: str) -> object:
        path = self.path(name)
        try:
            return jiter.from_json(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        except ValueError as error:
            cause = f"{path} is not valid JSON, nested at most 200 deep: {error}"
            raise UserError(cause, AGAIN) from None

    def config_file(self, name: str) -> ConfigFile:
        return ConfigFile(self.json(name), f"{self.location}/{name}")

    def optional_config(self, name: str) -> ConfigFile:
        return self.config_file(name) if name in self.names else ConfigFile({}, name)

    def text(self, name: str) -> str:
        path = self.path(name)
        try:
            return path.read_text("utf-8")
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8 text: {error}", "save it as UTF-8") from None


class LocalStore(Store):
    def __init__(self, folder: Path) -> None:
        self.location = str(folder)
        self.names = frozenset(path.name for path in folder.iterdir() if path.is_file())
        if (folder / TOOL_TEMPLATE).is_file():
            self.names |= {TOOL_TEMPLATE}

    def _locate(self, name: str) -> Path:
        return Path(self.location, name)


class HubStore(Store):
    """A folder of a hub repository."""

    def __init__(self, repo: str, inside: str) -> None:
        """`inside` is a path in the repository. If it names a file, `self.file` is its name."""
        self._hub = hub.Repository(repo, "or give a local copy with --checkpoint PATH")
        target, sizes = PurePosixPath(inside), self._hub.sizes
        self.file = target.name if target in sizes else None
        self._folder = target.parent if self.file else target
        self.location = str(repo / self._folder)
        self.names = frozenset(path.name for path in sizes if path.parent == self._folder)
        if self._folder / TOOL_TEMPLATE in sizes:
            self.names |= {TOOL_TEMPLATE}
        if not self.names:
            raise self._hub.refusal or UserError(
                f"the repository {repo} has no file or folder '{inside}'", "check the spelling"
            )

    def download_size(self, names: Iterable[str]) -> int:
        paths = {self._folder / name for name in names}
        return sum(self._hub.sizes.get(path, 0) for path in paths if not self._hub.is_cached(path))

    def lacks(self, what: str, fix: str = AGAIN) -> UserError:
        if refusal := self._hub.refusal:
            return UserError(f"{refusal.cause}, and the cached copy lacks {what}", refusal.fix)
        return super().lacks(what, fix)

    def _locate(self, name: str) -> Path:
        return self._hub.fetch(self._folder / name)


def locate(source: str, also_in: str = ".") -> tuple[Store, str | None]:
    """The folder that `source` names or lies in and, if it is a file, that file's name.

    A relative path is tried from the working directory, then from `also_in`, then as a hub id.
    """
    for start in (".", also_in) if source else ():
        # Links are not resolved: the files of a cached hub model are links to nameless blobs.
        path = Path(os.path.abspath(Path(start, os.path.expanduser(source))))
        if path.is_dir():
            return LocalStore(path), None
        if path.is_file():
            return LocalStore(path.parent), path.name
    if match := _HUB_SOURCE.fullmatch(source):
        store = HubStore(match[1], match[2].lstrip("/"))
        return store, store.file
    raise UserError(
        f"'{source}' is no file or folder, and no Hugging Face id",
        "give a checkpoint's path, or an id such as HuggingFaceTB/SmolLM2-135M-Instruct",
    )

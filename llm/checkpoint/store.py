"""Where a checkpoint's files are: in a folder here, or in one on the Hugging Face hub."""

import codecs
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import jiter

from llm.checkpoint.config_file import ConfigFile
from llm.errors import UserError

AGAIN = "download or copy the checkpoint again"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"  # the one name with a subfolder
_HUB_SOURCE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[^/]*)*)/?")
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

    def config_file(self, name: str) -> ConfigFile:
        path = self.path(name)
        try:
            content = jiter.from_json(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        except ValueError as error:
            cause = f"{path} is not valid JSON, nested at most 200 deep: {error}"
            raise UserError(cause, AGAIN) from None
        return ConfigFile(content, f"{self.location}/{name}")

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
    """A folder of a hub repository, or what the cache has of it when the hub cannot be asked."""

    def __init__(self, repo: str, inside: str) -> None:
        """`inside` is a path in the repository. If it names a file, `self.file` is its name."""
        self._repo = repo
        self._commit: str | None = None
        self._refusal: UserError | None = None
        self._sizes = self._list()
        target = PurePosixPath(inside)
        self.file = target.name if target in self._sizes else None
        self._folder = target.parent if self.file else target
        self.location = str(repo / self._folder)
        self.names = frozenset(path.name for path in self._sizes if path.parent == self._folder)
        if self._folder / TOOL_TEMPLATE in self._sizes:
            self.names |= {TOOL_TEMPLATE}
        if not self.names:
            raise self._refusal or UserError(
                f"the repository {repo} has no file or folder '{inside}'", "check the spelling"
            )

    def download_size(self, names: Iterable[str]) -> int:
        from huggingface_hub import try_to_load_from_cache

        def is_cached(path: PurePosixPath) -> bool:
            found = try_to_load_from_cache(self._repo, str(path), revision=self._commit)
            return isinstance(found, str)

        paths = {self._folder / name for name in names}
        return sum(self._sizes.get(path, 0) for path in paths if not is_cached(path))

    def lacks(self, what: str, fix: str = AGAIN) -> UserError:
        if self._refusal:
            cause = f"{self._refusal.cause}, and the cached copy lacks {what}"
            return UserError(cause, self._refusal.fix)
        return super().lacks(what, fix)

    def _list(self) -> dict[PurePosixPath, int]:
        from huggingface_hub import RepoFile, list_repo_tree, model_info

        try:
            model_info(self._repo, timeout=10)  # the listing alone would wait on a dead network
            entries = list(list_repo_tree(self._repo, recursive=True))
        except _hub_errors() as error:
            self._refusal = self._explain(error)
            return self._cached()
        return {PurePosixPath(e.path): e.size for e in entries if isinstance(e, RepoFile)}

    def _cached(self) -> dict[PurePosixPath, int]:
        """The files that the hub's cache has of the main branch."""
        from huggingface_hub import snapshot_download

        try:  # with no pattern, it asks for no file to be there
            snapshot = Path(snapshot_download(self._repo, local_files_only=True, allow_patterns=[]))
        except _hub_errors():
            return {}
        files = (path for path in snapshot.rglob("*") if path.is_file())
        return {PurePosixPath(path.relative_to(snapshot)): path.stat().st_size for path in files}

    def _locate(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        inside = self._folder / name
        try:
            path = hf_hub_download(
                self._repo,
                str(inside),
                revision=self._commit,
                local_files_only=self._refusal is not None,
            )
        except _hub_errors() as error:
            raise self._explain(error) from None
        # The first file pins the commit, so that a push cannot mix two versions of a model.
        self._commit = Path(path).parents[len(inside.parts) - 1].name
        return Path(path)

    def _explain(self, error: BaseException) -> UserError:
        from huggingface_hub.errors import GatedRepoError

        local = "or give a local copy with --checkpoint PATH"
        login = "log in with `hf auth login` (or set HF_TOKEN)"
        if isinstance(error, GatedRepoError):
            fix = f"accept its licence at https://huggingface.co/{self._repo} and {login}, {local}"
            return UserError(f"{self._repo} is a gated model", fix)
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        if response is not None and response.status_code in (401, 403, 404):
            return UserError(
                f"'{self._repo}' is no folder here, and the Hugging Face hub does not serve it to "
                f"you (HTTP {response.status_code})",
                f"check the spelling; for a gated or private model, {login}; {local}",
            )
        reason = str(error.__cause__ or error).strip().split("\n")[0]
        return UserError(
            f"cannot reach the Hugging Face hub for {self._repo} ({reason})",
            f"check the connection and HF_HUB_OFFLINE, {local}",
        )


def _hub_errors() -> tuple[type[Exception], ...]:
    """What a failed request raises. Another OSError, such as a full disk, is not the hub's."""
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError, HTTPError

    return (HTTPError, HFValidationError, EntryNotFoundError, ConnectionError, TimeoutError)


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

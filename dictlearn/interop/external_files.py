"""Access to an external dictionary's files, in a local directory or on the Hub. Files are downloaded on demand."""

import re
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, urlparse

from ..errors import UserError, get_first_line


def download_file(repository: str, name: str, revision: str | None = None) -> Path:
    """Download the file `name` from a Hub repository and return its local path."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the Hub client propagates its HTTP library's exceptions
        raise UserError(f"cannot fetch {name} from {repository}: {get_first_line(error)}") from None


class ExternalFiles:
    """The files of `source`: a local directory, or owner/name with an optional /subdirectory and @revision."""

    def __init__(self, source: str | Path) -> None:
        self.source, self.directory = str(source), Path(source).expanduser()
        self.repository: str | None = None
        if self.directory.is_dir():
            # A Hub cache directory is named models--owner--name.
            self.location = str(self.directory.absolute()).replace("--", "/")
            paths = [path for pattern in ("*", "*/*", "*/*/*") for path in self.directory.glob(pattern)]
            self.names = [path.relative_to(self.directory).as_posix() for path in paths]
            return
        match = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:/([^@]+?))?/?(?:@(.+))?", self.source)
        if not match or Path(self.directory.parts[0]).exists():
            raise UserError(f"there is no directory {source}")
        self.repository, self.subdirectory, self.revision = match[1], PurePosixPath(match[2] or ""), match[3]
        self.location = f"{self.repository}/{self.subdirectory}"
        self.repository_paths = self._list_repository_files()
        contained_paths = [path for path in self.repository_paths if self.subdirectory in path.parents]
        self.names = [str(path.relative_to(self.subdirectory)) for path in contained_paths]

    def _list_repository_files(self) -> list[PurePosixPath]:
        from huggingface_hub import list_repo_files

        try:
            return [*map(PurePosixPath, list_repo_files(str(self.repository), revision=self.revision))]
        except Exception as error:
            reason = get_first_line(error)
            raise UserError(f"{self.source} is neither a directory nor a readable Hub repository: {reason}") from None

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> Path:
        """Return the local path of the file `name`, downloading it if necessary.

        `name` is relative to the source or, as in circuit-tracer configs, absolute or hf://owner/name/file.
        """
        if name.startswith("hf://"):
            url = urlparse(name)
            _, repository, file = url.path.split("/", 2)
            return download_file(f"{url.netloc}/{repository}", file, parse_qs(url.query).get("revision", [None])[0])
        if self.repository is None:
            return self.directory / name
        return download_file(self.repository, str(self.subdirectory / name), self.revision)

    def find_parent_file(self, name: str) -> Path | None:
        """Return the local path of the file `name` in the source's parent directory, or None if there is none."""
        if self.repository is None:
            path = self.directory.resolve().parent / name
            return path if path.is_file() else None
        remote_path = self.subdirectory.parent / name
        exists = remote_path in self.repository_paths
        return download_file(self.repository, str(remote_path), self.revision) if exists else None

    def make_missing_file_error(self, *names: str) -> UserError:
        """Return an error for a source that has none of `names`. It suggests a subdirectory that has one."""
        example = min((path.parent for path in map(PurePosixPath, self.names) if path.name in names), default=None)
        hint = f"; pass one dictionary's directory, such as {example}" if example else ""
        return UserError(f"{self.source} has no {' or '.join(names)}{hint}")

    def find_files(self, pattern: str) -> list[str]:
        """Return the sorted names that match the glob `pattern` and have the same directory depth."""
        return sorted(name for name in self.names if fnmatch(name, pattern) and name.count("/") == pattern.count("/"))

    def find_numbered_files(self, pattern: str) -> dict[int, str]:
        """Return the names that match `pattern`, keyed and sorted by the first integer in each name."""
        names = self.find_files(pattern)
        indexed_names = [(int(match[0]), name) for name in names if (match := re.search(r"\d+", name))]
        if len(dict(indexed_names)) < len(indexed_names):
            examples = ", ".join(name for _, name in sorted(indexed_names)[:3])
            raise UserError(f"{self.source} has several dictionaries per block ({examples}); pass one's directory")
        return dict(sorted(indexed_names))

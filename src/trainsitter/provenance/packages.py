"""Lists the packages that an interpreter sees, from their metadata on disk. Nothing of theirs is imported."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec

from trainsitter.model.json_decoding import decode_optional


class Package(NamedTuple):
    version: str
    commit: str | None
    """This is set if it was installed from a repository's URL."""
    source: str | None
    """The folder that it is imported from, if it is installed as editable."""


class _DirectUrl(msgspec.Struct):
    url: str = ""
    vcs_info: dict[str, object] = {}
    dir_info: dict[str, object] = {}


def _head(path: str) -> bytes:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read(4096)
    return b""


def _read_package(path: str) -> tuple[str, Package] | None:
    metadata = _head(f"{path}/METADATA") or _head(f"{path}/PKG-INFO") or _head(path)
    name, version = (re.search(rb"(?m)^%b: *([!-~]+)" % field, metadata) for field in (b"Name", b"Version"))
    if name is None or version is None:
        return None
    origin = decode_optional(_head(f"{path}/direct_url.json"), _DirectUrl) or _DirectUrl()
    commit = str(origin.vcs_info.get("commit_id", ""))[:12] or None
    source = unquote(urlsplit(origin.url).path) if origin.dir_info.get("editable") else None
    return re.sub(r"[-_.]+", "-", name[1].decode()).lower(), Package(version[1].decode(), commit, source)


@lru_cache(maxsize=32)
def _packages_in(folder: str, modified: int) -> dict[str, Package]:
    """`modified` is the folder's time, which an installation changes."""
    # pip leaves folders that begin with a tilde where it could not remove an old version.
    names = (name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info")) and name[0] != "~")
    return dict(filter(None, (_read_package(os.path.join(folder, name)) for name in sorted(names))))


def installed(search_path: Iterable[str]) -> dict[str, Package]:
    """Return the packages by name. Of two with one name, the earlier on the path counts, as it does for `import`."""
    packages: dict[str, Package] = {}
    for folder in search_path:
        with suppress(OSError):
            packages = _packages_in(folder, os.stat(folder).st_mtime_ns) | packages
    return dict(sorted(packages.items()))

"""The folder of built libraries. It is disposable: whatever is missing or damaged is rebuilt."""

import hashlib
import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock

from fused_backend.build.toolchain import BuildError

_SEAL_BYTES = hashlib.sha256().digest_size


def location() -> Path:
    if chosen := os.environ.get("FUSED_BACKEND_CACHE"):
        return Path(chosen).expanduser().absolute()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "fused-backend").absolute()


def path_for(name: str) -> Path:
    """Where the library `name` goes when it is built for this host's processor and C library."""
    return location() / f"{name}-{platform.machine()}-{''.join(platform.libc_ver())}.so"


def candidates(library: Path) -> Iterator[Path]:
    """`library`, then its builds against older versions of glibc, which newer versions can run.

    So a container image may be built on an older system than it runs on, and hosts that share a
    cache never overwrite each other's libraries.
    """
    yield library
    name, _, _ = library.name.rpartition("-glibc")
    for other in sorted(library.parent.glob(f"{name}-glibc*.so")):
        if _glibc_version(other) < _glibc_version(library):
            yield other


def _glibc_version(library: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", library.name.rpartition("-glibc")[2])]


def check_private() -> None:
    """Raises BuildError if the cache is world-writable, unreadable, or owned by another user.

    The cache is loaded as code, so others must not be able to write to it. Root may own it. Write
    permission for the folder's group is not checked.
    """
    if not hasattr(os, "geteuid"):  # Windows has no such owners and modes
        return
    folder = location()
    try:
        status = folder.stat()
    except OSError:
        return
    if status.st_uid not in (os.geteuid(), 0) or (folder.is_dir() and status.st_mode & 0o002):
        raise BuildError(
            f"the kernel cache {folder} can be written by other users. Run chmod 700 on it, or set"
            " FUSED_BACKEND_CACHE to a folder of your own"
        )
    if folder.is_dir() and not os.access(folder, os.R_OK | os.X_OK):
        raise BuildError(
            f"the kernel cache {folder} cannot be read. Have its owner run chmod -R a+rX on it"
        )


@contextmanager
def writing() -> Iterator[Path]:
    """Yields the cache folder, created with mode 700 if new. An OSError becomes a BuildError."""
    folder = location()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise BuildError(
            f"the kernel cache {folder} cannot be written ({error.strerror})."
            " Set FUSED_BACKEND_CACHE to a writable folder"
        ) from error


def locked(library: Path) -> AbstractContextManager[object]:
    """Locks out other builders of `library`. The lock is released if its process dies."""
    return FileLock(library.with_suffix(".lock"))


def publish(built: Path, library: Path) -> None:
    """Appends the SHA-256 of `built` to it, which the loader ignores, and renames it into place."""
    seal = hashlib.sha256(built.read_bytes()).digest()
    with built.open("ab") as file:
        file.write(seal)
    built.replace(library)


def is_whole(library: Path) -> bool:
    """Whether the library matches its appended digest. The loader crashes on a truncated file."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_SEAL_BYTES]).digest() == content[-_SEAL_BYTES:]

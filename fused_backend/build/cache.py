"""The folder of built libraries. It is disposable: whatever is missing or damaged is rebuilt."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fused_backend.build.toolchain import BuildError

_SEAL_BYTES = hashlib.sha256().digest_size


def location() -> Path:
    if chosen := os.environ.get("FUSED_BACKEND_CACHE"):
        return Path(chosen).expanduser().absolute()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "fused-backend").absolute()


def check_private() -> None:
    """The cache is loaded as code, so nobody but its user, or root, may write to it."""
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


@contextmanager
def writing() -> Iterator[Path]:
    """The cache folder, made private if it is new. A failure to write to it names the cure."""
    folder = location()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise BuildError(
            f"the kernel cache {folder} cannot be written ({error.strerror})."
            " Set FUSED_BACKEND_CACHE to a writable folder"
        ) from error


@contextmanager
def locked(library: Path) -> Iterator[None]:
    """Excludes other builders of `library`. The lock dies with its process."""
    with library.with_suffix(".lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def publish(built: Path, library: Path) -> None:
    """Seals `built` with its own digest, which the loader ignores, and renames it into place."""
    seal = hashlib.sha256(built.read_bytes()).digest()
    with built.open("ab") as file:
        file.write(seal)
    built.replace(library)


def is_whole(library: Path) -> bool:
    """Checked before loading, because the loader crashes on a truncated library."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_SEAL_BYTES]).digest() == content[-_SEAL_BYTES:]

"""What one kernel library is made from."""

import functools
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from fused_backend import csrc

SOURCES = Path(csrc.__file__).parent
# The folders of csrc whose headers a folder includes, in addition to its own and `common`.
_ALSO_INCLUDES = {
    "pairs": ("contrastive",),
    "search": ("pairs", "contrastive", "ranking"),
    "hamming": ("ranking",),
    "boxes": ("ranking",),
}


@dataclass(frozen=True)
class Kernel:
    """One shared library: a source below `csrc`, its macros, and the text of `generated.cuh`."""

    source: str
    macros: tuple[tuple[str, str], ...] = ()
    generated: str = ""
    hopper: bool = False  # builds for sm_90a alone

    @staticmethod
    @functools.lru_cache(maxsize=1024, typed=True)
    def of(
        source: str, *, generated: str = "", hopper: bool = False, **macros: int | str | torch.dtype
    ) -> "Kernel":
        """`Kernel.of("a/b.cu", T=torch.float16)` compiles `a/b.cu` with `-DFUSED_T=float16`."""
        spelled = tuple((name, _spell(value)) for name, value in sorted(macros.items()))
        return Kernel(source, spelled, generated, hopper)

    @property
    def name(self) -> str:
        return self.source.removesuffix(".cu").replace("/", "_")

    def fingerprint(self) -> str:
        """Returns a text that changes whenever a source, a header or a macro of the kernel does."""
        own = self.source.split("/")[0]
        folders = map(_folder_digest, ("common", own, *_ALSO_INCLUDES.get(own, ())))
        return repr((self.source, self.macros, self.generated, *folders))


def constant(source: str, name: str) -> int:
    """Reads `constexpr int name = 128;` from a CUDA source, so that Python need not repeat it."""
    (number,) = re.findall(rf"\b{name} = (0x[0-9a-f]+|\d+)[,;]", (SOURCES / source).read_text())
    return int(number, 0)


def _spell(value: int | str | torch.dtype) -> str:
    text = str(int(value)) if isinstance(value, bool) else str(value).removeprefix("torch.")
    if not re.fullmatch(r"-?\w+", text, re.ASCII):
        raise ValueError(f"a macro must be a number or a name, not {text!r}")
    return text


@functools.cache
def _folder_digest(folder: str) -> str:
    digest = hashlib.sha256()
    for path in sorted((SOURCES / folder).rglob("*.cu*")):
        digest.update(path.name.encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()

"""Builds CUDA sources into shared libraries on first use, and keeps them in a cache."""

from fused_backend.build.builder import build, load
from fused_backend.build.kernel import Kernel, constant
from fused_backend.build.toolchain import BuildError, architecture

__all__ = ["BuildError", "Kernel", "architecture", "build", "constant", "load"]

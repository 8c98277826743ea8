"""CUDA sources, shipped as data and built on first use."""

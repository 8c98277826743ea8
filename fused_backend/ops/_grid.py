"""The arithmetic of cutting work into tiles and blocks."""

import functools

import torch


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


@functools.cache
def multiprocessors(device: int) -> int:
    """An H100's for the device -1, where there is no GPU to ask. No kernel's code depends on it."""
    return 132 if device < 0 else torch.cuda.get_device_properties(device).multi_processor_count

"""The arithmetic of cutting work into tiles and blocks."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def even_slices(count: int, most: int, multiple: int = 1) -> list[slice]:
    """The fewest, of nearly one size, that start at a `multiple`. Only that outweighs `most`."""
    pieces = ceil_div(count, max(most // multiple, 1) * multiple)
    step = round_up(ceil_div(count, pieces), multiple)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]

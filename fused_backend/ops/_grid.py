"""The arithmetic of cutting work into tiles and blocks."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def even_piece_size(count: int, most: int, multiple: int = 1) -> int:
    """Returns the piece size that cuts `count` into the fewest pieces of at most `most`.

    The pieces are nearly equal, and each starts at a multiple of `multiple`. The size exceeds
    `most` only if `multiple` does.
    """
    pieces = ceil_div(count, max(most // multiple, 1) * multiple)
    return min(count, round_up(ceil_div(count, pieces), multiple))


def slices(count: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def even_slices(count: int, most: int, multiple: int = 1) -> list[slice]:
    return slices(count, even_piece_size(count, most, multiple))

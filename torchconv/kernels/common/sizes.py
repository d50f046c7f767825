"""Arithmetic for tilings. Triton's functions of these names take microseconds on the host."""


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length() if size else 0

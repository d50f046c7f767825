"""The exceptions that torchconv raises."""


class UnsupportedError(RuntimeError):
    """No plan can honour the given options. The message names the cause and what would work."""


class WrongResultWarning(RuntimeWarning):
    """A plan gave a wrong result on test data, and will not be used."""


class Refusal(Exception):
    """A backend cannot run one candidate. Tuning collects these, so users never catch one."""


class OverLimit(Refusal):
    """The candidate would run, given more workspace."""

    def __init__(self, wanted: int, limit: int) -> None:
        super().__init__(f"it wants {_size(wanted)} of workspace and the limit is {_size(limit)}")
        self.wanted = wanted


def _size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20)):
        if count >> shift:
            return f"{count:,} bytes ({count / (1 << shift):.1f} {unit})"
    return f"{count:,} bytes"

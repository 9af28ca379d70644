"""The ways in which an emulated call ends without returning."""


class StoppedError(Exception):
    """The message completes "it ...", and is the same for calls that end alike."""


class FaultError(StoppedError):
    def __init__(self, address: int | None = None) -> None:
        super().__init__("faults")
        self.address = address


class AbortedError(StoppedError):
    def __init__(self) -> None:
        super().__init__("aborts")


class TooLongError(StoppedError):
    def __init__(self) -> None:
        super().__init__("runs too long")


class UnmodelledError(StoppedError):
    """A real processor would go on, so this says nothing about the code."""

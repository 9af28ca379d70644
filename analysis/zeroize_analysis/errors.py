"""Why a file cannot be analysed."""


class BinaryError(Exception):
    """The message names the cause and the way on."""


class CorruptError(BinaryError):
    def __init__(self, what: str) -> None:
        super().__init__(f"truncated or inconsistent ELF: {what}; get an intact copy of the file")


class UnsupportedError(BinaryError):
    pass

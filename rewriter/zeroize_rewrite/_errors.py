"""The errors that end a run."""


class ZeroizeError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(ZeroizeError):
    """Bad usage or input. The message is one line that names the cause and the way on."""


class VerificationError(ZeroizeError):
    """The hardened code broke the contract."""

"""Why code cannot be emitted."""


class EncodingError(Exception):
    """What Keystone emitted is not what was asked for."""

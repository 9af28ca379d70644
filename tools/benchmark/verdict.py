"""A measurement set against its target."""


def verdict(measured: float, limit: float, style: str) -> str:
    return f"{limit:{style}} {'met' if measured <= limit else '**missed**'}"

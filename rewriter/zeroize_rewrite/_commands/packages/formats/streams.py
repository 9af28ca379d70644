"""Views of a stream that is read or written once, from start to end."""

import hashlib
import io
from collections.abc import Iterable
from typing import IO, Any

CHUNK = 1 << 20


class Part(io.BytesIO):
    """The next `size` bytes of a stream, which must have them."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._left = stream, size

    def read(self, size: int | None = -1) -> bytes:
        wanted = self._left if size is None or size < 0 else min(size, self._left)
        content = self._stream.read(wanted)
        if len(content) < wanted:
            raise EOFError("it ends too soon")
        self._left -= wanted
        return content

    def skip(self) -> None:
        while self.read(CHUNK):
            pass


class Measured(io.BytesIO):
    """Counts and hashes what passes through."""

    def __init__(self, stream: IO[bytes], algorithms: Iterable[str]) -> None:
        self._stream, self.size = stream, 0
        self.hashes = {name: hashlib.new(name, usedforsecurity=False) for name in algorithms}

    def read(self, size: int | None = -1) -> bytes:
        return self._note(self._stream.read(-1 if size is None else size))

    def write(self, content: Any) -> int:
        return self._stream.write(self._note(bytes(content)))

    def _note(self, content: bytes) -> bytes:
        self.size += len(content)
        for each in self.hashes.values():
            each.update(content)
        return content

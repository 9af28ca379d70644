"""The secrets of one search. Key logs grow while a command runs, so they are read anew for each process."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.text import counted
from zeroize_rewrite._system.private_keys import NamedSecret
from zeroize_rewrite._system.secrets import name_secret, read_key_log, read_private_key, read_secret_file

from .forms import SHORTEST_PIECE, is_varied, patterns_of
from .matcher import Matcher
from .recognised import fingerprint

# The tables take about 4 kB for each byte of a key while they are built, so this keeps a search near 600 MB.
MOST_BYTES = 128 << 10


class SecretSet:
    def __init__(
        self, values: Sequence[bytes], files: Sequence[Path], keys: Sequence[Path], key_logs: Sequence[Path]
    ) -> None:
        self.secrets: list[NamedSecret] = []
        self._matcher, self._matched = Matcher(), 0  # it has the patterns of so many secrets
        self._key_logs = key_logs
        self._indices: dict[bytes, int] = {}
        self._size = 0
        self._skipped: set[bytes] = set()
        self._has_new_in_logs = False
        self._log_notes: dict[Path, list[str]] = {}
        self._versions: dict[Path, tuple[int, ...]] = {}
        self.learned: dict[int, str] = {}  # the fingerprint, by index
        self.not_learned: set[str] = set()  # why keys may be missing
        self._too_regular: set[bytes] = set()
        self._files = [(path, read_secret_file) for path in files] + [(path, read_private_key) for path in keys]
        given = [part for number, value in enumerate(values, 1) for part in name_secret(f"secret {number}", value)]
        for path, read in self._files:
            self._has_changed(path)
            given += read(path)
        self._repeated = [secret.name for secret in given if not self._add(secret)]

    @property
    def matcher(self) -> Matcher:
        new = range(self._matched, len(self.secrets))
        self._matcher.add([pattern for index in new for pattern in patterns_of(index, self.secrets[index])])
        self._matched = len(self.secrets)
        return self._matcher

    def _has_changed(self, path: Path) -> bool:
        """Since the last call. A pipe can be read only once, and a file that does not exist yet not at all."""
        with contextlib.suppress(OSError):
            status = path.stat()
            version = (status.st_ino, status.st_size, status.st_ctime_ns) if path.is_file() else ()
            last, self._versions[path] = self._versions.get(path), version
            return version != last
        return False

    def read_key_logs(self) -> None:
        for path in self._key_logs:
            self._read_key_log(path)

    def _read_key_log(self, path: Path) -> None:
        if self._has_changed(path):
            secrets, malformed = read_key_log(path)
            for secret in secrets:
                if secret.value not in self._skipped:
                    self._has_new_in_logs = True
                    self._add(secret)
            if secrets:
                self._log_notes[path] = [f"{path}:{line} is not a line of a key log" for line in malformed[:3]]

    def skip_what_is_logged(self, skips: bool) -> None:
        """What a key log holds now is from earlier runs. One that is a pipe cannot grow, and is read for good."""
        self._skipped = set()
        for path in self._key_logs:
            if path.is_file():
                self._skipped.update(secret.value for secret in (read_key_log(path)[0] if skips else ()))
            else:
                self._read_key_log(path)

    def has_only_old_key_logs(self) -> bool:
        return bool(self._skipped) and not self._has_new_in_logs

    def redacted(self, data: bytes) -> str:
        for hit in self.matcher.hits_in(data):
            data = data[: hit.start] + b"*" * (hit.end - hit.start) + data[hit.end :]
        return data.decode(errors="backslashreplace")

    def read_changed_files(self) -> None:
        """A test may make a new key each time. A file that is gone, or half written, leaves the secrets as they are."""
        for path, read in self._files:
            if self._has_changed(path):
                try:
                    secrets = read(path)
                except InputError:
                    continue
                for secret in secrets:
                    self._add(replace(secret, name=f"{secret.name}, as rewritten"))

    def learn(self, name: str, value: bytes) -> int | None:
        """Gives the key's index, or None if it is not to be searched for."""
        if value not in self._indices:
            if len(value) < SHORTEST_PIECE or not is_varied(value):
                self._too_regular.add(value)
                return None
            if self._size + len(value) > MOST_BYTES:
                self.not_learned.add(f"the keys exceed the limit of {MOST_BYTES:,} bytes, so later ones were left out")
                return None
            self.learned[len(self.secrets)] = fingerprint(value)
            self._add(NamedSecret(f"{name}, {fingerprint(value)}", value))
        return self._indices[value]

    def require_key_logs(self) -> None:
        for path in self._key_logs:
            if path not in self._log_notes:
                fault = "it holds no TLS secret" if path.exists() else "there is no such file"
                raise InputError(f"{path}: {fault}; the program must write its key log there, as text")

    def notes(self) -> list[str]:
        notes = [f"{name} repeats an earlier secret, and is listed as that one" for name in self._repeated]
        notes += [note for each in self._log_notes.values() for note in each]
        for secret in self.secrets:
            if len(secret.value) < SHORTEST_PIECE or not is_varied(secret.value):
                notes.append(
                    f"{secret.name} is so short or so regular that it may match by chance, and counts only whole"
                )
        if self._too_regular:
            keys = counted(len(self._too_regular), "learned key")
            notes.append(f"left out, as too short or too regular to be told from chance: {keys}")
        if any(secret.kind == "TLS 1.2" for secret in self.secrets):
            notes.append("TLS 1.2 traffic keys were not searched for: a key log lacks the server's random value")
        return notes

    def _add(self, secret: NamedSecret) -> bool:
        """Gives False if the value is already in the set."""
        if secret.value in self._indices:
            return False
        self._size += len(secret.value)
        if self._size > MOST_BYTES:
            raise InputError(f"the secrets exceed the limit of {MOST_BYTES:,} bytes in all; search for fewer at a time")
        self._indices[secret.value] = len(self.secrets)
        self.secrets.append(secret)
        return True

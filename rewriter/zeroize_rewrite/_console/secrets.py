"""The options that say which secrets to look for, shared by the commands that search."""

import argparse
import contextlib
import os
import re
from pathlib import Path
from typing import NoReturn

from zeroize_rewrite._system.secrets import MAX_SECRET_BYTES, read_hex_secret

from .terminal import CommandParser

_ARGUMENTS_FIELD = 48  # of /proc/self/stat, counted from 1: where the arguments start, and then where they end


class SecretsParser(CommandParser):
    def error(self, message: str) -> NoReturn:
        """argparse quotes what it cannot place, and that may be a secret."""
        if message.startswith("unrecognized arguments"):
            message = "some arguments are not understood; put a command after --, and a secret with spaces in quotes"
        super().error(re.sub(r"(?<=value): .*|(?<=explicit argument) .*|=\S*", "", message))


def add_secrets(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    secrets = parser.add_argument_group("what to look for (each may be repeated)")
    for flag, name, value, text in (
        ("--secret", "secrets", "HEX", "a value in hexadecimal; @FILE reads the digits from a file"),
        ("--secret-file", "secret_files", "FILE", "a value as raw bytes, or as text: a password, hex or base64"),
        ("--key", "keys", "FILE", "a private key in PEM, DER, PKCS#12, OpenSSH or JWK form"),
        ("--keylog", "keylogs", "FILE", "an SSLKEYLOGFILE, read at the time of the search"),
    ):
        secrets.add_argument(flag, dest=name, action="append", default=[], metavar=value, help=text)
    secrets.add_argument("--learn", action="store_true", help="the keys that the command gives to a known library")
    return secrets


def read_secrets(arguments: argparse.Namespace) -> list[bytes]:
    """The values of --secret. Call it first: it also takes them out of this process's command line."""
    _hide_own_arguments(arguments.secrets)
    return [read_hex_secret(text, number, MAX_SECRET_BYTES) for number, text in enumerate(arguments.secrets, 1)]


def secret_paths(arguments: argparse.Namespace) -> list[Path]:
    digits = [text[1:] for text in arguments.secrets if text.startswith("@")]
    return [*map(Path, [*digits, *arguments.secret_files, *arguments.keys, *arguments.keylogs])]


def _hide_own_arguments(secrets: list[str]) -> None:
    """A process that lists the others, as ps does, would read the secrets from /proc into its own memory."""
    fields = ["pid", "name", *Path("/proc/self/stat").read_text(errors="replace").rpartition(")")[2].split()]
    start, end = map(int, fields[_ARGUMENTS_FIELD - 1 :][:2])
    with contextlib.suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        words = os.pread(memory.fileno(), end - start, start)
        for secret in (os.fsencode(text) for text in secrets if not text.startswith("@")):
            words = words.replace(secret + b"\0", b"*" * len(secret) + b"\0")
        os.pwrite(memory.fileno(), words, start)

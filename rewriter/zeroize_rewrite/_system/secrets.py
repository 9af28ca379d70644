"""Secrets as users give them. No message here may quote one."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from zeroize_rewrite._errors import InputError

from .private_keys import NamedSecret, private_parts
from .spellings import as_text, content_lines, from_hex, is_word_dump, spelled_by, spelled_within

MIN_SECRET_BYTES, MAX_SECRET_BYTES = 4, 64 << 10
KEY_SIZES = (16, 24, 32, 48, 64)
_LONGEST_KEY_FILE, _LONGEST_KEY_LOG = 1 << 20, 4 << 20
_CHARACTERS_PER_BYTE = 16  # room for prefixes, separators and indentation
_KEY_LOG_LINE = re.compile(r"([A-Z][A-Z0-9_]{0,63})\s+[0-9a-fA-F]+\s+((?:[0-9a-fA-F]{2}){16,})")
_PUBLIC_LABELS = ("ECH_CONFIG",)  # RFC 9850
_PUBLIC_KEY = re.compile(r"-----BEGIN [A-Z0-9 ]*(CERTIFICATE|PUBLIC KEY)|^(ssh|ecdsa)-\S+ AAAA", re.MULTILINE)
_SETTING = re.compile(r"""(?:(?:export +)?["']?[\w.-]+["']? *(?:=|: ) *)?(["']?)(.+?)\1[,;]?""")
_MOST_LINES = 32  # a longer text is a document, not a list of passwords
_SHORTEST_LINE = 8  # bytes; a shorter line among others is more likely a word of the file's syntax
_WORD_DUMP = "is a dump of words, which hides the order of the bytes; save it with `xxd -p`"


def read_hex_secret(text: str, number: int, longest: int) -> bytes:
    most = _CHARACTERS_PER_BYTE * longest
    if text.startswith("@"):
        try:
            with open(text[1:], "rb") as file:
                content = file.read(most + 1)
        except OSError as error:
            raise InputError(f"secret {number}: cannot read its file: {error.strerror}") from None
        text = as_text(content)
    else:
        content = text.encode(errors="replace")
    if len(content) > most:
        raise InputError(f"secret {number} is longer than the limit of {longest:,} bytes")
    lines = content_lines(text)
    if is_word_dump(lines):
        raise InputError(f"secret {number} {_WORD_DUMP}")
    if (value := from_hex(lines)) is None:
        raise InputError(f"secret {number} is not pairs of hexadecimal digits")
    return value


def name_secret(name: str, value: bytes) -> list[NamedSecret]:
    """The value; or, if it is a private key with its public half, only the private parts."""
    if not isinstance(value, bytes) or not MIN_SECRET_BYTES <= len(value) <= MAX_SECRET_BYTES:
        raise InputError(f"{name} must be from {MIN_SECRET_BYTES} to {MAX_SECRET_BYTES:,} bytes")
    if len(value) - value.count(0) < MIN_SECRET_BYTES or set(value) == {0xFF}:
        raise InputError(f"{name} looks like wiped or unused memory; use a random one")
    with contextlib.suppress(InputError):
        if parts := private_parts(name, value):
            return parts
    return [NamedSecret(name, value)]


def read_secret_file(path: Path) -> list[NamedSecret]:
    """Raw bytes, a private key, or a text. Where a text can be read in several ways, each reading is a secret."""
    name, content = str(path), _read(path, _LONGEST_KEY_FILE)
    if parts := private_parts(name, content):
        return parts
    if (text := _text_of(content)) is None:
        return name_secret(name, content)
    if logged := _key_log(path, text)[0]:
        return logged
    if _PUBLIC_KEY.search(text):
        raise InputError(f"{path}: it holds a public key or a certificate, and no private key")
    if is_word_dump(lines := content_lines(text)):
        raise InputError(f"{path}: it {_WORD_DUMP}")
    readings: dict[bytes, str] = {}
    for label, value in _readings(text, lines):
        readings.setdefault(value, label)
    (first, label), *others = readings.items()
    secrets = name_secret(name + label, first)
    for value, label in others:
        with contextlib.suppress(InputError):  # such as a run of zeros
            secrets += name_secret(name + label, value)
    return secrets


def _text_of(content: bytes) -> str | None:
    """None for raw bytes. Those may pass for UTF-16 by chance, but not with a zero in every other byte or a mark."""
    text = as_text(content)
    if "\ufffd" in text and re.fullmatch(rb"[\t\r\n -~\xa0-\xff]+\n", content) and _is_mostly_ascii(text):
        return content.decode("latin-1")
    is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff")) or 4 * content.count(0) >= len(content)
    if "\ufffd" in text or not (is_wide or text.encode() in content):
        return None
    return text if re.fullmatch(r"\s*[^\0-\x20][^\0-\x08\x0e-\x1f]*", text) and content_lines(text) else None


def _is_mostly_ascii(text: str) -> bool:
    return 4 * text.count("\ufffd") <= len(text)


def _readings(text: str, lines: list[str]) -> Iterator[tuple[str, bytes]]:
    """What each is called after the file's name, and its value."""
    whole = spelled_by(lines)
    if not whole or len(lines) == 1:
        yield "", (lines[0] if len(lines) == 1 else text.strip()).encode()
    if whole:
        yield ", decoded", whole
    if len(lines) <= _MOST_LINES:
        for number, line in enumerate(lines, 1):
            place = "" if len(lines) == 1 else f", entry {number}"
            if whole:  # the lines may also be one key each
                if (value := from_hex([line])) and len(value) in KEY_SIZES:
                    yield f"{place}, decoded", value
            elif (setting := _SETTING.fullmatch(line)) and len(setting[2]) >= _SHORTEST_LINE:
                yield f"{place}, value", setting[2].encode()
    if not whole:
        for number, value in enumerate(spelled_within("\n".join(lines)), 1):
            yield ", decoded" if number == 1 else f", decoded {number}", value


def read_private_key(path: Path) -> list[NamedSecret]:
    if parts := private_parts(str(path), _read(path, _LONGEST_KEY_FILE)):
        return parts
    raise InputError(f"{path}: it holds no private key in PEM, DER, PKCS#12, OpenSSH or JWK form")


def read_key_log(path: Path) -> tuple[list[NamedSecret], list[int]]:
    """The secrets of an SSLKEYLOGFILE (RFC 9850), and the numbers of the lines that are not in its format."""
    return _key_log(path, as_text(_read(path, _LONGEST_KEY_LOG)))


def _key_log(path: Path, text: str) -> tuple[list[NamedSecret], list[int]]:
    secrets, malformed = [], []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if entry := _KEY_LOG_LINE.fullmatch(line):
            label, value = entry[1], bytes.fromhex(entry[2])
            name = f"{path}:{number} {label}"
            if label in ("CLIENT_RANDOM", "RSA"):
                secrets.append(NamedSecret(name, value, "TLS 1.2"))
            elif label not in _PUBLIC_LABELS:
                secrets.append(NamedSecret(name, value, "TLS 1.3" if "TRAFFIC" in label else "bytes"))
        elif line and not line.startswith("#"):
            malformed.append(number)
    return secrets, malformed


def _read(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(most + 1)
    except OSError as error:
        # Someone may have typed the secret where its file's name belongs.
        shown = "a file named like a hexadecimal secret" if re.fullmatch(r"[0-9a-fA-Fx: ]{8,}", str(path)) else path
        raise InputError(f"{shown}: cannot read it: {error.strerror}") from None
    if len(content) > most:
        raise InputError(f"{path}: it is longer than the limit of {most:,} bytes")
    return content

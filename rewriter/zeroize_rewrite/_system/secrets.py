"""Secrets as users give them. No message here may quote one."""

import base64
import binascii
import codecs
import contextlib
import hashlib
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from zeroize_rewrite._errors import InputError

MIN_SECRET_BYTES, MAX_SECRET_BYTES = 4, 64 << 10
_LONGEST_KEY_FILE, _LONGEST_KEY_LOG = 1 << 20, 4 << 20
_CHARACTERS_PER_BYTE = 16  # room for prefixes, separators and indentation
_HEX_DECORATION = re.compile(r"\b0[xX]|\\x|[:,\s]")
_PEM_KEY = re.compile(rb"-----BEGIN ([A-Z0-9 ]*)PRIVATE KEY-----.*?-----END \1PRIVATE KEY-----", re.DOTALL)
_KEY_LOG_LINE = re.compile(r"([A-Z][A-Z0-9_]{0,63})\s+[0-9a-fA-F]+\s+((?:[0-9a-fA-F]{2}){16,})")
_RSA_NUMBERS = {
    "d": "private exponent",
    "p": "prime p",
    "q": "prime q",
    "dmp1": "exponent d mod p-1",
    "dmq1": "exponent d mod q-1",
    "iqmp": "coefficient",
}
_ED25519_SEED = 32
_SHORTEST_ENCODED = 16  # bytes; a shorter word may be hex or base64 by accident


@dataclass(frozen=True, repr=False)
class NamedSecret:
    """A value to search for. Its name says where it came from, and is safe to show."""

    name: str
    value: bytes
    kind: Literal["bytes", "number", "TLS 1.3", "TLS 1.2"] = "bytes"


def read_hex_secret(text: str, number: int, longest: int) -> bytes:
    most = _CHARACTERS_PER_BYTE * longest
    try:
        if text.startswith("@"):
            with open(text[1:], encoding="utf-8-sig") as file:
                text = file.read(most + 1)
        if len(text) > most:
            raise InputError(f"secret {number} is longer than the limit of {longest:,} bytes")
        return bytes.fromhex(_HEX_DECORATION.sub(" ", text))
    except OSError as error:
        raise InputError(f"secret {number}: cannot read its file: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"secret {number}: its file is not hexadecimal text in ASCII or UTF-8") from None
    except ValueError:
        raise InputError(f"secret {number} is not pairs of hexadecimal digits") from None


def name_secret(name: str, value: bytes) -> list[NamedSecret]:
    """The value; or, if it is a private key with its public half, only the private parts."""
    if not isinstance(value, bytes) or not MIN_SECRET_BYTES <= len(value) <= MAX_SECRET_BYTES:
        raise InputError(f"{name} must be from {MIN_SECRET_BYTES} to {MAX_SECRET_BYTES:,} bytes")
    if len(value) - value.count(0) < MIN_SECRET_BYTES or set(value) == {0xFF}:
        raise InputError(f"{name} looks like wiped or unused memory; use a random one")
    with contextlib.suppress(InputError):
        return _private_parts(name, value)
    if len(value) == 2 * _ED25519_SEED:  # NaCl and OpenSSH keep the public key after the seed
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        key = Ed25519PrivateKey.from_private_bytes(value[:_ED25519_SEED])
        if key.public_key().public_bytes_raw() == value[_ED25519_SEED:]:
            return _parts_of(name, key)
    return [NamedSecret(name, value)]


def read_secret_file(path: Path) -> list[NamedSecret]:
    """Raw bytes. A line of text loses the space around it, and if it is hex or base64 it stands for those bytes too."""
    content = _read(path, MAX_SECRET_BYTES)
    line = re.fullmatch(rb"[^\0-\x08\n-\x1f]+", content.removeprefix(codecs.BOM_UTF8).strip())
    if line is None or "\ufffd" in line[0].decode(errors="replace"):
        return name_secret(str(path), content)
    secrets = name_secret(str(path), line[0])
    for decode in (binascii.unhexlify, lambda text: base64.b64decode(text, validate=True)):
        with contextlib.suppress(binascii.Error):
            if len(decoded := decode(line[0])) >= _SHORTEST_ENCODED:
                secrets += name_secret(f"{path}, decoded", decoded)
            break
    return secrets


def read_private_key(path: Path) -> list[NamedSecret]:
    return _private_parts(str(path), _read(path, _LONGEST_KEY_FILE))


def read_key_log(path: Path) -> tuple[list[NamedSecret], list[int]]:
    """The secrets of an SSLKEYLOGFILE (RFC 9850), and the numbers of the lines that are not in its format."""
    secrets, malformed = [], []
    for number, line in enumerate(_read(path, _LONGEST_KEY_LOG).decode("utf-8-sig", "replace").splitlines(), 1):
        if entry := _KEY_LOG_LINE.fullmatch(line.strip()):
            label, value = entry[1], bytes.fromhex(entry[2])
            name = f"{path}:{number} {label}"
            if label in ("CLIENT_RANDOM", "RSA"):
                secrets.append(NamedSecret(name, value, "TLS 1.2"))
            else:
                secrets.append(NamedSecret(name, value, "TLS 1.3" if "TRAFFIC" in label else "bytes"))
        elif line.strip() and not line.lstrip().startswith("#"):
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


def _private_parts(name: str, content: bytes) -> list[NamedSecret]:
    blocks = [block[0] for block in _PEM_KEY.finditer(content)] or [content]
    names = [name] if len(blocks) == 1 else [f"{name}, key {number}" for number in range(1, len(blocks) + 1)]
    with warnings.catch_warnings(action="ignore"):  # that a kind of key is old is beside the point here
        return [
            part for each, block in zip(names, blocks, strict=True) for part in _parts_of(each, _load_key(each, block))
        ]


def _load_key(name: str, block: bytes) -> Any:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization

    try:
        if not block.startswith(b"-----"):
            return serialization.load_der_private_key(block, None, unsafe_skip_rsa_key_validation=True)
        block = b"\n".join(line.strip() for line in block.splitlines())  # as pasted from a configuration file
        if block.startswith(b"-----BEGIN OPENSSH"):
            return serialization.load_ssh_private_key(block + b"\n", None)
        return serialization.load_pem_private_key(block, None, unsafe_skip_rsa_key_validation=True)
    except TypeError:
        raise InputError(f"{name}: the key is encrypted; give it as --key <(openssl pkey -in FILE)") from None
    except UnsupportedAlgorithm:
        raise InputError(f"{name}: this kind of key is not supported; give its private value with --secret") from None
    except ValueError:
        raise InputError(f"{name}: it holds no private key in PEM (as ASCII or UTF-8), DER or OpenSSH form") from None


def _parts_of(name: str, key: Any) -> list[NamedSecret]:
    from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa

    if hasattr(key, "private_bytes_raw"):
        seed = key.private_bytes_raw()
        parts = {"private key": seed}
        # EdDSA signs with a hash of the seed, which is as good as the seed (RFC 8032).
        if isinstance(key, ed25519.Ed25519PrivateKey):
            parts["expanded key"] = hashlib.sha512(seed).digest()
        elif isinstance(key, ed448.Ed448PrivateKey):
            parts["expanded key"] = hashlib.shake_256(seed).digest(2 * len(seed))
        return [NamedSecret(f"{name}: {part}", value) for part, value in parts.items()]
    if isinstance(key, rsa.RSAPrivateKey):
        fields = _RSA_NUMBERS
    elif isinstance(key, ec.EllipticCurvePrivateKey):
        fields = {"private_value": "private scalar"}
    else:
        fields = {"x": "private exponent"}  # DSA and Diffie-Hellman
    numbers = {part: getattr(key.private_numbers(), field) for field, part in fields.items()}
    return [
        NamedSecret(f"{name}: {part}", number.to_bytes((number.bit_length() + 7) // 8), "number")
        for part, number in numbers.items()
    ]

"""The private parts of a key in PEM, DER, PKCS#12, OpenSSH or JSON form. No message here may quote one."""

import contextlib
import hashlib
import json
import re
import warnings
from dataclasses import dataclass
from typing import Any, Literal

from zeroize_rewrite._errors import InputError

from .spellings import as_text, from_base64

_PEM_KEY = re.compile(r"-----BEGIN ([A-Z0-9 ]*)PRIVATE KEY-----(.*?)-----END \1PRIVATE KEY-----", re.DOTALL)
_PKCS12 = re.compile(rb"\x30(?:\x80|\x81.|\x82..)\x02\x01\x03\x30", re.DOTALL)  # a sequence that starts with version 3
_RSA_NUMBERS = {
    "d": "private exponent",
    "p": "prime p",
    "q": "prime q",
    "dmp1": "exponent d mod p-1",
    "dmq1": "exponent d mod q-1",
    "iqmp": "coefficient",
}
_ED25519_SEED = 32
_JSON_RSA_NUMBERS = dict(zip(("d", "p", "q", "dp", "dq", "qi"), _RSA_NUMBERS.values(), strict=True))  # RFC 7518
_ENCRYPTED = "the key is encrypted"


@dataclass(frozen=True, repr=False)
class NamedSecret:
    """A value to search for. Its name says where it came from, and is safe to show."""

    name: str
    value: bytes
    kind: Literal["bytes", "number", "TLS 1.3", "TLS 1.2"] = "bytes"


def private_parts(name: str, content: bytes) -> list[NamedSecret]:
    """Empty if the content is no private key. Raises for one that cannot be read."""
    text = as_text(content)
    with warnings.catch_warnings(action="ignore"):  # that a kind of key is old is beside the point here
        if blocks := _PEM_KEY.findall(text):
            return [part for each, block in _numbered(name, blocks) for part in _of_pem(each, *block)]
        if keys := _json_keys(name, text):
            return _of_json_keys(name, keys)
        return _of_der(name, content) or _of_seed_and_public_key(name, content)


def _numbered(name: str, keys: list[Any]) -> list[tuple[str, Any]]:
    return [(name if len(keys) == 1 else f"{name}, key {number}", key) for number, key in enumerate(keys, 1)]


def _of_pem(name: str, kind: str, body: str) -> list[NamedSecret]:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization

    # As pasted from a configuration file, or from a string in JSON.
    lines = [line.strip() for line in re.sub(r"(\\r)?\\n", "\n", body).splitlines()]
    if ":" not in body:  # only the headers of an encrypted key need a blank line
        lines = " ".join(lines).split()
    block = "\n".join([f"-----BEGIN {kind}PRIVATE KEY-----", *lines, f"-----END {kind}PRIVATE KEY-----\n"]).encode()
    try:
        if kind == "OPENSSH ":
            return _parts_of(name, serialization.load_ssh_private_key(block, None))
        return _parts_of(name, serialization.load_pem_private_key(block, None, unsafe_skip_rsa_key_validation=True))
    except (TypeError, ValueError) as error:
        if kind == "OPENSSH " and "password" in str(error).lower():
            advice = "copy it, and take the passphrase off the copy with `ssh-keygen -p -N '' -f COPY`"
            raise InputError(f"{name}: {_ENCRYPTED}; {advice}") from None
        if isinstance(error, TypeError) or "ENCRYPTED" in kind + body:
            raise InputError(f"{name}: {_ENCRYPTED}; give it as --key <(openssl pkey -in FILE)") from None
        raise InputError(f"{name}: the private key in it is damaged or cut short") from None
    except UnsupportedAlgorithm:
        raise _unsupported(name) from None


def _of_der(name: str, content: bytes) -> list[NamedSecret]:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import load_der_private_key, pkcs12

    try:
        if _PKCS12.match(content):
            key = pkcs12.load_key_and_certificates(content, None)[0]
            return _parts_of(name, key) if key else []
        return _parts_of(name, load_der_private_key(content, None, unsafe_skip_rsa_key_validation=True))
    except TypeError:
        raise InputError(f"{name}: {_ENCRYPTED}; give it as --key <(openssl pkey -in FILE)") from None
    except UnsupportedAlgorithm:
        raise _unsupported(name) from None
    except ValueError:
        if _PKCS12.match(content):
            raise InputError(f"{name}: {_ENCRYPTED}; give it as --key <(openssl pkcs12 -nodes -in FILE)") from None
        return []


def _unsupported(name: str) -> InputError:
    return InputError(f"{name}: this kind of key is not supported; give its private value with --secret")


def _of_seed_and_public_key(name: str, content: bytes) -> list[NamedSecret]:
    """NaCl and OpenSSH keep Ed25519's public key after the seed."""
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    if len(content) != 2 * _ED25519_SEED:
        return []
    key = Ed25519PrivateKey.from_private_bytes(content[:_ED25519_SEED])
    return _parts_of(name, key) if key.public_key().public_bytes_raw() == content[_ED25519_SEED:] else []


def _json_keys(name: str, text: str) -> list[dict[str, Any]]:
    """Each JSON Web Key (RFC 7517), whether alone, in a set or deeper in a document."""
    objects: list[dict[str, Any]] = []
    if '"kty"' in text:
        try:
            json.loads(text, object_hook=objects.append)
        except (ValueError, RecursionError) as error:
            line = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise InputError(f"{name}: it looks like a JSON Web Key, but is not valid JSON{line}") from None
    return [each for each in objects if "kty" in each]


def _of_json_keys(name: str, keys: list[dict[str, Any]]) -> list[NamedSecret]:
    if parts := [part for each, key in _numbered(name, keys) for part in _of_json_key(each, key)]:
        return parts
    raise InputError(f"{name}: this JSON Web Key has no private part")


def _of_json_key(name: str, key: dict[str, Any]) -> list[NamedSecret]:
    from cryptography.hazmat.primitives.asymmetric import ed448, ed25519

    def member(field: str) -> bytes:
        if isinstance(key[field], str) and (value := from_base64(key[field])):
            return value
        raise InputError(f"{name}: the member {field} of this JSON Web Key is not base64url")

    if key["kty"] in ("RSA", "EC"):
        numbers = _JSON_RSA_NUMBERS if key["kty"] == "RSA" else {"d": "private scalar"}
        return [NamedSecret(f"{name}: {part}", member(f), "number") for f, part in numbers.items() if f in key]
    if "d" in key and key.get("crv") in ("Ed25519", "Ed448"):
        with contextlib.suppress(ValueError):
            kind = ed25519.Ed25519PrivateKey if key["crv"] == "Ed25519" else ed448.Ed448PrivateKey
            return _parts_of(name, kind.from_private_bytes(member("d")))
    fields = {"d": "private key", "priv": "private key", "k": "key"}
    return [NamedSecret(f"{name}: {part}", member(field)) for field, part in fields.items() if field in key]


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

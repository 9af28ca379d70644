"""Secrets as people save them: each gives the key, or a message that names the cause."""

import base64
import json
import random

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa
from cryptography.hazmat.primitives.serialization import pkcs12
from support.building import need, tool
from zeroize_rewrite import InputError
from zeroize_rewrite._system.secrets import read_hex_secret, read_key_log, read_private_key, read_secret_file

KEY = b"\xfb\xff\xbe\x05" + random.Random(8).randbytes(60)
HEX, BASE64 = KEY.hex(), base64.b64encode(KEY).decode()
PEM, FORMATS = serialization.Encoding.PEM, serialization.PrivateFormat
SIGNER = ed25519.Ed25519PrivateKey.from_private_bytes(KEY[:32])
LOCKED = serialization.BestAvailableEncryption(b"phrase")
TEXTS = {
    "0x": f"0x{HEX}\n",
    "colons": KEY.hex(":"),
    "dashes": KEY.hex("-").upper(),
    "comments": f"# test key\n\n{HEX}\n// end\n",
    "wrapped within a byte": f"{HEX[:75]}\n{HEX[75:]}\n",
    "wrapped base64": base64.encodebytes(KEY).decode(),
    "base64url": base64.urlsafe_b64encode(KEY).decode().rstrip("="),
    "armour": f"-----BEGIN Static key V1-----\n{HEX[:64]}\n{HEX[64:]}\n-----END Static key V1-----\n",
    "one key a line": f"{HEX}\n{KEY[::-1].hex()}\n",
    "variable": f"export KEY='{BASE64}'\n",
    "settings": f"[service]\nport = 1\nkey = {HEX}\n",
    "json": json.dumps({"id": 7, "key": BASE64}, indent=1).replace("/", "\\/"),
    "C": "unsigned char key[] = {\n" + ",\n".join(map(hex, KEY)) + "\n};\n",
    "Java": str([byte - 256 * (byte > 127) for byte in KEY]),
    "Python": repr(KEY),
}


def values(tmp_path, content, read=read_secret_file):
    (tmp_path / "secret").write_bytes(content)
    return [secret.value for secret in read(tmp_path / "secret")]


def url(value):
    return base64.urlsafe_b64encode(value).decode().rstrip("=")


@pytest.mark.parametrize("spelling", TEXTS)
@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_key_as_text(tmp_path, spelling, encoding):
    assert KEY in values(tmp_path, TEXTS[spelling].replace("\n", "\r\n").encode(encoding))


@pytest.mark.parametrize("command", ["xxd", "xxd -p", "xxd -g1 -u", "od -An -tx1", "od -tx1", "od -Ax -tx1z"])
def test_a_key_from_a_dumping_tool(tmp_path, command):
    need(command.split()[0])
    for key in (KEY, KEY[:24]):
        (tmp_path / "raw").write_bytes(key)
        assert key in values(tmp_path, tool(*command.split(), tmp_path / "raw").encode())
        assert read_hex_secret(f"@{tmp_path}/secret", 1, 64) == key


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_a_password_in_any_encoding(tmp_path, encoding):
    assert values(tmp_path, "#1 in K\u00f6ln, by far\r\n".encode(encoding)) == ["#1 in K\u00f6ln, by far".encode()]
    assert b"tr0ub4dor&3" in values(tmp_path, '# the account\nPASSWORD="tr0ub4dor&3"\n'.encode(encoding))


def test_raw_bytes_are_not_taken_for_text(tmp_path):
    generator = random.Random(9)
    for start in (b"", b"\0", b"a\0", b" "):
        for key in (start + generator.randbytes(16) for _ in range(100)):
            assert values(tmp_path, key) == [key]


@pytest.mark.parametrize("read", [read_secret_file, read_private_key])
def test_a_private_key_in_other_containers(tmp_path, read):
    pem = SIGNER.private_bytes(PEM, FORMATS.PKCS8, serialization.NoEncryption()).decode()
    jwk = {"kty": "OKP", "crv": "Ed25519", "d": url(KEY[:32]), "x": url(SIGNER.public_key().public_bytes_raw())}
    expected = values(tmp_path, pem.encode(), read)
    assert len(expected) == 2
    for content in (
        pem.encode("utf-16"),
        pem.replace("\n", " ").encode(),
        json.dumps({"private_key": pem}).encode(),
        json.dumps(jwk).encode("utf-16"),
        json.dumps({"keys": [{"kty": "RSA", "n": "AQAB"}, jwk]}).encode(),
        pkcs12.serialize_key_and_certificates(b"", SIGNER, None, None, serialization.NoEncryption()),
    ):
        assert values(tmp_path, content, read) == expected
    assert values(tmp_path, json.dumps({"kty": "oct", "k": url(KEY)}).encode(), read) == [KEY]
    prime = rsa.generate_private_key(65537, 1024).private_numbers().p.to_bytes(64)
    assert values(tmp_path, json.dumps({"kty": "RSA", "n": url(KEY), "p": url(prime)}).encode(), read) == [prime]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SIGNER.private_bytes(PEM, FORMATS.PKCS8, LOCKED), "encrypted.*openssl pkey"),
        (SIGNER.private_bytes(serialization.Encoding.DER, FORMATS.PKCS8, LOCKED), "encrypted.*openssl pkey"),
        (pkcs12.serialize_key_and_certificates(b"", SIGNER, None, None, LOCKED), "encrypted.*openssl pkcs12"),
        (SIGNER.public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo), "public key"),
        (b'{"kty": "EC", "x": "AAAA"}', "no private part"),
        (b'{"kty": "EC", "d": 5}', "not base64url"),
        (b'{"kty": "oct",\n"k": "AAAA",}', "not valid JSON at line 2"),
        (b"-----BEGIN PRIVATE KEY-----\nMC4CAQAw\n-----END PRIVATE KEY-----\n", "damaged"),
        (b"0000000 fffb 05be 1234 5678\n0000008\n", "dump of words"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_searched_for_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        values(tmp_path, content)


def test_an_encrypted_openssh_key_gets_advice_that_works(tmp_path):
    need("ssh-keygen")
    tool("ssh-keygen", "-q", "-a1", "-t", "ed25519", "-N", "a phrase", "-f", tmp_path / "id")
    with pytest.raises(InputError, match="ssh-keygen -p"):
        read_private_key(tmp_path / "id")
    tool("ssh-keygen", "-p", "-N", "", "-P", "a phrase", "-f", tmp_path / "id")
    assert len(read_private_key(tmp_path / "id")) == 2


def test_only_the_secrets_of_a_key_log_count(tmp_path):
    log = f"ECH_CONFIG {'ab' * 32} {KEY[::-1].hex()}\nECH_SECRET {'ab' * 32} {HEX}\n".encode("utf-16")
    assert values(tmp_path, log) == values(tmp_path, log, lambda path: read_key_log(path)[0]) == [KEY]

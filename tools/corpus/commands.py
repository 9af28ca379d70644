"""Real programs driven as their users drive them."""

import re
import sys

from tools.corpus.trial import PASSED, Results, SuiteTrial
from tools.fetch import debian_source

MESSAGE = bytes(range(32))
ED25519_KEY = bytes.fromhex("302e020100300506032b657004220420") + bytes(range(32))  # PKCS#8
HEX_KEY, HEX_IV = bytes(range(32)).hex(), bytes(range(16)).hex()


def openssl(trial: SuiteTrial) -> Results:
    program = trial.stock.root / "usr/bin/openssl"
    (trial.scratch / "message").write_bytes(MESSAGE)
    (trial.scratch / "fixed.der").write_bytes(ED25519_KEY)

    checked = []
    for key, parameters in {
        "rsa": "RSA",
        "p256": "EC -pkeyopt group:P-256",
        "p384": "EC -pkeyopt group:P-384",
        "ed448": "ED448",
    }.items():
        checked += [
            f"genpkey -algorithm {parameters} -out {key}",
            f"pkeyutl -sign -rawin -inkey {key} -in message -out {key}.sig",
            f"pkeyutl -verify -rawin -inkey {key} -in message -sigfile {key}.sig",
        ]
    # Each job runs on a 32 KiB fibre from the heap.
    checked += [
        f"speed -async_jobs 2 -seconds 1 {algorithm}"
        for algorithm in ("-bytes 1024 -evp aes-256-gcm", "rsa2048", "ecdsap256", "ecdhx25519")
    ]
    compared = [
        "pkeyutl -sign -rawin -inkey fixed.der -keyform DER -in message -out result",
        f"enc -chacha20 -K {HEX_KEY} -iv {HEX_IV} -in message -out result",
        f"enc -aes-256-cbc -K {HEX_KEY} -iv {HEX_IV} -in message -out result",
        "kdf -keylen 32 -kdfopt pass:p -kdfopt salt:s -kdfopt n:1024 -kdfopt r:8 -kdfopt p:1 -out result SCRYPT",
    ]
    results = {line: trial.run(program, *line.split()) for line in checked}
    return results | {line: trial.produce("result", program, *line.split()) for line in compared}


def botan(trial: SuiteTrial) -> Results:
    source = debian_source("botan")
    script = source / "src/scripts/test_cli.py"
    names = re.findall(r"^ {8}(cli_\w+),$", script.read_text(), re.M)
    # The first four listen on every interface; the other two test the machine's set-up.
    left_out = (
        "cli_roughtime_tests",
        "cli_tls_http_server_tests",
        "cli_tls_proxy_tests",
        "cli_tls_socket_tests",
        "cli_config_tests",
        "cli_trust_root_tests",
    )
    command = (sys.executable, script, "--threads=1", trial.stock.root / "usr/bin/botan")
    return {name: trial.run(*command, f"^{name}$", cwd=source) for name in names if name not in left_out}


def pkcs11_tool(trial: SuiteTrial) -> Results:
    (trial.scratch / "tokens").mkdir()
    (trial.scratch / "softhsm2.conf").write_text(f"directories.tokendir = {trial.scratch / 'tokens'}\n")
    (trial.scratch / "message").write_bytes(MESSAGE)
    env = {"SOFTHSM2_CONF": str(trial.scratch / "softhsm2.conf")}
    tool = (trial.stock.root / "usr/bin/pkcs11-tool", "--module", trial.library.files[0])

    user = "--login --pin 1234"
    checked = ["--init-token --label corpus --so-pin 5678", "--init-pin --login --so-pin 5678 --pin 1234"]
    checked.append(f"{user} --test")  # before there is an RSA key: SoftHSM lacks the OAEP variant that it would try
    for key, kind, mechanism in (("01", "rsa:2048", "SHA256-RSA-PKCS"), ("02", "EC:prime256v1", "ECDSA")):
        signing = f"{user} --id {key} --mechanism {mechanism} --input-file message"
        checked += [
            f"{user} --keypairgen --key-type {kind} --id {key}",
            f"{signing} --sign --output-file {key}.sig",
            f"{signing} --verify --signature-file {key}.sig",
        ]
    checked += [f"{user} --write-object message --type secrkey --key-type AES:32 --id 03"]
    compared = [
        "--hash --mechanism SHA256 --input-file message --output-file result",
        f"{user} --encrypt --id 03 --mechanism AES-CBC --iv {HEX_IV} --input-file message --output-file result",
    ]
    results = {line: trial.run(*tool, *line.split(), env=env) for line in checked}
    # The tool exits 0 whatever it makes of a signature.
    results["signatures"] = PASSED if trial.log.read_text().count("Signature is valid") == 2 else "invalid"
    return results | {line: trial.produce("result", *tool, *line.split(), env=env) for line in compared}

"""python -m tools.liboqs: its own known-answer tests under `app`, and a search for each KEM's shared secret."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from zeroize_rewrite import search
from zeroize_rewrite._reports.app import read_record

from tools.cache import cached, fingerprint, run
from tools.fetch import crate_source

# By their names in the tests, with those in the build. The others take a quarter of an hour to compile.
_KEMS = {
    "ML-KEM-512": "ml_kem_512",
    "ML-KEM-768": "ml_kem_768",
    "ML-KEM-1024": "ml_kem_1024",
    "Kyber768": "kyber_768",
    "BIKE-L1": "bike_l1",
    "sntrup761": "ntruprime_sntrup761",
    "FrodoKEM-640-AES": "frodokem_640_aes",
    "FrodoKEM-640-SHAKE": "frodokem_640_shake",
}
_SIGNATURES = {"ML-DSA-65": "ml_dsa_65", "Falcon-512": "falcon_512"}
_EXCHANGE = Path(__file__).with_name("exchange.c")


def _build(source: Path) -> Path:
    """With its own AES and SHA-3 and every processor's code, so that no library with a profile takes part."""
    chosen = [*(f"KEM_{name}" for name in _KEMS.values()), *(f"SIG_{name}" for name in _SIGNATURES.values())]
    settings = ["BUILD_SHARED_LIBS=ON", "OQS_USE_OPENSSL=OFF", "OQS_DIST_BUILD=ON", "CMAKE_BUILD_TYPE=Release"]
    settings.append(f"OQS_MINIMAL_BUILD={';'.join(chosen)}")

    def fill(folder: Path) -> None:
        run("cmake", "-GNinja", *(f"-D{setting}" for setting in settings), source, cwd=folder)
        run("ninja", "-j2", "kat_kem", "kat_sig", cwd=folder)

    return cached(f"liboqs/{fingerprint(settings)}", fill)


def main() -> int:
    source = crate_source("oqs-sys", "0.11.0") / "liboqs"
    build = _build(source)
    with tempfile.TemporaryDirectory() as folder:
        exchange, app = Path(folder, "exchange"), Path(folder, "app")
        linking = f"-L{build}/lib", f"-Wl,-rpath,{build}/lib", "-loqs"
        run("gcc", "-O2", f"-I{build}/include", _EXCHANGE, *linking, "-o", exchange)
        has_failed = subprocess.call([sys.executable, "-m", "zeroize_rewrite", "app", exchange, "-o", app]) != 0
        print("| algorithm | known answer under `run` | search, stock | search under `run` |\n|---|---|---|---|")
        for kind, names in (("kem", _KEMS), ("sig", _SIGNATURES)):
            answers = json.loads((source / "tests/KATs" / kind / "kats.json").read_text())
            for name in names:
                is_right = _answer(app, build / f"tests/kat_{kind}", name) == answers[name]["single"]
                finds = ["", ""]
                if kind == "kem":
                    secret = bytes.fromhex(run(exchange, name, "show"))
                    commands = (exchange, name), (app / "run", exchange, name)
                    before, after = (search(command=each, secrets=[secret], origins=False) for each in commands)
                    has_failed |= after.verdict != "nothing found"
                    finds = [before.verdict, after.verdict]
                has_failed |= not is_right
                print(f"| {name} | {'right' if is_right else 'WRONG'} | {' | '.join(finds)} |", flush=True)
    return int(has_failed)


def _answer(app: Path, test: Path, name: str) -> str | None:
    """The hash of what the test prints, as liboqs keeps it. None unless a search of it shows the copy loaded."""
    copies = {copy.copy_sha256 for copy in read_record(app).copies}
    quietly = "sh", "-c", 'exec "$@" >/dev/null', "sh"
    loaded = search(command=[*quietly, app / "run", test, name], secrets=[os.urandom(16)], origins=False)
    if copies.isdisjoint(file.sha256 for file in loaded.files):
        return None
    return hashlib.sha256(run(app / "run", test, name).encode()).hexdigest()


if __name__ == "__main__":
    sys.exit(main())

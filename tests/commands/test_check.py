"""`check` makes the evaluator's whole test, and says "gone" only when every round shows it."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jsonschema
import psutil
import pytest
from support.browser import browse
from support.building import ROOT, need, sample_file, tool
from zeroize_rewrite._cli import main
from zeroize_rewrite._commands.check import run

KEY = random.Random(10).randbytes(32)
LIBRARY = """
int mix(const unsigned char *key) {
    volatile unsigned char copy[8192];
    for (int n = 0; n < 32; n++) copy[n] = key[n];
    return copy[3] & 1;
}
"""
COMMON = ["check", "-o", "out", "--add=libmix.so", "--returns=scalar"]
SERVICE = ["--secret-file=key", "--use=./service ask", "--", "./service"]
QUICKLY = ["--rounds=2", "--timeout=4"]


@pytest.fixture(autouse=True)
def here(workshop, tmp_path, monkeypatch):
    def make(folder):
        tool("gcc", "-O1", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libmix.so", input=LIBRARY)
        flags = f"-L{folder}", "-lmix", "-Wl,-z,now,-rpath,$ORIGIN"
        tool("gcc", "-O1", sample_file("service.c"), *flags, "-o", folder / "service")
        (folder / "key").write_bytes(KEY)
        return folder

    monkeypatch.chdir(shutil.copytree(workshop.once("service", (), make), tmp_path / "here"))
    yield
    folder = os.getcwd()
    assert not [each for each in psutil.process_iter(["exe"]) if (each.info["exe"] or "").startswith(folder)]


def pack():
    return json.loads(Path("out/evidence.json").read_text())["predicate"]


def checked(*words, code):
    assert main([*COMMON, *words]) == code
    return pack()


def column(document, field):
    return [each[field] for each in document["rounds"]]


def test_one_command_closes_the_finding_and_its_page_shows_how(tmp_path, capfd):
    document = checked(f"--secret={KEY[::2].hex()}", *SERVICE, code=0)
    jsonschema.validate(document, json.loads((ROOT / "docs/schema/evidence.json").read_text()))
    assert (document["outcome"], column(document, "found")) == ("gone", [1, 0, 0, 0, 0, 0])
    assert "this proves nothing about: secret 1." in document["headline"]
    assert capfd.readouterr().out.startswith("gone: The stock program kept 1 of 2 secrets.")
    assert main(["status", "out"]) == 0
    written = b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.suffix in (".json", ".html"))
    assert KEY[:8].hex().encode() not in written
    steps = """
        seen.outcome = one("#outcome strong").textContent;
        seen.secrets = all("#test td").map((cell) => cell.textContent);
        seen.finds = cells("rounds", 2); seen.service = cells("rounds", 3); seen.cost = cells("cost", 4);
        seen.lost = all("a").filter((link) => !one(link.hash)).length;
        seen.fits = page.documentElement.scrollWidth <= page.documentElement.clientWidth;"""
    seen = browse(tmp_path, Path("out/evidence.html").read_bytes(), steps)
    assert seen["outcome"].startswith("None of the secrets was found") and seen["fits"] and not seen["lost"]
    assert seen["secrets"][:2] == ["Found: 1 copy in dead stack", "None of 5 found"]
    assert seen["finds"] == ["1 of 2 found: dead stack (1)"] + ["None of 2 found"] * 5
    assert [text.split(":")[0] for text in seen["service"]] == ["Worked"] * 6
    assert len(seen["cost"]) == 4 and all(text.endswith("%") for text in seen["cost"])


def test_the_headline_names_the_limits_of_the_folder(capfd):
    assert main(["check", "-o", "out", "--add=libmix.so", "--rounds=1", *SERVICE]) == 0
    assert (
        capfd.readouterr().out.splitlines()[0].endswith("There is no gap, but some result registers are not cleared.")
    )
    assert "Some result registers are not cleared." in [claim["text"] for claim in pack()["limits"]]


def test_a_leak_in_one_round_of_five_is_not_gone(tmp_path, capfd):
    Path("fault-4").write_text("leak")
    document = checked(*SERVICE, code=1)
    assert (document["outcome"], column(document, "found")) == ("left", [1, 0, 0, 1, 0, 0])
    assert "in 1 of 5 rounds.\nround 3 kept:\n  in the data of service, in key" in capfd.readouterr().out
    steps = 'seen.tone = one("#outcome").className; seen.bad = all("#rounds td.bad").length;'
    assert browse(tmp_path, Path("out/evidence.html").read_bytes(), steps) == {"tone": "outcome bad", "bad": 2}


def test_a_copy_that_does_not_wipe_is_caught():
    """`run` wipes what it leaves once the server waits, so there it is only an open point."""
    assert "weakened" in checked("--rounds=1", "--clear=vector", *SERVICE, code=1)["open_points"][0]["text"]
    once = "--secret-file=key", "--", "sh", "-c", "exec ./service once < key"
    assert checked("--rounds=1", "--clear=vector", *once, code=1)["outcome"] == "left"


def test_a_program_without_crypto_needs_only_the_heap_wipe():
    source = 'int main(void) { char *p = malloc(99); read(open("key", 0), p + 32, 32); free(p); _exit(0); }'
    tool("gcc", "-w", "-include", "stdlib.h", "-xc", "-", "-o", "plain", input=source)
    assert main(["check", "-o", "out", "--rounds=1", "--secret-file=key", "--", "./plain"]) == 0


def test_a_copy_that_crashes_is_caught(monkeypatch):
    build = run.build_app

    def build_and_break(request, progress):
        record = build(request, progress)
        copy = request.folder / next(each.copy for each in record.copies if "libmix" in each.copy)
        body = bytes.fromhex("4881ec")  # sub rsp, with which the function starts
        assert body in copy.read_bytes()
        copy.write_bytes(copy.read_bytes().replace(body, bytes.fromhex("0f0b90"), 1))
        return record

    monkeypatch.setattr(run, "build_app", build_and_break)
    document = checked(*QUICKLY, *SERVICE, code=1)
    assert document["outcome"] != "gone" and "the --use command exited" in document["rounds"][1]["failure"]
    assert any("not the copy that was written" in claim["text"] for claim in document["open_points"])


@pytest.mark.parametrize(("fault", "failure"), [("wrong", "exited with status 1"), ("crash", "a process crashed")])
def test_a_service_that_fails_in_one_round_is_not_gone(fault, failure):
    Path("fault-3").write_text(fault)
    document = checked(*QUICKLY, *SERVICE, code=1)
    assert document["outcome"] == "failed" and "In round 2" in document["headline"] and failure in document["headline"]


def test_a_secret_that_was_never_seen_proves_nothing():
    document = checked("--rounds=1", f"--secret={KEY[::2].hex()}", *SERVICE[1:], code=1)
    assert document["outcome"] == "not shown" and "never seen proves nothing" in document["headline"]


def test_each_round_has_its_own_secrets_from_a_key_log():
    renew = 'head -c32 /dev/urandom > key && ./service ask && echo "EXPORTER_SECRET 00 $(xxd -p -c32 key)"'
    need("xxd")
    document = checked(*QUICKLY, "--keylog=log", f'--use={renew} >> "$SSLKEYLOGFILE"', "--", "./service", code=0)
    assert (column(document, "sought"), column(document, "found")) == ([1, 1, 1], [1, 0, 0])
    Path("starts").unlink()
    only_once = f'--use=if [ "$(cat starts)" = . ]; then {renew} >> log; else ./service ask; fi'
    assert (
        "no new TLS EXPORTER_SECRET"
        in checked("--rounds=1", "--keylog=log", only_once, "--", "./service", code=1)["headline"]
    )
    assert not Path("out/searches/round-2.json").exists()


@pytest.mark.parametrize("feed", ['"$@" < key', 'cat key | "$@"'])
def test_without_use_every_round_gets_the_same_input(feed):
    Path("fault-3").write_text("leak")
    command = [
        sys.executable,
        "-m",
        "zeroize_rewrite",
        *COMMON,
        "--rounds=2",
        "--secret-file=key",
        "--",
        "./service",
        "once",
    ]
    assert subprocess.run(["sh", "-c", feed, "sh", *command]).returncode == 1
    assert (column(pack(), "found"), column(pack(), "failure")) == ([1, 0, 1], [None] * 3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--secret-file=key"], "after --"),
        (["--", "./service"], "say what to look for"),
        (["--rounds=0", *SERVICE], "--rounds"),
        (["--timeout=nan", *SERVICE], "--timeout"),
        (["--after=1", *SERVICE], "--use or --after"),
        (["--secret-file=out/evidence.html", *SERVICE], "an input"),
        (["--secret-file=key", "--", "false"], "before anything is hardened: the program exited with status 1"),
        (["--timeout=0.5", "--secret-file=key", "--use=sleep 600", "--", "./service"], "did not end in time"),
        (["--timeout=0.5", "--secret-file=key", f"--use=echo {KEY.hex()}; false", "--", "./service"], "were: ****"),
        (["--keylog=log", *SERVICE[1:]], "no such file"),
    ],
)
def test_a_test_that_cannot_be_made_writes_nothing(words, message, capfd):
    assert main([*COMMON, *words]) == 2
    assert message in capfd.readouterr().err.splitlines()[-1] and not Path("out").exists()


# ---- Real programs


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def check_tls_server(port, *command):
    need("curl", "openssl")
    request = "req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=localhost"
    tool("openssl", *request.split())
    use = f"--use=curl -fsk --noproxy '*' https://127.0.0.1:{port}/"
    assert main(["check", "-o", "out", "--keylog=log", use, "--", *command]) == 0
    assert column(pack(), "sought") == [5] * 6


@pytest.mark.slow
def test_nginx():
    need("/usr/sbin/nginx")
    port = free_port()
    Path("nginx.conf").write_text(f"""
        pid nginx.pid; error_log error.log; events {{}}
        http {{
            access_log off; ssl_protocols TLSv1.3; ssl_certificate cert.pem; ssl_certificate_key key.pem;
            server {{ listen 127.0.0.1:{port} ssl; return 200; }}
        }}""")
    check_tls_server(port, "/usr/sbin/nginx", "-p", os.getcwd(), "-c", "nginx.conf")


@pytest.mark.slow
def test_the_session_keys_of_ssh_are_learned_and_each_is_reported(tmp_path):
    need("ssh", "ssh-keygen", "/usr/sbin/sshd")
    if not os.geteuid():
        os.makedirs("/run/sshd", exist_ok=True)  # for its unprivileged part, as its service does
    port, folder = free_port(), os.getcwd()
    for name in ("host", "user"):
        tool("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", name)
    settings = [f"ListenAddress=127.0.0.1:{port}", f"HostKey={folder}/host", f"AuthorizedKeysFile={folder}/user.pub"]
    settings += ["StrictModes=no", "PidFile=none", "PasswordAuthentication=no"]
    client = ["ssh", "-Fnone", "-n", "-iuser", f"-p{port}", "-oBatchMode=yes", "-oConnectionAttempts=20"]
    client += ["-oUserKnownHostsFile=known", "-oStrictHostKeyChecking=no", "127.0.0.1", "true"]
    with subprocess.Popen(["/usr/sbin/sshd", "-D", "-f/dev/null", *(f"-o{each}" for each in settings)]) as server:
        try:
            main(["check", "-o", "out", "--learn", "--rounds=2", "--", *client])
        finally:
            server.terminate()
    sessions = [[key for key in each if "key from ssh," in key["name"]] for each in column(pack(), "learned")]
    # ChaCha20-Poly1305 has two keys in each direction.
    assert [[(key["size"], key["state"]) for key in each] for each in sessions] == [[(32, "released")] * 4] * 3
    assert column(pack(), "failure") == [None] * 3
    names = browse(tmp_path, Path("out/evidence.html").read_bytes(), 'seen.names = cells("learned", 2);')["names"]
    assert {key["name"] for each in sessions for key in each} <= set(names)

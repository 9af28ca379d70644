"""Real programs give the stock results under `run`. Hardening their libraries takes minutes."""

import hashlib
import json
import os
import re
import socket
import subprocess
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.building import need, tool
from zeroize_rewrite._app.status import folder_status
from zeroize_rewrite._cli import main

pytestmark = pytest.mark.slow

PYTHON = "/usr/bin/python3"
PROGRAMS = (PYTHON, "nginx", "curl", "git", "gpg", "gpg-agent", "ssh-keygen", "openssl")
JEMALLOC = {"LD_PRELOAD": "libjemalloc.so.2"}
CPYTHON_SUITES = ("ssl", "hashlib", "threading", "signal", "subprocess")
RUBY_FIBRES = """
trap("USR1") { $signals += 1 }
$signals = 0
walk = ->(depth) { depth.zero? ? (sleep 0; Fiber.yield(depth)) : [depth].each { walk.(depth - 1) } }
threads = 4.times.map do
  Thread.new do
    fibres = 200.times.map { |n| Fiber.new { 5.times { walk.(n % 40); (raise "again" rescue nil) }; n } }
    6.times.map { Process.kill("USR1", $$); fibres.sum(&:resume) }.last
  end
end
overflow = ->(n) { overflow.(n + 1) }
p threads.map(&:value), $signals > 0, Fiber.new { begin; overflow.(0); rescue SystemStackError; :caught; end }.resume
"""
NGINX = """daemon off; pid nginx.pid; error_log stderr; worker_processes 2; events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port} ssl http2;
        ssl_protocols TLSv1.2 TLSv1.3; ssl_certificate certificate.pem; ssl_certificate_key key.pem;
        root .;
    }}
}}"""


@pytest.fixture
def folder(workshop):
    def make(directory):
        modules = tool(PYTHON, "-c", "import _hashlib, _ssl; print(_hashlib.__file__, _ssl.__file__)").split()
        assert main(["app", *PROGRAMS, *modules, "-o", str(directory)]) == 1
        gaps = json.loads((directory / "app.json").read_text())["gaps"]
        assert sorted(gap.partition(" of ")[0] for gap in gaps) == ["libsqlite3.so.0: 2"]
        return directory

    need(*PROGRAMS)
    return workshop.once("programs", (), make)


@pytest.fixture
def compare(folder, tmp_path_factory, monkeypatch):
    """Plays a scenario with the stock programs and then under `run`, each time in a new home."""

    def compare(scenario, env=None):
        results = []
        for launcher in ([], [folder / "run"]):
            home = tmp_path_factory.mktemp("home")
            monkeypatch.chdir(home)
            results.append(scenario(launcher, os.environ | {"HOME": str(home)} | (env or {})))
        assert results[0] == results[1]
        return results[0]

    return compare


def shell(script):
    return lambda launcher, env: tool(*launcher, "sh", "-ec", script, env=env, stdin=subprocess.DEVNULL)


@pytest.mark.parametrize(
    ("suite", "env"),
    [*((f"test_{name}", None) for name in CPYTHON_SUITES), ("test_ssl", JEMALLOC)],
    ids=[*CPYTHON_SUITES, "ssl-over-jemalloc"],
)
def test_cpython(compare, suite, env):
    def scenario(launcher, env):
        subprocess.run([*launcher, PYTHON, "-m", "test", suite, "--junit-xml", "results.xml"], env=env)
        cases = ElementTree.parse("results.xml").iter("testcase")
        return {
            case.get("name"): [part.tag for part in case if part.tag in ("skipped", "error", "failure")]
            for case in cases
        }

    results = compare(scenario, env)
    print(f"{sum(not problems for problems in results.values())} of {len(results)} pass")
    assert sum(not problems for problems in results.values()) > (40 if suite == "test_signal" else 60)


def test_rubys_fibres(compare):
    printed = compare(lambda launcher, env: tool(*launcher, "ruby", "-e", RUBY_FIBRES, env=env))
    assert printed == "[19900, 19900, 19900, 19900]\ntrue\n:caught\n"


@pytest.mark.parametrize("env", [None, JEMALLOC], ids=["glibc", "jemalloc"])
def test_nginx_with_curl(compare, folder, env):
    content = hashlib.shake_128().digest(3 << 20)

    def scenario(launcher, env):
        request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out certificate.pem"
        tool(*launcher, *request.split(), env=env)
        with socket.create_server(("127.0.0.1", 0)) as reserved:
            port = reserved.getsockname()[1]
        Path("file").write_bytes(content)
        Path("nginx.conf").write_text("user root;" + NGINX.format(port=port))
        fetch = [*launcher, "curl", "-sS", "--noproxy", "*", "--cacert", "certificate.pem", "-o", "got"]
        fetch += ["--resolve", f"localhost:{port}:127.0.0.1", "-w", "%{http_code} %{http_version}"]
        results = []
        with subprocess.Popen([*launcher, "nginx", "-e", "stderr", "-p", ".", "-c", "nginx.conf"], env=env) as server:
            try:
                while not Path("nginx.pid").exists() and server.poll() is None:
                    time.sleep(0.05)
                for options in ["--tlsv1.3 --http2", "--tls-max 1.2 --http1.1"] * 5:
                    answer = tool(*fetch, *options.split(), f"https://localhost:{port}/file", env=env)
                    results.append((answer, Path("got").read_bytes() == content))
                status = folder_status(folder, server.pid)
                assert bool(status.unprotected) == (not launcher)
                # glibc opens the machine's name services, and systemd's has crypto of its own.
                assert [each for each in status.stale if "/libnss_systemd" not in each] == []
            finally:
                server.terminate()
        return results, server.returncode

    assert compare(scenario, env) == ([("200 2", True), ("200 1.1", True)] * 5, 0)


def test_git(compare):
    script = """
        export GIT_AUTHOR_DATE='1700000000 +0000' GIT_COMMITTER_DATE='1700000000 +0000'
        git config --global user.name A; git config --global user.email a@localhost
        git init -q -b main first; cd first
        for n in $(seq 30); do seq $((n * 3000)) > file$((n % 7)); git add .; git commit -qm "change $n"; done
        git gc -q --aggressive; git clone -q --no-local . ../second; cd ../second
        git fsck; git log --format=%H; git grep --threads=4 -c 777; git blame file1 | cksum
        ssh-keygen -q -t ed25519 -N '' -f ../key; echo "a@localhost $(cat ../key.pub)" > ../signers
        git -c gpg.format=ssh -c user.signingkey=../key commit -qS --allow-empty -m signed
        git -c gpg.ssh.allowedSignersFile=../signers log -1 --format=%G?
    """
    assert compare(shell(script)).endswith("G\n")


def test_gpg(compare):
    script = """
        export GNUPGHOME=$HOME; chmod 700 .; trap 'gpgconf --kill gpg-agent' EXIT
        g='gpg -q --batch --pinentry-mode loopback --passphrase p'; seq 200000 > text
        for kind in default future-default; do
            $g --quick-generate-key "$kind@localhost" $kind default never
            $g -r "<$kind@localhost>" -u "<$kind@localhost>" -se -o $kind text
            $g --status-fd 3 -d $kind 3> status | cksum; grep -c GOODSIG status
        done
        $g -c -o sealed text; $g -d sealed | cksum; $g --print-md sha512 text
    """
    assert len(set(re.findall(r"(?m)^\d+ \d+$", compare(shell(script))))) == 1


def test_ssh_keygen(compare):
    script = """
        seq 1000 > text
        for kind in rsa ecdsa ed25519; do
            ssh-keygen -q -t $kind -N first -C '' -f $kind; ssh-keygen -p -P first -N '' -f $kind
            echo "me $(ssh-keygen -y -f $kind)" > signers
            ssh-keygen -Y sign -f $kind -n file < text > signature
            ssh-keygen -Y verify -f signers -I me -n file -s signature < text | cut -d' ' -f1-7
        done
    """
    assert compare(shell(script)).count('Good "file" signature') == 3

"""Servers that execute themselves again still run as their copies. Hardening their libraries takes minutes."""

import os
import signal
import socket
import ssl
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.building import need, tool
from zeroize_rewrite._app.status import folder_status
from zeroize_rewrite._cli import main
from zeroize_rewrite._system.process import descendants

pytestmark = pytest.mark.slow

SSHD, HAPROXY = "/usr/sbin/sshd", "/usr/sbin/haproxy"
PROXY = """defaults
    mode http
    timeout client 30s
frontend only
    bind 127.0.0.1:{port} ssl crt both.pem
    http-request return status 200 content-type text/plain lf-string %pid
"""


@pytest.fixture
def folder(workshop, tmp_path, monkeypatch):
    def make(directory):
        assert main(["app", SSHD, HAPROXY, "--add", SSHD, "--add", HAPROXY, "-o", str(directory)]) in (0, 1)
        return directory

    need(SSHD, HAPROXY)
    monkeypatch.chdir(tmp_path)
    return workshop.once("servers", (), make)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return reserved.getsockname()[1]


def eventually(attempt):
    for _ in range(600):
        try:
            if result := attempt():
                return result
        except OSError:
            pass
        time.sleep(0.05)
    pytest.fail("it did not happen in 30 seconds")


@contextmanager
def running(*command, **keywords):
    with subprocess.Popen(command, **keywords) as process:
        try:
            yield process
        finally:
            process.terminate()


def assert_hardened(pid, program):
    maps = Path(f"/proc/{pid}/maps").read_text()
    assert Path(f"/proc/{pid}/exe").samefile(program)
    assert "/copies/" in maps.splitlines()[0] and program not in maps.split()
    assert "/root/libcrypto.so" in maps and "zeroize-wipe.so" in maps


def test_sessions_of_sshd(folder, port):
    if os.geteuid():
        pytest.skip("only root's sshd has a sandbox")
    for name in ("host", "user"):
        tool("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", name)
    here = Path.cwd()
    Path("config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {here}/host\nAuthorizedKeysFile {here}/user.pub\n"
        "StrictModes no\nPidFile none\nSubsystem sftp internal-sftp\n"
    )
    options = "-F", "none", "-i", "user", f"-oPort={port}", "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=known"
    ssh = "ssh", *options, "-oBatchMode=yes", "127.0.0.1"
    own_run = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /run && mkdir /run/sshd && exec "$@"', "sh"

    def sandboxed():
        return [pid for pid in descendants(server.pid) if "Seccomp:\t2" in Path(f"/proc/{pid}/status").read_text()]

    with running(*own_run, folder / "run", SSHD, "-D", "-e", "-f", here / "config") as server:
        for _ in ("at first", "after it has executed itself"):
            with eventually(lambda: socket.create_connection(("127.0.0.1", port))) as unauthenticated:
                unauthenticated.sendall(b"SSH-2.0-test\r\n")
                assert_hardened(eventually(sandboxed)[0], SSHD)
                assert folder_status(folder, server.pid).unprotected == []
            eventually(lambda: not sandboxed())
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            with running(*ssh, "echo $PPID; read line; head -c 3000000 /dev/zero", **pipes) as client:
                assert_hardened(int(client.stdout.readline()), SSHD)
                assert folder_status(folder, server.pid).unprotected == []
                assert (client.communicate(b"\n")[0], client.returncode) == (bytes(3000000), 0)
            variables = tool(*ssh, "env")
            assert "SSH_CLIENT=" in variables and "LD_" not in variables and "ZEROIZE" not in variables
            assert "user.pub" in tool("sftp", *options, "-b", "-", "127.0.0.1", input=f"ls {here}\n")
            server.send_signal(signal.SIGHUP)
            time.sleep(1)


def test_haproxy_after_a_reload(folder, port):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout both.pem -out certificate.pem"
    tool(*request.split())
    Path("both.pem").write_text(Path("both.pem").read_text() + Path("certificate.pem").read_text())
    Path("config").write_text(PROXY.format(port=port))
    context = ssl.create_default_context(cafile="certificate.pem")

    def new_worker():
        with context.wrap_socket(socket.create_connection(("127.0.0.1", port)), server_hostname="localhost") as tls:
            tls.sendall(b"GET / HTTP/1.0\r\n\r\n")
            pid = int(tls.makefile("rb").read().rpartition(b"\n")[2] or 0)
        return pid not in workers and pid

    workers = []
    with running(folder / "run", "haproxy", "-W", "-f", "config", env={"PATH": "/usr/sbin"}) as master:
        for _ in range(3):
            if workers:
                master.send_signal(signal.SIGUSR2)
            workers.append(eventually(new_worker))
            time.sleep(1)  # the master executes itself once more, to wait
            assert_hardened(master.pid, HAPROXY)
            assert_hardened(workers[-1], HAPROXY)
            assert main(["status", str(folder), "--pid", str(master.pid)]) == 0

"""nginx on loopback as a worker whose job is one TLS 1.3 connection that fetches 16 KiB."""

import socket
import ssl
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tools.benchmark.turns import Worker
from tools.cache import ToolError

CONTENT = bytes(range(256)) * 64
SETTINGS = """daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_protocols TLSv1.3; ssl_ecdh_curve X25519; ssl_certificate certificate.pem; ssl_certificate_key key.pem;
        root .;
    }}
}}"""


@contextmanager
def serving(launcher: Sequence[str | Path], certificate: Path, key: Path) -> Iterator[Worker]:
    """Only the server's time counts, in the kernel too. The client is this process, which is not hardened."""
    with tempfile.TemporaryDirectory() as temporary:
        folder, port = Path(temporary), _free_port()
        (folder / "certificate.pem").symlink_to(certificate)
        (folder / "key.pem").symlink_to(key)
        (folder / "file").write_bytes(CONTENT)
        (folder / "nginx.conf").write_text(SETTINGS.format(port=port))
        client = ssl.create_default_context(cafile=certificate)
        with subprocess.Popen([*launcher, "nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf"]) as server:

            def fetch(times: int) -> float:
                before = _cpu_nanoseconds(server.pid)
                for _ in range(times):
                    _fetch(client, port)
                return (_cpu_nanoseconds(server.pid) - before) / times

            try:
                while not (folder / "nginx.pid").exists():
                    if server.poll() is not None:
                        raise ToolError("nginx did not start")
                    time.sleep(0.02)
                yield Worker(server.pid, fetch)
            finally:
                server.terminate()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return int(reserved.getsockname()[1])


def _fetch(client: ssl.SSLContext, port: int) -> None:
    with client.wrap_socket(socket.create_connection(("127.0.0.1", port)), server_hostname="localhost") as connection:
        connection.sendall(b"GET /file HTTP/1.0\r\n\r\n")
        if not connection.makefile("rb").read().endswith(CONTENT):
            raise ToolError("nginx did not serve the file")


def _cpu_nanoseconds(pid: int) -> int:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])

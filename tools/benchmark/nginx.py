"""nginx on loopback as a worker whose job is one TLS 1.3 connection that fetches 16 KiB."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from zeroize_rewrite._system.locate import locate

from tools.benchmark import nginx_client
from tools.benchmark.turns import Worker, piped
from tools.cache import ToolError, cached, fingerprint

OPENSSL = "libssl.so.3", "libcrypto.so.3"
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


def plain_copies(owner: str) -> Path:
    files = {name: locate(name) for name in OPENSSL}

    def fill(folder: Path) -> None:
        for name, path in files.items():
            shutil.copy(path, folder / name)

    return cached(f"duplicates/{owner}-{fingerprint(files.values())}", fill)


@contextmanager
def serving(launcher: Sequence[str | Path], certificate: Path, key: Path) -> Iterator[Worker]:
    """Only the server's time counts, in the kernel too.

    The client has a plain copy of OpenSSL, as if on another machine. With the installed one it would keep the stock
    server's code in the processor's caches, and any copy of that file would seem 6% slower.
    """
    with tempfile.TemporaryDirectory() as temporary:
        folder, port = Path(temporary), _free_port()
        (folder / "certificate.pem").symlink_to(certificate)
        (folder / "key.pem").symlink_to(key)
        (folder / "file").write_bytes(nginx_client.CONTENT)
        (folder / "nginx.conf").write_text(SETTINGS.format(port=port))
        environment = os.environ | {"LD_LIBRARY_PATH": str(plain_copies("client"))}
        with subprocess.Popen([*launcher, "nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf"]) as server:
            try:
                while not (folder / "nginx.pid").exists():
                    if server.poll() is not None:
                        raise ToolError("nginx did not start")
                    time.sleep(0.02)
                command = [sys.executable, "-I", nginx_client.__file__, str(port), str(server.pid), str(certificate)]
                with piped(command, environment) as client:
                    yield Worker(server.pid, client.time)
            finally:
                server.terminate()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return int(reserved.getsockname()[1])

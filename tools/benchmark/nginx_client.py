"""For each number on its input, makes that many connections to nginx and prints the server's CPU time for one."""

import socket
import ssl
import sys
from pathlib import Path

CONTENT = bytes(range(256)) * 64


def fetch(client: ssl.SSLContext, port: int) -> None:
    with client.wrap_socket(socket.create_connection(("127.0.0.1", port)), server_hostname="localhost") as connection:
        connection.sendall(b"GET /file HTTP/1.0\r\n\r\n")
        if not connection.makefile("rb").read().endswith(CONTENT):
            sys.exit("nginx did not serve the file")


def main(port: str, server: str, certificate: str) -> None:
    def nanoseconds() -> int:
        return int(Path(f"/proc/{server}/schedstat").read_text().split()[0])

    client = ssl.create_default_context(cafile=certificate)
    for times in map(int, sys.stdin):
        before = nanoseconds()
        for _ in range(times):
            fetch(client, int(port))
        print((nanoseconds() - before) / times, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Each connection decrypts a key, and waits for its passphrase inside libcrypto's callback while the others run."""

import ctypes
import hashlib
import resource
import subprocess
import sys
from pathlib import Path

import gevent
from gevent import socket

count, result = int(sys.argv[1]), Path(sys.argv[2])
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
PASSPHRASE = b"open sesame"
KEY = bytes.fromhex("302e020100300506032b657004220420") + bytes(range(32))  # PKCS#8
ENCRYPT = ["openssl", "pkcs8", "-topk8", "-inform", "DER", "-iter", "20", "-passout", f"pass:{PASSPHRASE.decode()}"]
PEM = subprocess.run(ENCRYPT, input=KEY, capture_output=True, check=True).stdout

crypto = ctypes.PyDLL("libcrypto.so.3")
Pointer = ctypes.c_void_p
crypto.BIO_new_mem_buf.restype = crypto.PEM_read_bio_PrivateKey.restype = Pointer
waiting = most_waiting = 0


def serve(number, connection):
    @ctypes.PYFUNCTYPE(ctypes.c_int, Pointer, ctypes.c_int, ctypes.c_int, Pointer)
    def ask(buffer, size, is_writing, unused):
        global waiting, most_waiting
        waiting += 1
        most_waiting = max(most_waiting, waiting)
        answer = connection.recv(size)
        waiting -= 1
        ctypes.memmove(buffer, answer, len(answer))
        return len(answer)

    source = Pointer(crypto.BIO_new_mem_buf(PEM, len(PEM)))
    key = Pointer(crypto.PEM_read_bio_PrivateKey(source, None, ask, None))
    raw, size = ctypes.create_string_buffer(32), ctypes.c_size_t(32)
    if key:
        crypto.EVP_PKEY_get_raw_private_key(key, raw, ctypes.byref(size))
    crypto.EVP_PKEY_free(key)
    crypto.BIO_free(source)
    return f"{number} {hashlib.sha256(raw.raw).hexdigest()}"


pairs = [socket.socketpair() for _ in range(count)]
servers = [gevent.spawn(serve, number, near) for number, (near, _) in enumerate(pairs)]
while waiting < count and not any(server.dead for server in servers):
    gevent.sleep(0.01)
for number, (_, far) in reversed(list(enumerate(pairs))):
    far.sendall(PASSPHRASE if number % 10 else b"wrong guess")
    far.shutdown(socket.SHUT_WR)
result.write_text("\n".join(server.get() for server in servers))
sys.exit(most_waiting != count)

"""What an audit can be asked for."""

from collections.abc import Sequence

from zeroize_patches.x86_64.audit.layout import MOST_SECRETS, MOST_WORDS, PAINT, WORD

from zeroize_rewrite._errors import InputError

# Several times the deepest call seen in a crypto library (ML-KEM, 34 KB), and still within the second-level cache.
DEFAULT_WINDOW = 128 << 10
_WINDOWS = range(4 << 10, (64 << 20) + 1)
LONGEST_SECRET = WORD * MOST_WORDS
# Each takes one of glibc's 16 link-map namespaces, for its LD_AUDIT module. Some are left to the program.
MOST_LIBRARIES = 12


def words_of(secret: bytes) -> list[bytes]:
    """The last word overlaps the one before it where need be. Words that are zero or paint prove nothing."""
    words = (secret[min(at, len(secret) - WORD) :][:WORD] for at in range(0, len(secret), WORD))
    return [word for word in words if word not in (bytes(WORD), bytes([PAINT]) * WORD)]


def check_request(libraries: int, secrets: Sequence[bytes], window: int) -> None:
    """No message here may quote a secret."""
    if not 1 <= libraries <= MOST_LIBRARIES:
        raise InputError(f"an audit takes from 1 to {MOST_LIBRARIES} libraries")
    if window not in _WINDOWS:
        raise InputError(f"the window must be from {_WINDOWS[0]} to {_WINDOWS[-1]} bytes")
    if len(secrets) > MOST_SECRETS:
        raise InputError(f"an audit looks for at most {MOST_SECRETS} secrets")
    for number, secret in enumerate(secrets, 1):
        if not isinstance(secret, bytes) or not WORD <= len(secret) <= LONGEST_SECRET:
            raise InputError(
                f"secret {number} must be from {WORD} to {LONGEST_SECRET} bytes; give a part of a longer one"
            )
        if not words_of(secret):
            raise InputError(f"secret {number} looks like a wiped or untouched stack; use a random one")

"""Secrets as users give them. No message here may quote one."""

from zeroize_rewrite._errors import InputError


def read_hex_secret(text: str, number: int, longest: int) -> bytes:
    try:
        if text.startswith("@"):
            with open(text[1:], encoding="utf-8-sig") as file:
                text = file.read(16 * longest)
        return bytes.fromhex(text.strip().removeprefix("0x").replace(":", " "))
    except OSError as error:
        raise InputError(f"secret {number}: cannot read its file: {error.strerror}") from None
    except ValueError:
        raise InputError(f"secret {number} is not pairs of hexadecimal digits") from None

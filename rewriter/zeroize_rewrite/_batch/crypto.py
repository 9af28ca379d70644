"""Whether a file holds crypto, and why we think so: a profile fits it, or it has the instructions or constants."""

from zeroize_rewrite._core.knowledge.profiles import find_profile
from zeroize_rewrite._core.knowledge.signs import SearchedBytes, signs, some_of
from zeroize_rewrite._system.linking import LinkedFile


def crypto_in(file: LinkedFile) -> str | None:
    """Completes "it has ..."."""
    if not file.is_program and (profile := find_profile(file.soname or file.path.name, file.defines)):
        return f"the exports of the {profile.source}"
    content = file.path.read_bytes()
    code = b"".join(content[start:end] for start, end in file.code)
    reasons, searched = [], (SearchedBytes(content), SearchedBytes(code))
    if names := [sign.name for sign in signs().instruction if sign.is_in(code)]:
        reasons.append(f"{' and '.join(names)} instructions")
    if names := [sign.name for sign in signs().algorithm if sign.is_in(*searched)]:
        reasons.append(f"constants of {some_of(names)}")
    reasons += [sign.name for sign in signs().algorithm if file.defines.intersection(sign.exports)]
    return "; ".join(reasons) or None

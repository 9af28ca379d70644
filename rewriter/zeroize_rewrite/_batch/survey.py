"""Which files of a batch are to be hardened, and with which options."""

import fnmatch
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwinders import hides_unwinder, may_hide_unwinder
from zeroize_analysis.errors import BinaryError

from zeroize_rewrite._core.knowledge.policy import load_policy
from zeroize_rewrite._core.knowledge.profiles import find_profile
from zeroize_rewrite._core.knowledge.signs import SearchedBytes, signs
from zeroize_rewrite._core.manifest import find_note
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.text import some
from zeroize_rewrite._system.linking import LinkedFile
from zeroize_rewrite._system.locate import read_library

from .heap_wipe import PROCESS_WIDE

ADDED = "been named with --add"
# These options say something about one library, so they apply only to the files that the user names.
_ABOUT_ONE_LIBRARY = "only skip entries headers include_dirs defines returns policies ignore_integrity boundary"


def has_private_unwinder(file: LinkedFile) -> bool:
    content = file.path.read_bytes()
    try:
        return may_hide_unwinder(content, file.imports) and hides_unwinder(Image(content))
    except BinaryError:
        return True


def crypto_in(file: LinkedFile) -> str | None:
    """Says why the file seems to hold crypto, in words that complete "it has ..."."""
    if not file.is_program and (profile := find_profile(file.soname or file.path.name, file.defines)):
        return f"the exports of the {profile.source}"
    content = file.path.read_bytes()
    code = b"".join(content[start:end] for start, end in file.code)
    reasons, searched = [], (SearchedBytes(content), SearchedBytes(code))
    if names := [sign.name for sign in signs().instruction if sign.is_in(code)]:
        reasons.append(f"{' and '.join(names)} instructions")
    if names := [sign.name for sign in signs().algorithm if sign.is_in(*searched)]:
        reasons.append(f"constants of {some(names)}")
    reasons += [sign.name for sign in signs().algorithm if file.defines.intersection(sign.exports)]
    return "; ".join(reasons) or None


def can_be_replaced(file: LinkedFile) -> bool:
    """Whether the file is a library other than the C library, the loader and our own heap wipe."""
    return not file.is_program and file.defines.isdisjoint(("__libc_start_main", "_rtld_global", PROCESS_WIDE))


def is_hardened(path: Path) -> bool:
    try:
        return find_note(read_library(path)) is not None
    except InputError:
        return False


def matches(name: str, glob: str) -> bool:
    """A glob of --add or --drop may stop before .so or before a version."""
    return name == glob or fnmatch.fnmatchcase(f"{name}.", f"{glob}.*")


def check_user_files(options: Options) -> None:
    """A mistake in a policy or a header ends the command, and is not taken for one library's refusal."""
    for policy in options.policies:
        load_policy(Path(policy))
    for header in options.headers:
        if not os.path.isfile(header):
            raise InputError(f"{header}: no such header")


def general_options(options: Options) -> Options:
    return replace(options, **{name: getattr(Options(), name) for name in _ABOUT_ONE_LIBRARY.split()})


def options_for_each(are_named: Sequence[bool], options: Options) -> list[Options]:
    """Gives the options of each chosen file, from whether the user named that file."""
    general = general_options(options)
    if len(are_named) > 1 and general != options and not any(are_named):
        raise InputError("an option such as --policy or --skip is about one library; name that library with --add")
    return [options if is_named or len(are_named) == 1 else general for is_named in are_named]

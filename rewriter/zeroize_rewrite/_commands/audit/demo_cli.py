"""zeroize-rewrite demo"""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from zeroize_rewrite._console.terminal import ExitCode, Parser, progress_display, show
from zeroize_rewrite._core.options import Options

from .limits import words_of


def parser() -> Parser:
    parser = Parser(
        prog="zeroize-rewrite demo",
        description="Recover a ChaCha20 key from the dead stack, harden the library, and try again. Nothing is kept.",
    )
    parser.add_argument("--sample", action="store_true", help="use the bundled sample even where libsodium is there")
    return parser


def run(arguments: argparse.Namespace) -> int:
    from zeroize_rewrite._core.pipeline import prepare

    from . import demo

    key = os.urandom(demo.KEY_BYTES)
    with tempfile.TemporaryDirectory(prefix="zeroize-demo-") as name:
        folder = Path(name).absolute()
        stock = demo.build_sample(folder) if arguments.sample else demo.find_cipher(folder)
        hardened = replace(stock, library=folder / "hardened.so")
        options = Options(only=[stock.function], returns="scalar")
        with progress_display() as progress:
            (outcome,) = prepare([stock.library], hardened.library, options, False, progress)
        hardened.library.write_bytes(outcome.hardened.data)
        before, after = demo.recover_key(stock, key, folder), demo.recover_key(hardened, key, folder)

    show(
        f"{stock.function} of {stock.library.name} encrypts {demo.MESSAGE_BYTES:,} bytes under a random key.",
        f"Once it has returned, an attacker reads the {demo.DEAD_BYTES:,} bytes of dead stack below its caller,",
        "and tries what lies there as the key.",
        "",
        f"the key        {key.hex(' ', 4)}",
    )
    words = words_of(key)
    found_before, found_after = (sum(word in attempt.dead_stack for word in words) for attempt in (before, after))
    for title, attempt, found in (("stock", before, found_before), ("hardened", after, found_after)):
        left = len(attempt.dead_stack) - attempt.dead_stack.count(0)
        show(
            "",
            f"{title:15}{left:,} bytes are not zero, and hold {found} of the key's {len(words)} words",
            f"  recovered    {attempt.key.hex(' ', 4) if attempt.key else 'nothing'}",
        )
    is_same = before.ciphertext == after.ciphertext
    show("", f"The ciphertext is {'the same' if is_same else 'NOT the same'} from both.")
    if found_after:
        show("The hardened copy left part of the key, which is a fault of this tool; please report it.")
    if not found_before:
        show("This build leaves no key there to begin with; `zeroize-rewrite demo --sample` shows one that does.")
    return ExitCode.CLEAN if is_same and found_before and not found_after else ExitCode.GAPS

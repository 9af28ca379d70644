"""zeroize-rewrite verify STOCK HARDENED"""

import argparse

from zeroize_rewrite import verify

from .terminal import ExitCode, Parser, show


def parser() -> Parser:
    parser = Parser(
        prog="zeroize-rewrite verify", description="Check a hardened library against the stock one, in Unicorn."
    )
    parser.add_argument("stock", metavar="STOCK")
    parser.add_argument("hardened", metavar="HARDENED")
    return parser


def run(arguments: argparse.Namespace) -> int:
    result = verify(arguments.stock, arguments.hardened)
    show(f"{result.trampolines} trampolines keep the contract on SSE2, AVX and AVX-512 ({result.runs} runs)")
    return ExitCode.CLEAN

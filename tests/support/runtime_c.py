"""Builds parts of the run-time's C for a test, so that undefined behaviour traps."""

from zeroize_patches.runtime.build import SOURCES

from support.building import tool

FLAGS = "-O1", "-D_GNU_SOURCE", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error", f"-I{SOURCES}"


def compile_c(output, sources, *arguments):
    tool("gcc", *FLAGS, *(SOURCES / source for source in sources), *arguments, "-o", output)
    return output


def assert_in_c(header, values):
    """Each constant expression of the C has this value."""
    checks = (f'_Static_assert({expression} == {value:d}, "{expression}");' for expression, value in values.items())
    tool("gcc", *FLAGS, "-fsyntax-only", "-include", SOURCES / header, "-xc", "-", input="\n".join(checks))

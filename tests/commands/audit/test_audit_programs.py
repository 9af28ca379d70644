"""An audit of a file in which only the crypto code is hardened."""

import pytest
from core.test_executables import OWN_WAYS
from support.building import GCC, sample_file, tool
from zeroize_rewrite import InputError, audit
from zeroize_rewrite._commands.audit.unlisted import PARTIAL

SECRET = (0x5EC2E7D1C0DEF00D).to_bytes(8, "little")  # samples/programs/program.c
# With no cipher linked in, only the named functions are hardened, and `main` is not.
NO_CIPHER = "int chacha20_xor(void) { return 0; }"
EVERY_WAY = 'for way in "$@"; do program "$way" < /dev/null || exit; done'


def build(workshop, flags):
    def make(directory):
        (directory / "none.c").write_text(NO_CIPHER)
        sources = sample_file("program.c"), "none.c", "-Dchacha20_xor=nothing"
        tool("gcc", "-O2", *flags.split(), "-pthread", "-Wl,-z,now", *sources, "-o", "program", cwd=directory)
        return directory / "program"

    return workshop.once("audited-program", flags, make)


@pytest.mark.parametrize(
    "flags", ["-pie -fPIE", pytest.param("-no-pie -fno-pie -fcf-protection", marks=pytest.mark.slow)]
)
def test_each_call_into_a_program_is_judged(workshop, harden, flags):
    hardened = harden(build(workshop, flags), entries=["own_*"]).path
    result = audit(hardened, ["sh", "-c", EVERY_WAY, "sh", *OWN_WAYS], secrets=[SECRET])
    assert (result.exit_status, result.verdict, result.guarded, result.notes[0]) == (0, "incomplete", False, PARTIAL)
    own = {entry.name: entry.verdict for entry in result.entries if entry.name.startswith("own_")}
    assert own.pop("own_deep") == "not called" and result.entry("own_deep").nested_calls == 1  # by a callback
    assert {*own.values()} == {"clean"} and result.entry("own_leaf").calls == 1


def test_residue_in_a_program_is_seen(workshop, harden, monkeypatch):
    short = harden(build(workshop, "-pie -fPIE"), entries=["own_leaf"], clear=("general", "vector", "flags")).path
    monkeypatch.chdir(short.parent)
    result = audit("./program", ["sh", "-c", '"$0" registers < /dev/null', "./program"], secrets=[SECRET])
    assert (result.exit_status, result.verdict, result.entry("own_leaf").secrets[0].whole) == (0, "residue", True)


def test_a_library_in_which_every_function_wipes(workshop, harden, monkeypatch):
    monkeypatch.setenv("UNMEASURED", "1")
    hardened = harden(workshop.library("depth", GCC), every_function=True).path
    result = audit(hardened, [workshop.driver("depth"), "variadic"])
    assert (result.exit_status, result.verdict, result.entry("variadic").verdict) == (0, "incomplete", "clean")


@pytest.mark.parametrize(("flags", "text"), [("-pie -fPIE", "only once it is hardened"), ("-static", "statically")])
def test_programs_that_are_refused(workshop, flags, text):
    program = build(workshop, flags)
    with pytest.raises(InputError, match=text):
        audit(program, [program])

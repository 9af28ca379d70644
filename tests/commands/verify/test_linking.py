"""Calls from other members of a group, own slots and the test for a frameless caller are checked, and can fail."""

from dataclasses import replace

import pytest
from support.breaks import break_emitter
from support.building import GCC, compile_library
from zeroize_analysis.elf.image import Image
from zeroize_patches.specs import OwnSlots, Stub, ThroughSlot
from zeroize_patches.x86_64 import linking
from zeroize_patches.x86_64.wiping import callers, marks, stubs
from zeroize_patches.x86_64.wiping.trampolines import wipe_length
from zeroize_rewrite import Options, VerificationError
from zeroize_rewrite._core import pipeline
from zeroize_rewrite._core.verify.accounts.bound_slots import check_member_slots, check_own_slots
from zeroize_rewrite._core.verify.breach import BreachError
from zeroize_rewrite._core.verify.proof.library import prove_library
from zeroize_rewrite._progress import SILENT

LEADER = "int led(int a) { volatile char b[9000]; b[0] = a; return b[8999]; }"
FOLLOWER = """
#include <stdarg.h>
int led(int);
int shallow(int a) { volatile char b[200]; b[0] = a; return b[199]; }
int deep(int a) { volatile char b[20000]; b[0] = a; return b[19999] + led(a) + shallow(a); }
int rarely(int a) { volatile char b[40]; b[0] = a; return a ? led(a) + b[1] : 0; }
int grows(int n) { volatile char b[n]; b[0] = n; return b[n - 1]; }
int listed(int n, ...) { va_list l; va_start(l, n); while (n--) deep(va_arg(l, int)); va_end(l); return 1; }
int eighth(int a, int b, int c, int d, int e, int f, int g, int h) { volatile int s[40] = {g}; return s[0] + h; }
int onward(int a, int b, int c, int d, int e, int f, int g, int h) { return eighth(b, a, c, d, e, f, g, h); }
int through(int (*function)(int), int a) { volatile char b[40]; b[0] = a; return function(a); }
int relays(int (*function)(int), int a) { volatile char b[40]; b[0] = a; return through(function, a + 1); }
"""
OPTIONS = Options(returns="scalar", signals="ignore")
MEMBER = "from a member of its group"
# The emitter to break, the text to replace in what it emits, and what the emulation must say.
BREAKS = {
    "member taken for outside": (callers, "if_member", r"jb @\S+", "clc", MEMBER),
    "member's first byte left out": (callers, "if_member", r"(cmp (\w+), .*size\])", r"add \2, 1\n\1", MEMBER),
    "member that passes no mark": (
        marks,
        "mark",
        "jb @mark_quickly",
        "jb @mark_if_member.x\njmp @mark_if_member.y\nmark_if_member.x:\nclc\nret\nmark_if_member.y:",
        MEMBER,
    ),
    "outside taken for a member": (callers, "if_member", r"cmp (\w+), .*size\]", r"stc", "on SSE2"),
    "slot that reserves less": (
        linking,
        "group_tables",
        r"(member_slots:\n\.data \w{8})\w+",
        r"\g<1>00000100",
        "other members",
    ),
    "follower's own table": (marks, "mark", r"add rdx, .*to_shared_hints\]", "", "changes rsp|left dirty"),
    "slot of another function": (linking, "bind_own_slots", r"(entry_\w+), 0x\w+", r"\1, 0x1000", "table of own slots"),
    "slot left out": (linking, "bind_own_slots", r"mov edx, \d+", "mov edx, 1", "does not lead where it should"),
    "pages left writable": (linking, "bind_own_slots", r"mov r8d, \d+", "mov r8d, 0", "open and close"),
    "frameless call overlooked": (callers, "is_in_frameless", "jb @", "jbe @", "no frame of its own"),
    "detour overlooked": (callers, "is_in_frameless", r"@detours\]", "@detours_end]", "frameless caller: it is wrong"),
    "frameless caller without a frame": (
        marks,
        "mark",
        r"(call @is_in_frameless\s+)jb .*",
        r"\1",
        "no frame of its own",
    ),
    "stub that ignores its slot": (stubs, "stub", r"cmp r11, qword.*", "cmp r11, r11", "it goes to"),
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("group")
    (folder / "leader.c").write_text(LEADER)
    (folder / "follower.c").write_text(FOLLOWER)
    leader = compile_library(folder / "leader.c", folder / "libleader.so", GCC, "-Wl,-soname,libleader.so")
    flags = "-Wl,-z,now,-z,relro,--no-as-needed", str(leader)
    return [compile_library(folder / "follower.c", folder / "libfollower.so", GCC, *flags), leader]


def harden(pair):
    """Gives the follower."""
    hardened = pipeline.prepare(pair, None, OPTIONS, True, SILENT)[0].hardened
    return Image(hardened.data), hardened.manifest


@pytest.fixture(scope="module")
def follower(pair):
    return harden(pair)


def test_a_member_is_proved_for_any_peers(follower):
    image, manifest = follower
    assert manifest.settings.follows_leader and manifest.frameless_calls and len(manifest.own_slots.targets) > 1
    assert manifest.member_slots.reserves
    slots = dict(manifest.own_slots.targets)
    assert any(isinstance(s.route, ThroughSlot) and s.route.slot in slots and s.hands_over for _, s in manifest.stubs)
    assert prove_library(image, manifest, wipe_length).proved["ways in from inside"] == len(manifest.entries)


@pytest.mark.parametrize("name", BREAKS)
def test_emulation_rejects_broken_code(pair, monkeypatch, without_real_code, name):
    *change, complaint = BREAKS[name]
    break_emitter(monkeypatch, *change)
    with pytest.raises(VerificationError, match=complaint):
        harden(pair)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in BREAKS if "member" in name])
def test_the_proof_rejects_a_broken_test_for_members(pair, monkeypatch, without_real_code, name):
    break_emitter(monkeypatch, *BREAKS[name][:-1])
    monkeypatch.setattr(pipeline, "check_hardened", lambda *arguments: 0)
    with pytest.raises(VerificationError, match="the proof fails"):
        prove_library(*harden(pair), wipe_length)


def test_own_slots_are_checked_against_the_stock_file(pair, follower):
    (image, manifest), stock = follower, Image(pair[0].read_bytes())
    ((slot, _), (_, other), *rest), (start, size) = manifest.own_slots
    for slots, complaint in (
        (OwnSlots(((slot, other), *rest), (start, size)), "not that of the wrapped export"),
        (manifest.own_slots._replace(read_only=(start, size + 4096)), "leaves writable"),
        (manifest.own_slots._replace(read_only=(0, 0)), "while it is read-only"),
    ):
        with pytest.raises(BreachError, match=complaint):
            check_own_slots(stock, image, replace(manifest, own_slots=slots))


def test_slots_for_members_are_checked_against_the_stock_file(pair, follower):
    (image, manifest), stock = follower, Image(pair[0].read_bytes())
    ((slot, _),) = manifest.member_slots.reserves
    handing_over = (0, Stub(ThroughSlot(0, slot, None), hands_over=True))
    offered = tuple((at, replace(entry, is_offered=not entry.is_frameless)) for at, entry in manifest.entries)
    for changes, complaint in (
        ({"stubs": (handing_over,)}, "must keep leading to a trampoline"),
        ({"entries": offered}, "what it offers"),
        ({"member_slots": manifest.member_slots._replace(read_only=(0, 0))}, "other members is wrong"),
    ):
        with pytest.raises(BreachError, match=complaint):
            check_member_slots(stock, image, replace(manifest, **changes))

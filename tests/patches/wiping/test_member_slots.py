"""A member's call to another goes straight to the function, but only where the caller has reserved enough for it."""

import re
import shutil
import sys

import pytest
from support.building import tool
from support.groups import LOWER, counting, upper
from support.key_on_stack import assert_wiped, counter, library, outcome
from zeroize_rewrite import rewrite_package

FORWARDS = """
long (*volatile chosen)(const unsigned char *) = shallow;
long forwards(const unsigned char *key) { return chosen(key); }
"""
CALLS = """
long forwards(const unsigned char *);
long op(const unsigned char *key) { return shallow(key) + deep(key) + forwards(key); }
long hands_over(const unsigned char *key) { return forwards(key); }
"""
FRAMELESS = """
#include <stdarg.h>
volatile int more;
long listed(const unsigned char *key, ...) {
    va_list rest; va_start(rest, key); long sum = FILL(key);
    for (int n = more; n; n--) sum += va_arg(rest, long);
    return sum; }
"""
# Prints where a slot of the last file leads, from the base of the file that it leads into.
READ_SLOT = """
import ctypes, sys
slot, *paths = sys.argv[1:]
bases = [ctypes.c_size_t.from_address(ctypes.CDLL(path)._handle).value for path in paths]
print(ctypes.c_size_t.from_address(bases[-1] + int(slot, 16)).value - bases[0])
"""


def harden_folder(stock, *names):
    report = rewrite_package(stock, stock.parent / "hard", add=[f"lib{name}" for name in names], cache=False)
    return stock.parent / "hard", {member.path: member.report for member in report.members}


def address(path, name):
    return int(re.search(rf"(\w+) T {name}\n", tool("nm", "-D", path))[1], 16)


def leads_to(folder, name):
    *_, slot = re.findall(rf"(\w+) .*JUMP_SLO.* {name} ", tool("readelf", "-rW", folder / "libupper.so"))  # the PLT's
    return int(tool(sys.executable, "-c", READ_SLOT, slot, folder / "liblower.so", folder / "libupper.so"))


@pytest.fixture(scope="module")
def pair(workshop):
    def make(folder):
        library(folder / "stock", "lower", LOWER + FORWARDS)
        upper(folder / "stock", CALLS)
        return folder / "stock", harden_folder(folder / "stock", "lower", "upper")[0]

    return workshop.once("member slots", (), make)


@pytest.mark.parametrize("name", ["shallow", "deep"])
def test_a_slot_leads_to_the_function_itself(pair, workshop, name):
    stock, hard = pair
    assert leads_to(hard, name) == address(stock / "liblower.so", name) != address(hard / "liblower.so", name)
    assert_wiped(*(outcome(counter(workshop), folder / "libupper.so") for folder in pair))


def test_a_slot_that_a_call_hands_over_to_keeps_its_trampoline(pair):
    assert leads_to(pair[1], "forwards") == address(pair[1] / "liblower.so", "forwards")


def test_a_newer_function_that_needs_more_keeps_its_trampoline(pair, workshop, tmp_path):
    library(tmp_path / "stock", "lower", LOWER.replace("256", "2000") + FORWARDS)
    shutil.copy(pair[0] / "libupper.so", tmp_path / "stock")
    hard, _ = harden_folder(tmp_path / "stock", "lower", "upper")
    shutil.copy(pair[1] / "libupper.so", hard)
    assert leads_to(hard, "shallow") == address(hard / "liblower.so", "shallow")
    assert leads_to(hard, "deep") == address(tmp_path / "stock/liblower.so", "deep")
    assert_wiped(*(outcome(counter(workshop), folder / "libupper.so") for folder in (tmp_path / "stock", hard)))


@pytest.mark.parametrize("fill", ["shallow", "deep"])
def test_a_frameless_function_leaves_the_wipe_to_the_member_that_calls_it(workshop, tmp_path, fill):
    stock = tmp_path / "stock"
    library(stock, "lower", LOWER + FRAMELESS.replace("FILL", fill))
    upper(stock, "long listed(const unsigned char *, ...);" + counting("listed"))
    hard, reports = harden_folder(stock, "lower", "upper")
    assert reports["liblower.so"].entry("listed").stack_arguments is None
    before, after = (outcome(counter(workshop), folder / "libupper.so") for folder in (stock, hard))
    assert before[1] and after[0] and not after[1]


def test_a_dependency_that_is_hardened_in_a_later_round_joins_the_group(workshop, tmp_path):
    stock = tmp_path / "stock"
    library(stock, "lower", LOWER)
    library(stock, "late", "static EXPAND(fill, 15000) long late(char *key) { return key ? fill(key) + 1 : 0; }")
    upper(stock, "long late(const unsigned char *);" + counting("late") + counting("deep", "other"), "-llate")
    hard, reports = harden_folder(stock, "lower", "upper")
    assert [report.group for report in reports.values()] == [["liblate.so", "liblower.so", "libupper.so"]] * 3
    before, after = (outcome(counter(workshop), folder / "libupper.so") for folder in (stock, hard))
    assert before[1] and after[0] and not after[1]


def test_a_member_s_call_of_4_kib_still_runs_on_16_kib_with_room_for_a_signal(workshop, tmp_path):
    stock = tmp_path / "stock"
    library(stock, "lower", "long any(char *k) { volatile char b[*k & 127]; b[0] = 1; return b[0]; }")
    calls = "long any(); long op(char *k) { volatile char b[3700]; b[0] = *k; return *k ? any(k + 1) + b[0] : 0; }"
    library(stock, "upper", calls, "-llower")
    hard, _ = harden_folder(stock, "lower", "upper")
    before, after = (outcome(counter(workshop), folder / "libupper.so") for folder in (stock, hard))
    assert before[0] == after[0] and before[2] <= 4096 < after[2] <= 16384 - 2048

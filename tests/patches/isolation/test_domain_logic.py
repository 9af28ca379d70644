"""The C of the stack pool and the protected heap by itself, and what it must agree on with other code."""

import re

import pytest
from support.building import DRIVERS, tool
from support.runtime_c import assert_in_c, compile_c
from zeroize_patches.x86_64 import domains, embedded
from zeroize_patches.x86_64.isolation.parts import ALLOCATORS
from zeroize_patches.x86_64.stand_ins import DEALLOCATORS

DRIVER = DRIVERS / "domain_logic.c"
OF_A_DOMAIN = "last_used is_locked key key_bits is_watched has_heap age first_stack away cells"
OF_A_CELL = """low size caller suspended thread ticket kind keeps_key protects_heap keeps_callbacks blocks_signals
    is_shrunk"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    own = (f"isolation/{name}.c" for name in ("regions", "stack_pool", "protected_heap"))
    shared = "text.c", "services/messages.c", "symbols/symbols.c", "heap/blocks.c", "heap/zeroing.S", "heap/processor.S"
    return compile_c(tmp_path_factory.mktemp("domain") / "logic", [*own, *shared], DRIVER)


@pytest.mark.parametrize("name", re.findall(r"TEST\((\w+)\);", DRIVER.read_text()))
def test_by_itself(driver, name):
    assert tool(driver, name) == ""


def test_both_languages_have_one_layout():
    values = {name: getattr(domains, name) for name in ("GRANULE", "CELL_COUNT", "THREAD_BITS", "STACK")}
    values |= {"sizeof(struct domain)": domains.DOMAIN_BYTES, "sizeof(struct cell)": domains.CELL_BYTES}
    values["offsetof(struct cell, first)"] = domains.FIRST_CELL
    for kind, fields in (("domain", OF_A_DOMAIN), ("cell", OF_A_CELL)):
        values |= {f"offsetof(struct {kind}, {field})": getattr(domains, field.upper()) for field in fields.split()}
    assert_in_c("isolation/domain.h", values)


def test_the_rest_of_the_layout_is_the_released_one():
    released = {"heap_locks": 0x2040, "copies_stacks": 0x3010, "next_suspect": 0x3048, "cursor": 0x3050}
    released |= {"unused_heap": 0x3058, "redirect": 0x3060, "hooks": 0x3068, "free_lists": 0x3080, "originals": 0x3280}
    assert_in_c("isolation/domain.h", {f"offsetof(struct domain, {field})": at for field, at in released.items()})


def test_each_function_that_is_replaced_has_its_stand_in():
    labels = [label for label in embedded.pieces("isolation") if label.startswith("protecting_")]
    assert {label.removeprefix("protecting_") for label in labels} == {*ALLOCATORS, *DEALLOCATORS}

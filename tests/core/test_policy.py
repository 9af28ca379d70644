"""The policy format, its errors, and how rules merge."""

import re

import pytest
from support.building import ROOT
from zeroize_patches.x86_64.abi import SCALAR, VOID, Results
from zeroize_rewrite._core.knowledge.policy import (
    MAX_FILE_BYTES,
    RETURNS,
    AllowanceRules,
    BufferArgument,
    CallRule,
    FunctionRule,
    PointerRule,
    SecretOutputRule,
    check_names,
    load_policy,
    require_match,
    settle,
)
from zeroize_rewrite._errors import InputError

MANUAL = (ROOT / "docs" / "policy.md").read_text()
EXAMPLE = re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1]
NAMES = {"acme_init", "acme_sign", "acme_free", "acme_log", "acme_abort", "acme_hash", "sha256_block", "sub_1a2b0"}


@pytest.fixture
def load(tmp_path):
    def load(text, version="version = 1\n"):
        path = tmp_path / "policy.toml"
        path.write_bytes(text if isinstance(text, bytes) else (version + text).encode())
        return load_policy(path)

    return load


def test_the_manuals_example(load):
    policy = load(EXAMPLE, version="")
    check_names(policy, NAMES, imports={"hsm_send"})
    assert policy.entries == ("0x1a2b0",)
    assert policy.allowances == AllowanceRules(4096, 2048, 8192, {"hsm_*": 16384})
    assert policy.pointers == (PointerRule("acme_hash", ("sha256_block", "0x2c400")),)
    assert policy.calls == (
        CallRule("acme_sign", ("acme_init",), (BufferArgument(64), BufferArgument(32, secret=True), 32)),
    )
    assert settle([policy], ["acme_sign"]) == FunctionRule(
        ("acme_sign",),
        Results(rax=4),
        0,
        depth=24576,
        isolate=True,
        wipe_heap=True,
        secret_outputs=(SecretOutputRule(1, 64),),
    )
    assert settle([policy], ["acme_log"]).variadic
    assert settle([policy], ["acme_abort"]).waive == "ends the process"
    assert settle([policy], ["sub_1a2b0"]).results == SCALAR


def test_the_manual_lists_every_result_type():
    assert [name for name in RETURNS if f'`"{name}"`' not in MANUAL] == []


def test_a_file_saved_on_windows_reads_the_same(load):
    assert load(b"\xef\xbb\xbf" + EXAMPLE.replace("\n", "\r\n").encode()) == load(EXAMPLE, version="")


def test_the_last_rule_that_speaks_wins_field_by_field(load):
    first = load("""function = [
        {match = "alias", returns = "int", depth = 64, isolate = true, stack_bytes = 8},
        {match = "f*", returns = "void", stack_bytes = 0},
        {match = "other", depth = 1},
    ]""")
    second = load('function = [{match = ["x", "f?n"], isolate = false}]')
    assert settle([first, second], ["fun", "alias"]) == FunctionRule(("fun", "alias"), VOID, 0, depth=64, isolate=False)
    assert settle([second, first], ["fun", "alias"]).isolate is True
    assert settle([first, second], ["Fun", "an_alias"]) == FunctionRule(("Fun", "an_alias"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[functions]]\nmatch = "f"', "unknown key 'functions'; did you mean 'function'?"),
        (
            'function = [{match = "f"}, {match = "g", return = "int"}]',
            "function #2: unknown key 'return'; did you mean 'returns'?",
        ),
        ('function = [{match = "f", returns = "Viod"}]', "did you mean 'void'?"),
        ('function = [{match = "f", returns = "size_t"}]', "choose from void, bool"),
        ('function = [{match = "f", secret_outputs = [{argument = 1, lenght = 2}]}]', "did you mean 'length'?"),
        ('function = [{match = "f", secret_outputs = [{argument = 1}]}]', "either `length` or `length_argument`"),
        ('function = [{match = "f", secret_outputs = [{argument = 0, length = 1}]}]', ">= 1"),
        ('function = [{match = "f", waive = " "}]', "needs the reason"),
        ('function = [{match = "f", waive = true}]', "waive: expected `str`"),
        ('function = [{match = "f", depth = "4 KiB"}]', "depth: expected `int`"),
        ('function = [{match = "f", depth = -1}]', ">= 0"),
        ('function = [{match = "f", depth = 1_000_000_000_000_000_000_000}]', "<= 8388608"),
        ('function = [{match = "f", stack_bytes = 12}]', "multiple of 8"),
        ("function = [{match = []}]", "length >= 1"),
        ('function = [{returns = "int"}]', "missing key `match`"),
        ('[function]\nmatch = "f"', "write [[function]]"),
        ("[allowances]\ncallbacks = 1", "did you mean 'callback'?"),
        ("[allowances.imports]\nf = 1.5", "allowances, imports: expected `int`"),
        ('entries = ["0x12g"]', "not a hexadecimal address"),
        ('pointer = [{function = "f", target = ["g"]}]', "did you mean 'targets'?"),
        ('call = [{function = "f", arguments = [{size = 1, secrets = true}]}]', "did you mean 'secret'?"),
        ('"\\u001b[2J\\n - at `$.x`" = 1', "unknown key"),
        ('release = [{function = "f"}]', "exactly one of `size`, `size_argument` and `size_function`"),
        ('release = [{function = "f", size = 8, size_argument = 2}]', "release #1: give exactly one"),
        ('release = [{function = "f", size_arg = 2}]', "did you mean 'size_argument'?"),
        ('release = [{function = "f", size_argument = 1}]', "both the block and its size"),
        ('release = [{function = "f", size = 0}]', ">= 1"),
        ('release = [{function = "f", size = "block_size"}]', "size: expected `int`"),
        ('release = [{function = "f", size = 8, argument = 7}]', "<= 6"),
        ('release = [{function = "f", size = 8, keep = 8}]', "leaves nothing"),
        ('release = [{function = "f", size = 8, size_bits = 64}]', "not for a constant"),
        ('release = [{function = "f", size_argument = 2, size_bits = 4}]', "size_bits"),
        ('release = [{function = "f", size = 8, size_function_arguments = [1]}]', "needs a `size_function`"),
        ('release = [{function = ["f", "0xg"], size = 8}]', "not a hexadecimal address"),
        ("release = [{size = 8}]", "missing key `function`"),
        ('[release]\nfunction = "f"', "write [[release]]"),
        ("match = f", "not valid TOML: Invalid value (at line 2"),
        pytest.param("x = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param(b"#" * (MAX_FILE_BYTES + 1), "larger than the limit", id="large"),
        (b"", "has no version"),
        (b"version = 2", "has version 2"),
        ("version = 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_mistake_is_named_in_one_line(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)) as error:
        load(text)
    assert "policy.toml" in str(error.value) and str(error.value).isprintable()


def test_an_unreadable_file_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "missing.toml"):
        with pytest.raises(InputError, match="cannot read policy"):
            load_policy(path)


@pytest.mark.parametrize(
    ("text", "nearest"),
    [
        ('function = [{match = ["acme_*", "acme_sing"]}]', "acme_sign"),
        ('function = [{match = "ACME_SIG*"}]', "acme_sign"),
        ('pointer = [{function = "acme_hsah", targets = ["0x10"]}]', "acme_hash"),
        ('pointer = [{function = "*", targets = ["sha256_bl*"]}]', "sha256_block"),
        ('entries = ["acme_fre"]', "acme_free"),
        ('call = [{function = "acme_sign", setup = ["acme_int"]}]', "acme_init"),
        ("allowances.imports.hsm_sned = 1", "hsm_send"),
    ],
)
def test_a_name_that_matches_nothing_suggests_the_nearest(load, text, nearest):
    with pytest.raises(InputError, match=f"did you mean '{nearest}'"):
        check_names(load(text), NAMES, imports={"hsm_send"})


def test_an_option_that_matches_nothing_is_named():
    require_match("acme_[fs]*", NAMES, "--only")
    with pytest.raises(InputError, match=r"^--only 'zz\[' matches nothing in the library$"):
        require_match("zz[", NAMES, "--only")

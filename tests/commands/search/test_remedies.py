"""A find in a register that may hold a result has a remedy of its own."""

import pytest
from zeroize_rewrite._search.remedies import remedy


@pytest.mark.parametrize("is_under_run", [False, True])
def test_only_a_result_register_is_settled_by_a_header(is_under_run):
    names = ["rax", "rdx", "xmm0", "ymm1", "zmm0", "st0", "rcx", "xmm2", "zmm10", "k1", None]
    settled = [name for name in names if "--header" in remedy("register", None, is_under_run, name)]
    assert settled == names[:6]

"""A mark may find no frame or a wrong one, and a longjmp or an exception may pass the wipe that it then makes."""

import pytest
from support.running import assert_clean, assert_no_secret, run_both
from zeroize_rewrite import InputError, Options
from zeroize_rewrite._cli import main

BOTH = pytest.mark.parametrize("distrust", [False, True], ids=["default", "distrust"])
KNOWN_LIMIT = pytest.mark.xfail(strict=True, reason="docs/guarantee.md names this; --distrust-hints covers it")


@pytest.fixture
def misled(workshop, harden):
    def misled(scenario, distrust):
        stock = workshop.library("misled")
        hardened = harden(stock, returns="scalar", distrust_hints=distrust, isolate=False)
        return hardened.report, run_both(workshop.driver("misled"), stock, hardened.path, scenario)

    return misled


@pytest.mark.parametrize("distrust", [pytest.param(False, marks=KNOWN_LIMIT), True], ids=["default", "distrust"])
def test_a_frame_that_an_inner_call_left_behind_spares_no_wipe(misled, distrust):
    assert_no_secret(*misled("abandoned_inner_call", distrust)[1])


@BOTH
def test_a_longjmp_inside_the_library_is_covered(misled, distrust):
    assert_clean(*misled("longjmp_inside", distrust)[1])


@BOTH
def test_an_exception_wipes_a_computed_frame_whose_hints_were_lost(misled, distrust):
    _, (before, after) = misled("exception_after_lost_hints", distrust)
    assert before.figures["secret"] > after.figures["secret"] == 0


@BOTH
def test_the_report_counts_the_frames_that_marks_add(misled, distrust):
    report, (before, after) = misled("three_marks", distrust)
    assert_clean(before, after)
    assert 0 < after.calls[0].depth - before.calls[0].depth <= report.entry("digs_through_three_marks").extra_stack
    assert report.settings.distrust_hints == distrust


def test_the_summary_says_that_a_recursion_takes_more(workshop, capsys):
    main([str(workshop.library("misled")), "--dry-run", "--distrust-hints"])
    assert "for each further level of a recursion" in capsys.readouterr().out


def test_a_limit_on_the_stack_is_refused():
    with pytest.raises(InputError, match="--extra-stack cannot hold"):
        Options(distrust_hints=True, extra_stack=8192)

"""A mark may find several calls open, and a longjmp or an exception may pass the wipe that it then makes."""

import pytest
from support.running import assert_clean, assert_no_secret, run_both
from zeroize_rewrite import InputError, Options
from zeroize_rewrite._cli import main

BOTH = pytest.mark.parametrize("distrust", [False, True], ids=["default", "distrust"])


@pytest.fixture
def misled(workshop, harden):
    def misled(scenario, distrust):
        stock = workshop.library("misled")
        hardened = harden(stock, returns="scalar", distrust_hints=distrust, isolate=False)
        return hardened.report, run_both(workshop.driver("misled"), stock, hardened.path, scenario)

    return misled


@BOTH
def test_a_frame_that_an_inner_call_left_behind_spares_no_wipe(misled, distrust):
    assert_no_secret(*misled("abandoned_inner_call", distrust)[1])


@BOTH
@pytest.mark.parametrize("scenario", ["longjmp_inside", "longjmp_inside_without_frame"])
def test_a_longjmp_inside_the_library_is_covered(misled, distrust, scenario):
    assert_clean(*misled(scenario, distrust)[1])


def test_a_longjmp_inside_the_library_is_covered_beside_an_abandoned_call(misled):
    assert_no_secret(*misled("longjmp_inside_after_abandoned_call", False)[1])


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

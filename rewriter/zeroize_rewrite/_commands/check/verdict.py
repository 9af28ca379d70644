"""What the rounds show, taken together."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from zeroize_rewrite._app.build import NO_CRYPTO
from zeroize_rewrite._evidence.comparison import row_name, sought_rows
from zeroize_rewrite._evidence.pack import as_plain_text
from zeroize_rewrite._reports.evidence import Evidence, Round, SearchRun, TestOutcome
from zeroize_rewrite._reports.limits import with_limits
from zeroize_rewrite._reports.text import counted, listed

from .rounds import Trial

_NAMES_SHOWN = 3


def with_rounds(pack: Evidence, stock: Trial, hardened: Sequence[Trial], limits: Sequence[str]) -> Evidence:
    """`pack` was made from the searches of these trials, in this order. `limits` are those of the folder."""
    pairs = zip([stock, *hardened], pack.searches, strict=True)
    rounds = [_round(number, trial, run, stock) for number, (trial, run) in enumerate(pairs)]
    # That gap of `app` is a guess that a module was missed, and here the loaded ones were seen.
    guesses = [claim for claim in pack.open_points if NO_CRYPTO in claim.text]
    pack = replace(pack, open_points=[c for c in pack.open_points if c not in guesses], limits=[*guesses, *pack.limits])
    outcome, headline = _conclusion(pack, rounds, limits)
    return as_plain_text(replace(pack, rounds=rounds, outcome=outcome, headline=headline))


def _round(number: int, trial: Trial, run: SearchRun, stock: Trial) -> Round:
    search, exercise = trial.search, trial.exercise
    return Round(
        number=number,
        report=run.report,
        sought=len(search.secrets),
        found=sum(bool(secret.finds) for secret in search.secrets),
        places=dict(Counter(find.place for find in search.finds).most_common()),
        learned=[secret for secret in search.secrets if secret.state],
        failure=trial.failure,
        doubt=next(_doubts(trial, run, stock), None) if number else None,
        attempts=exercise.attempts if exercise else None,
        use_seconds=exercise.seconds if exercise else None,
        processor_seconds=trial.conduct.processor_seconds,
        peak_bytes=trial.conduct.peak_bytes,
    )


def _doubts(trial: Trial, run: SearchRun, stock: Trial) -> Iterator[str]:
    """Why it shows nothing that a hardened round found nothing."""
    if not run.is_complete:
        yield next(
            (f"not all was searched: {gap.reason}" for gap in trial.search.unsearched), "the search was not complete"
        )
    if not run.hardened_files and not run.wipes_heap:
        yield "the program had loaded nothing that was hardened"
    seen = {row_name(secret.name) for secret in stock.search.secrets if secret.finds}
    if missed := sorted(seen.difference(sought_rows(trial.search))):
        yield f"there was no new {listed(missed, _NAMES_SHOWN)} to look for"


def _conclusion(pack: Evidence, rounds: Sequence[Round], limits: Sequence[str]) -> tuple[TestOutcome, str]:
    stock, *hardened = rounds
    before = f"The stock program kept {stock.found:,} of {counted(stock.sought, 'secret')}."
    if not stock.found:
        before = "No secret was ever seen in the stock program."
    total = counted(len(hardened), "round")
    failed = next((f"In round {each.number}, {each.failure}." for each in hardened if each.failure), None)
    if leaks := [each for each in hardened if each.found]:
        return "left", f"{before} Hardened, it kept a secret in {len(leaks):,} of {total}. {failed or ''}".rstrip()
    if failed:
        return "failed", f"The hardened program did not work as the stock one does. {failed}"
    if not stock.found:
        return "not shown", f"{before} A secret that was never seen proves nothing, though none was found in {total}."
    if doubt := next((f"in round {each.number} {each.doubt}" for each in hardened if each.doubt), None):
        return "not shown", f"{before} Hardened, it showed none, but {doubt}."
    if pack.outcome != "gone":
        return pack.outcome, pack.headline
    worked = "worked" if stock.attempts else "ran without a failure"
    headline = f"{before} Hardened, it kept none in {total}, and {worked} each time."
    if unseen := [row.name for row in pack.secrets if not (row.before and row.before.found)]:
        headline += f" Never seen in the stock program, so this proves nothing about: {listed(unseen, _NAMES_SHOWN)}."
    if any(key.state == "in use" for each in hardened for key in each.learned):
        headline += " Keys that were still in use are listed, and their live copies do not count."
    if pack.open_points:
        headline += f" But with {counted(len(pack.open_points), 'open point')}, another use may still leave a secret."
    elif limits:
        headline += f" {with_limits('There is no gap', limits)}"
    return "gone", headline

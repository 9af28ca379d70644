"""`check` from start to end."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from zeroize_rewrite._app.build import AppRequest, build_app
from zeroize_rewrite._app.folder import RUN, check_folder
from zeroize_rewrite._batch.heap_wipe import WIPE
from zeroize_rewrite._batch.survey import check_user_files
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._evidence.pack import make_pack
from zeroize_rewrite._evidence.page import evidence_page
from zeroize_rewrite._evidence.sources import Sources
from zeroize_rewrite._evidence.statement import statement
from zeroize_rewrite._progress import Progress
from zeroize_rewrite._reports.evidence import Evidence
from zeroize_rewrite._reports.search import Search
from zeroize_rewrite._reports.text import clipped
from zeroize_rewrite._search.run import SearchRequest
from zeroize_rewrite._system.outputs import check_writable, write_all

from .rounds import Rounds, Trial
from .verdict import with_rounds

PAGE, STATEMENT, SEARCHES = "evidence.html", "evidence.json", "searches"
_MOST_ROUNDS = 1000
_LONGEST_QUOTE = 200


@dataclass(frozen=True, kw_only=True, repr=False)
class CheckRequest:
    search: SearchRequest
    app: AppRequest
    use: str | None
    rounds: int
    timeout: float

    def check(self) -> None:
        if not self.search.command:
            raise InputError("put the program and its arguments after --; see `zeroize-rewrite check --help`")
        self.search.check()
        if not 1 <= self.rounds <= _MOST_ROUNDS:
            raise InputError(f"--rounds must be from 1 to {_MOST_ROUNDS:,}")
        if not 0 < self.timeout < float("inf"):
            raise InputError("--timeout takes a number of seconds above 0")
        if self.use is not None and not self.use.strip():
            raise InputError("the command of --use is empty")
        if self.use is not None and self.search.after is not None:
            raise InputError("give --use or --after, since each says when to search")
        check_folder(self.app.folder)
        check_user_files(self.app.options)


def outputs(folder: Path) -> list[Path]:
    return [folder / PAGE, folder / STATEMENT, folder / SEARCHES / "stock.json"]


def run_check(request: CheckRequest, progress: Progress) -> tuple[Evidence, list[Search], Sequence[str]]:
    """Also gives the searches of the hardened rounds, and the folder's limits."""
    request.check()
    folder = request.app.folder
    page, as_statement, stock_report = outputs(folder)
    check_writable(outputs(folder), [])
    rounds = Rounds(request.search, request.use, request.timeout, progress)
    stock = _stock_trial(rounds, request.rounds, progress)
    limits = build_app(_for_what_was_loaded(request.app, stock), progress).limits
    for outdated in (page, as_statement, stock_report, *stock_report.parent.glob("round-*.json")):
        outdated.unlink(missing_ok=True)
    hardened: list[Trial] = []
    for number in range(1, request.rounds + 1):
        progress.begin(f"round {number} of {request.rounds}, hardened")
        hardened.append(trial := rounds.run(folder.absolute() / RUN))
        if trial.exercise and trial.exercise.is_out_of_time:  # each further round would take as long
            break
    after = {stock_report.with_name(f"round-{n}.json"): trial.search.to_json() for n, trial in enumerate(hardened, 1)}
    write_all({stock_report: stock.search.to_json(), **after})
    pack = make_pack(Sources([folder], [stock_report], list(after), are_sides_known=True))
    pack = with_rounds(pack, stock, hardened, limits)
    write_all({page: evidence_page(pack).encode(), as_statement: statement(pack).encode()})
    return pack, [trial.search for trial in hardened], limits


def _stock_trial(rounds: Rounds, most: int, progress: Progress) -> Trial:
    """What a program leaves may differ from run to run, so it gets as many tries to show a secret as it gets later."""
    for number in range(1, most + 1):
        progress.begin("searching the stock program" + (f" again, try {number} of {most}" if number > 1 else ""))
        trial = _working(rounds.run())
        if trial.secret_set.has_only_old_key_logs():
            rounds.are_key_logs_fixed = True
            trial = _working(rounds.run())
        if trial.search.finds:
            break
        trial.secret_set.require_key_logs()
    return trial


def _working(stock: Trial) -> Trial:
    if any(os.path.basename(file.path) == WIPE for file in stock.search.files):
        raise InputError("the program already runs under `run`; give the stock command")
    if stock.failure:
        lines = stock.secret_set.redacted(stock.exercise.output).strip().splitlines() if stock.exercise else []
        last = f"; the last words of --use were: {clipped(lines[-1], _LONGEST_QUOTE)}" if lines else ""
        raise InputError(f"the test fails before anything is hardened: {stock.failure}{last}")
    return stock


def _for_what_was_loaded(request: AppRequest, stock: Trial) -> AppRequest:
    """A file that is gone by now, or was replaced, cannot be the one that the next start loads."""
    loaded = [Path(name) for name in stock.conduct.code if not name.endswith(" (deleted)") and os.path.isfile(name)]
    variables = {name: ":".join(filter(None, values)) for name, values in stock.conduct.loader_variables.items()}
    return replace(request, loaded=loaded, loader_variables=variables)

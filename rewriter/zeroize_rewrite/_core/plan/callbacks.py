"""Finds the calls that leave a private stack for the caller's: those that may reach a callback, or may wait."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from zeroize_analysis import libc
from zeroize_analysis.elf.structures import DT
from zeroize_analysis.facts import CallSite, Function, Instruction, Problem
from zeroize_patches.specs import CallbackSite, CallerStackCall, CallerStackKind, Moved, Trampoline

from zeroize_rewrite._reports.text import some

from .analysed import AnalysedLibrary
from .outgoing import Outgoing

# These wait, read or hand on the signal mask, or run the program's handlers. None takes a floating-point argument.
_WAITING_NAMES = """
    read readv pread pread64 write writev __read_chk recv recvfrom recvmsg recvmmsg __recv_chk __recvfrom_chk send
    sendto sendmsg sendmmsg accept accept4 connect poll ppoll __poll_chk __ppoll_chk select pselect epoll_wait
    epoll_pwait ioctl fcntl fcntl64 flock lockf syscall getaddrinfo getnameinfo gethostbyname getpass
    fgets fread fgetc getc getchar getline getdelim __getdelim __fgets_chk __fread_chk
    sleep usleep nanosleep clock_nanosleep pause sched_yield thrd_sleep
    pthread_cond_wait pthread_cond_timedwait pthread_cond_clockwait pthread_barrier_wait pthread_join
    pthread_timedjoin_np sem_wait sem_timedwait sem_clockwait semop msgrcv msgsnd mq_receive mq_timedreceive cnd_wait
    cnd_timedwait thrd_join _ZNSt6thread4joinEv _ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE
    wait waitpid waitid wait3 wait4 system popen pclose
    pthread_create thrd_create _ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE
    fork daemon forkpty posix_spawn posix_spawnp execl execle execlp execv execve execvp execvpe fexecve
    sigprocmask pthread_sigmask sigpending sigsuspend sigwait sigwaitinfo sigtimedwait raise kill pthread_kill sigqueue
    setuid setgid seteuid setegid setreuid setregid setresuid setresgid setgroups initgroups
    pthread_exit thrd_exit exit quick_exit abort __assert_fail longjmp _longjmp siglongjmp __longjmp_chk"""
# These seldom wait, so they leave the private stack only when they must.
_ATTEMPTS = {
    "pthread_mutex_lock": "pthread_mutex_trylock",
    "pthread_rwlock_rdlock": "pthread_rwlock_tryrdlock",
    "pthread_rwlock_wrlock": "pthread_rwlock_trywrlock",
}
WAITING = frozenset([*_WAITING_NAMES.split(), *_ATTEMPTS])
_MOST_COPIED = 8192
_MOST_NAMED = 20
_OWN_USE = 512  # bytes of the caller's stack that the added code uses, beside the allowance
_UNVERSIONED = 1


@dataclass(frozen=True)
class CallerStackCalls:
    by_site: Mapping[int, CallerStackCall] = field(default_factory=dict)
    setjmps: frozenset[int] = frozenset()
    staying: tuple[Problem, ...] = ()  # calls that would leave, and cannot


@dataclass(frozen=True)
class PointerCalls:
    sites: tuple[CallbackSite, ...]
    in_detours: Mapping[int, CallerStackCall]
    staying: tuple[Problem, ...]


def is_kept(name: str) -> bool:
    """Whether an import stays on the private stack when a pointer leads to it."""
    return libc.is_known(name) and name not in WAITING and name != libc.TLS_DESCRIPTOR


def plan_caller_stack_calls(library: AnalysedLibrary, entries: Iterable[Trampoline]) -> CallerStackCalls:
    outgoing = Outgoing(library)
    copied = {entry.real: entry.copied for entry in entries if entry.isolated}
    planned, setjmps, staying = dict[int, CallerStackCall](), set[int](), []
    provided = _provided_by_the_program(library)
    for function in (library.program.functions[address] for address in sorted(library.reachable(copied))):
        for call in function.calls:
            if call.route == "slot" and libc.SETJMPS.intersection(call.imports):
                setjmps.add(call.address)
            kind = _kind(call, provided)
            if kind is None:
                continue
            size = _stack_bytes(function, call, copied, outgoing)
            if size is None or size > _MOST_COPIED:
                staying.append(Problem("its stack arguments cannot be counted", call.address))
            elif call.is_tail and call.route == "pointer" and library.room.jump_target(call.address) is None:
                staying.append(Problem("it has no room for a detour", call.address))
            else:
                allowance = max(library.assumptions.outside(call).values(), default=0)
                leaving = CallerStackCall(size, max(library.budget.allow(allowance + _OWN_USE) - _OWN_USE, 0), kind)
                if kind == "wait":
                    leaving = leaving._replace(attempt=_ATTEMPTS.get(call.imports[0], ""))
                planned[call.address] = max(leaving, planned.get(call.address, leaving))
    return CallerStackCalls(planned, frozenset(setjmps), tuple(staying))


def _provided_by_the_program(library: AnalysedLibrary) -> set[str]:
    """Imports that have no version and that no dependency was seen to define, such as a Go program's exports."""
    image = library.image
    versions = image.unpack(f"<{len(image.symbols)}H", image.tags[DT.VERSYM]) if DT.VERSYM in image.tags else ()
    versioned = {index for index, version in enumerate(versions) if version > _UNVERSIONED}
    names = (s.name for index, s in enumerate(image.symbols) if not s.defined and index not in versioned)
    return {name for name in names if name not in library.allowances.found and not libc.is_known(name)}


def _kind(call: CallSite, provided: Collection[str]) -> CallerStackKind | None:
    if call.route == "pointer":
        if not call.is_open and not call.imports:
            return None
        return "jump" if call.is_tail else "call"
    if call.route != "slot" or call.functions or not call.imports:
        return None
    if call.imports[0] in WAITING:
        return "wait"
    return "import" if call.imports[0] in provided else None


def _stack_bytes(function: Function, call: CallSite, copied: Mapping[int, int], outgoing: Outgoing) -> int | None:
    facts = [libc.describe(name) for name in call.imports]
    if not call.is_open and not any(each.has_stack_arguments for each in facts):
        return 0
    if not call.is_tail:
        return outgoing.at_call(function, call)
    chain, pending = set(), [function.address]
    while pending:
        if (address := pending.pop()) not in chain:
            chain.add(address)
            pending += outgoing.jumpers(address)
    inside = outgoing.into(function.address)
    return None if inside is None else max(inside, *(copied.get(address, 0) for address in chain))


def place_pointer_calls(
    library: AnalysedLibrary, planned: CallerStackCalls, hooked: Collection[int], others: Mapping[int, CallbackSite]
) -> PointerCalls:
    """A call through a pointer is mostly too short for a direct call, so the instructions before it move.

    Where they cannot, or a detour for one of the `hooked` instructions needs them, the call moves into a detour too.
    One of the `others`, which are given without their instructions, then stays as it is.
    """
    room, calls = (
        library.room,
        {at: leaving for at, leaving in sorted(planned.by_site.items()) if leaving.kind == "call"},
    )
    in_place = {at: window for at in calls if (window := room.ending_in_call(at))}
    in_detours, displaced = dict[int, CallerStackCall](), [at for at in calls if at not in in_place]
    while calls:
        in_detours |= {at: calls[at] for at in displaced if room.fits_call(at)}
        taken = {at for window in room.windows({*hooked, *in_detours}) for at in range(window.start, window.end)}
        displaced = [at for at, window in in_place.items() if not taken.isdisjoint(range(window.start, window.end))]
        if not displaced:
            break
        for at in displaced:
            del in_place[at]

    def moved(each: Instruction) -> Moved:
        code = library.image.read(each.address, each.size)
        return Moved(each.address, code, each.mnemonic, each.text, room.refers_to(each))

    sites = [CallbackSite(tuple(map(moved, window.instructions)), calls[at]) for at, window in in_place.items()]
    taken = {at for window in room.windows({*hooked, *in_detours}) for at in range(window.start, window.end)}
    for at in sorted(others.keys() - calls.keys()):
        if (window := room.ending_in_call(at)) and taken.isdisjoint(range(window.start, window.end)):
            sites.append(others[at]._replace(instructions=tuple(map(moved, window.instructions))))
    unpatchable = (
        Problem("it has no room for a detour", at) for at in calls if at not in in_place and at not in in_detours
    )
    return PointerCalls(tuple(sites), in_detours, (*planned.staying, *unpatchable))


def describe_staying(staying: Sequence[Problem]) -> tuple[str, ...]:
    notes = []
    for reason in sorted({problem.reason for problem in staying}):
        sites = sorted({problem.address for problem in staying if problem.reason == reason})
        named = some([hex(site) for site in sites], _MOST_NAMED)
        notes.append(f"a callback stays on the private stack at the call at {named}: {reason}")
    return tuple(notes)

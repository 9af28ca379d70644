"""The emitted code keeps the protocol of hints and trails, in every order of events up to a bound.

(a) When a covered call returns, all the stack that it and its marks asked for is wiped.
(b) No call writes to memory that was not asked for on its own stack while it was open.
(c) Once all calls have returned, the next one is an owner.
(d) Code that runs outside any trampoline cannot make a call break (a) or (b).
"""

from dataclasses import replace

import pytest
from support.breaks import break_emitter
from support.protocol_model import CLOCK, Fibre, Model, Scenario, ViolationError
from zeroize_patches.specs import Settings
from zeroize_patches.x86_64.memory import HINT_BITS
from zeroize_patches.x86_64.wiping import frames, hints, marks, registers, trail
from zeroize_patches.x86_64.wiping.hints import GRANULE

BORDER, WINDOW = 0x7FFE_4800_0000, GRANULE << HINT_BITS
HIGH = (1 << 48) + 64 * GRANULE
DIRTY, OVERREACH, SLOW, TORN = "not wiped", "not asked for", "stays slow", "without a lock"


def fibre(stack, offsets, *events, border=BORDER):
    return Fibre(stack, tuple(border + offset + 8 for offset in offsets), events)


ACROSS = (1280, 512, -256)  # two places above a border, and one below it
SHORT, LONG = ACROSS[1:], (*ACROSS, -GRANULE - 256)
PLAIN = ("tracked", "quick mark")
JUMPING = (*PLAIN, "tail jump")  # with two places, only a jump can ask for more than the call did
EVERY_MARK = ("mark", "quick mark", "sweeping mark", "tail jump", "alloca")
DEEP = (2048, *ACROSS, -1024)
ABANDONED_BELOW = ((0, "enter", "tracked", 3, 4), (0, "longjmp", 0), (0, "enter", "tracked", 0, 2))
CROSSED_BEFORE = ((0, "enter", "frameless", 0, 1), (0, "leave"))
IGNORING = Settings(signals="ignore")
SCENARIOS = {
    "every kind of call": Scenario((fibre("a", ACROSS, "tracked", "frameless", *EVERY_MARK, "longjmp"),), 3),
    "abandoned calls": Scenario((fibre("a", ACROSS, *PLAIN, "longjmp"),), 4),
    "three granules": Scenario((fibre("a", LONG, *PLAIN, "longjmp"),), 3),
    "uncovered code": Scenario((fibre("a", ACROSS, *PLAIN, "uncovered", "longjmp"),), 3),
    "copied stacks": Scenario((fibre("a", ACROSS, *PLAIN, "frameless"),) * 2, 3),
    "frameless calls": Scenario((fibre("a", ACROSS, "frameless", "quick mark", "longjmp"),), 4),
    "adjacent stacks": Scenario(
        (fibre("a", (*ACROSS, -1024), *PLAIN), fibre("b", (-2048, -2816), *JUMPING, "uncovered")), 3
    ),
    "threads on adjacent stacks": Scenario((fibre("a", SHORT, *JUMPING), fibre("b", (-1280,), "tracked")), 3, 1),
    "threads that share hints": Scenario(
        (fibre("a", SHORT, *JUMPING), fibre("b", SHORT, *JUMPING, border=BORDER - WINDOW)), 3, 1
    ),
    "stacks that share 32 bits": Scenario(
        (fibre("a", ACROSS, *PLAIN), fibre("b", SHORT, *JUMPING, "uncovered", border=BORDER + (1 << 32))), 3
    ),
    "signals": Scenario((fibre("a", ACROSS, *PLAIN, "signal", "longjmp"),), 3, 1),
    "uncovered handlers": Scenario((fibre("a", ACROSS, *PLAIN, "uncovered", "signal"),), 2, 1),
    "signals above an abandoned call": Scenario(
        (fibre("a", DEEP, "quick mark", "signal", "longjmp"),), 3, 1, ABANDONED_BELOW
    ),
    "threads after a crossing": Scenario(
        (fibre("a", (*SHORT, -1024), "frameless", "quick mark"), fibre("b", (-2048,), "tracked")), 3, 1, CROSSED_BEFORE
    ),
    "a full trail": Scenario((fibre("a", ACROSS, "tracked", *EVERY_MARK, "longjmp"),), 3, free_leaves=0),
    "a trail that fills": Scenario((fibre("a", ACROSS, *PLAIN, "frameless"),), 4, free_leaves=2),
    "the end of the table": Scenario((fibre("a", ACROSS, *PLAIN, "longjmp", border=0x7FFE << 32),), 3, can_own=False),
    "a stack above 47 bits": Scenario((fibre("a", (*ACROSS, -1024), *JUMPING, border=HIGH),), 3, can_own=False),
    "a high stack that mirrors another": Scenario(
        (fibre("a", SHORT, *JUMPING), fibre("b", SHORT, *JUMPING, border=BORDER + (1 << 49))), 3, can_own=False
    ),
    "uncovered code on a copied stack": Scenario(
        (fibre("a", ACROSS, *JUMPING), fibre("a", ACROSS, "uncovered", *EVERY_MARK)), 3
    ),
    "signals in a frameless call": Scenario(
        (fibre("a", ACROSS, "frameless", "quick mark", "signal", "longjmp"),), 2, 1
    ),
    "signals as rsp moves": Scenario((fibre("a", SHORT, "tracked", "alloca", "tail jump", "signal", "longjmp"),), 3, 1),
    "the tripwire": Scenario((fibre("a", ACROSS, *PLAIN, "longjmp"),), 3, settings=Settings()),
    "distrusted hints": Scenario(
        (fibre("a", ACROSS, *PLAIN, "tail jump", "longjmp"),),
        3,
        settings=replace(IGNORING, distrusts_hints=True),
        can_own=False,
    ),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_protocol_holds(name):
    assert Model(SCENARIOS[name]).explore() > 100


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_it_holds_for_one_more_call_or_mark(name):
    assert Model(replace(SCENARIOS[name], asks=SCENARIOS[name].asks + 1)).explore() > 1000


@pytest.mark.slow
@pytest.mark.parametrize("name", ["threads that share hints", "threads after a crossing", "signals"])
def test_it_holds_for_two_interruptions(name):
    assert Model(replace(SCENARIOS[name], interruptions=2)).explore() > 1000


UNCROSS = f"and word ptr [rdx + rsi*8 + {hints.STATE}], {0xFFFF - hints.CROSSED}"
# The emitter to break, the text to replace in what it emits, the scenario that shows it, and the complaint.
BREAKS = {
    "a guest is not counted": (frames, "claim", r"lock add word.*", "", "abandoned calls", DIRTY),
    "a guest stays counted": (frames, "release", r"lock sub word.*", "", "abandoned calls", SLOW),
    "a guest is counted without a lock": (frames, "claim", r"lock add", "add", "abandoned calls", TORN),
    "an owner takes its granule without a lock": (frames, "claim", "lock cmpx", "cmpx", "abandoned calls", TORN),
    "a frameless call is not counted": (frames, "without_frame", r"lock (add|sub).*", "", "copied stacks", DIRTY),
    "a frameless call follows no trail": (
        frames,
        "without_frame",
        "jmp @follow_trail",
        "ret",
        "frameless calls",
        DIRTY,
    ),
    "a frameless call has no time": (
        frames,
        "without_frame",
        "sub r10, rcx",
        "xor r10d, r10d",
        "frameless calls",
        OVERREACH,
    ),
    "a quick mark believes any hint": (marks, "_compare_floor", "cmp r10.*", "clc", "abandoned calls", DIRTY),
    "a quick mark's routine believes any hint": (
        marks,
        "mark",
        "jb @mark_slowly\n",
        "clc\n",
        "every kind of call",
        DIRTY,
    ),
    "a mark overlooks guests": (
        marks,
        "mark",
        r"(sub rcx, rax +;)",
        r"shl rax, 16\nshr rax, 16\n\1",
        "abandoned calls",
        DIRTY,
    ),
    "a mark lays no trail": (trail, "routines", r"mov qword ptr \[rsi \+ rax\], rdi", "", "abandoned calls", DIRTY),
    "a trail crosses nothing": (trail, "routines", r"lock or word.*", "", "adjacent stacks", DIRTY),
    "a full trail is kept quiet": (trail, "routines", r"mov dword ptr \[rdx - \d+\], 1", "", "a full trail", DIRTY),
    "an older trail is followed": (trail, "routines", r"(\[rsi \+ rax\]), r10", r"\1, 0", "abandoned calls", OVERREACH),
    "an owner overlooks the trail": (registers, "finish", r"jne @\S+\.rare", "", "copied stacks", DIRTY),
    "an owner keeps its lower granules": (frames, "release", "jmp @release.granule", "", "three granules", SLOW),
    "an owner takes an owned granule": (hints, "routines", "jne @take_below.refused", "clc", "adjacent stacks", DIRTY),
    "a count passes for an address": (
        trail,
        "routines",
        "lock or byte.*",
        "",
        "a high stack that mirrors another",
        DIRTY,
    ),
    "a crossing stays": (hints, "routines", "lock and word.*", "", "three granules", SLOW),
    "one crossing is cleared at a time": (
        hints,
        "routines",
        "jmp @settle.descend",
        "jmp @settle.done",
        "three granules",
        SLOW,
    ),
    "a crossing is cleared under a guest": (hints, "routines", r"test ax, ax\s+jne .*", "", "adjacent stacks", DIRTY),
    "a crossing is cleared under an owner": (hints, "routines", r"cmp ax, 1\s+je .*", "", "adjacent stacks", DIRTY),
    "a crossing is cleared at one look": (
        hints,
        "routines",
        r"j\w+ @settle.busy",
        "",
        "threads after a crossing",
        DIRTY,
    ),
    "a crossing is cleared on the way down": (
        hints,
        "routines",
        "call @take_below",
        f"lock {UNCROSS}\ncall @take_below",
        "signals above an abandoned call",
        DIRTY,
    ),
    "a tail jump keeps its frame's floor": (
        marks,
        "mark",
        r"mov qword ptr \[rbp - 8\], r11",
        "",
        "a full trail",
        DIRTY,
    ),
    "a sweep trusts any floor": (marks, "sweep", "jb @sweep_now", "", "a full trail", DIRTY),
}


@pytest.mark.parametrize("name", BREAKS)
def test_a_break_of_each_rule_is_found(monkeypatch, name):
    *change, scenario, complaint = BREAKS[name]
    break_emitter(monkeypatch, *change)
    with pytest.raises(ViolationError, match=complaint):
        Model(replace(SCENARIOS[scenario], can_own=complaint == SLOW)).explore()


@pytest.mark.parametrize(
    "scenario",
    [SCENARIOS["a full trail"], Scenario((fibre("a", ACROSS, "frameless", "quick mark", "longjmp"),) * 2, 3)],
    ids=["a full trail", "a second frameless call at the same place"],
)
def test_each_stated_gap_is_needed(scenario):
    Model(scenario).explore()
    with pytest.raises(ViolationError, match=f"(?s){DIRTY}.*longjmp"):
        Model(replace(scenario, has_excuses=False)).explore()


@pytest.mark.parametrize("ticks", [(1 << 31) - 3, (1 << 32) - 3])
def test_an_old_trail_never_looks_new_again(ticks):
    """A busy process lays this many trails within minutes."""
    deep = ((0, "enter", "tracked", 0, 0), (0, "enter", "tracked", 1, 2), (0, "leave"), (0, "longjmp", 0))
    model = Model(Scenario((fibre("a", (1280, 512, -4096), *PLAIN),), 0, start=deep))
    state = model.first_state()
    state.tables[CLOCK] += ticks
    for event in [("enter", "tracked", 0, 1), ("mark", "quick mark", 1, 1), ("leave",), ("leave",)] * 3:
        (state,) = model.perform(state, 0, event)
    assert state.activations == ((),)

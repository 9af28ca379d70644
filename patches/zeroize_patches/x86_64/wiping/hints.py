"""The table that tells a mark whether its call is the only open one, and how deep that call will wipe.

The table has a word, the *hint*, for each granule of stack. Stacks that lie a multiple of 1 GiB apart share hints.

    bits 0 to 47     the floor of the call that *owns* the granule. The low 32 bits are zero if none does.
    bit 48           CROSSED: code that is counted further up may be running here
    bits 49 to 63    how many *guests* are counted here

A call that finds its first granule free becomes the owner, and takes the granules below as it needs them. Any other
call is a guest. A mark believes a hint only if the top 16 bits are zero. Every running call is counted in each granule
in which it runs, or has crossed it, so such a hint is that of the mark's own call. A call that never returns stays
counted, which costs time and nothing else. A mark that believes no hint lays a trail instead.
tests/patches/wiping/test_protocol_model.py checks all this for every order of events.

An owner's last granule holds its floor. Each one above holds some floor that the call has had, in a lower granule.
"""

from zeroize_patches.specs import Settings
from zeroize_patches.x86_64.memory import HINT_BITS

# Most calls then fit in one granule, and take one locked instruction.
GRANULE = 16384
STATE = 6  # the offset of a hint's top 16 bits
CROSSED, GUEST = 1, 2
# A hint that is further below rsp than this is another stack's.
FURTHEST = 1 << 26
_ADDRESS_BITS = 47  # Linux gives out higher addresses only on request, and such a stack is always a guest
assert HINT_BITS == 16, "`index` keeps 16 bits"


def table(register: str, settings: Settings) -> str:
    """A member of a group uses its leader's table once it has joined."""
    own = f"lea {register}, [rip + @hints]"
    return f"{own}\nadd {register}, qword ptr [rip + @to_shared_hints]" if settings.follows_leader else own


def index(target: str, address: str) -> str:
    """The granule of `address` in the table. Both are 32-bit registers."""
    low = f"{target[:-1]}w" if target[0] == "r" else target[1:]
    return f"mov {target}, {address}\nshr {target}, {GRANULE.bit_length() - 1}\nmovzx {target}, {low}"


def count(change: str, hint: str, done: str) -> str:
    """Adds or subtracts a guest. A count that reaches 16,384 stays there, so it never wraps to zero."""
    return f"""
        cmp word ptr [{hint} + {STATE}], 0
        jl @{done}
        lock {change} word ptr [{hint} + {STATE}], {GUEST}
    {done}:
    """


def spoil_if_high(done: str) -> str:
    """With the table in rdx. A count would pass for the top bits of an address like rcx, so it is made to stay full."""
    return f"""
        mov rax, rcx
        shr rax, {_ADDRESS_BITS}
        je @{done}
        {index("eax", "ecx")}
        lock or byte ptr [rdx + rax*8 + {STATE + 1}], 0x80
    {done}:
    """


def routines() -> str:
    """Each takes the table in rdx and a granule in esi."""
    return _settle() + _take("take", may_be_crossed=False) + _take("take_below", may_be_crossed=True) + _EXTEND


def _unless_quiet_above(busy: str, quiet: str) -> str:
    """Code that has crossed a granule is counted in the one above, or has crossed that too.

    An owner above whose floor lies lower owns this granule as well, and its own code may believe it.
    """
    return f"""
        lea eax, [rsi + 1]
        movzx eax, ax
        mov rax, qword ptr [rdx + rax*8]
        rol rax, 16
        test ax, ax
        jne @{busy}
        shr rax, 16
        test eax, eax
        je @{quiet}
        shr eax, {GRANULE.bit_length() - 1}
        sub eax, esi
        cmp ax, 1
        je @{busy}
    {quiet}:
    """


def _settle() -> str:
    """Clears the CROSSED bits that nothing needs any more, from the top of their run down to this granule."""
    state = f"word ptr [rdx + rsi*8 + {STATE}]"
    return f"""
    .routine settle
        .clobbers rax
        cmp {state}, {CROSSED}
        je @settle.crossed
        ret
    settle.crossed:
        push rsi
        .cfa rsp, 16
    settle.climb:
        cmp esi, {(1 << HINT_BITS) - 1}
        jae @settle.granule
        add esi, 1
        cmp {state}, {CROSSED}
        je @settle.climb
    settle.descend:
        cmp esi, dword ptr [rsp]
        jbe @settle.done
        sub esi, 1
    settle.granule:
        cmp {state}, {CROSSED}
        jne @settle.done
        {_unless_quiet_above("settle.done", "settle.seems_quiet")}
        lock add {state}, {GUEST}       ; a thread may cross just now, so look again while nobody believes the hint
        lock and {state}, {0xFFFF - CROSSED}
        {_unless_quiet_above("settle.busy", "settle.is_quiet")}
        lock sub {state}, {GUEST}
        jmp @settle.descend
    settle.busy:
        lock or {state}, {CROSSED}
        lock sub {state}, {GUEST}
    settle.done:
        pop rsi
        .cfa rsp, 8
        ret
    """


def _take(name: str, may_be_crossed: bool) -> str:
    """For the floor in rcx. It sets the carry flag if the granule is not free.

    A call's first granule must not be crossed: the call may be an inner frame, and an owner lays no trail for the one
    that encloses it. Granule 0 is never owned. So no floor has 32 low bits of zero, and an owner's floors agree in
    their other bits.
    """
    exchange, crossed = "lock cmpxchg qword ptr [rdx + rsi*8], rcx", 8 * STATE
    if may_be_crossed:
        keep = f"bt rax, {crossed}\njae @{name}.exchange\nbts rcx, {crossed}\n{name}.exchange:"
        exchange = f"push rcx\n.cfa rsp, 16\n{keep}\n{exchange}\npop rcx\n.cfa rsp, 8"
    return f"""
    .routine {name}
        .clobbers rax
        test esi, esi
        je @{name}.refused
        mov rax, rcx
        shr rax, {_ADDRESS_BITS}
        jne @{name}.refused
        mov eax, dword ptr [rdx + rsi*8 + 4]
        and eax, {0xFFFF | (CROSSED << 16 if may_be_crossed else 0)}
        shl rax, 32                     ; all that the last owner may have left
        {exchange}
        jne @{name}.refused
        ret
    {name}.refused:
        stc
        ret
    """


_EXTEND = f"""
    .routine extend                     ; from the owner's floor in rcx to r11. It sets the carry flag if it fails.
        .clobbers rax, rcx, rsi
    extend.granule:
        and rcx, {-GRANULE}
        cmp r11, rcx
        jae @extend.last
        sub rcx, {GRANULE}
        cmp rcx, r11
        cmovb rcx, r11
        sub esi, 1
        jb @extend.done
        call @take_below
        jb @extend.done
        mov dword ptr [rdx + rsi*8 + 8], ecx
        jmp @extend.granule
    extend.last:
        mov dword ptr [rdx + rsi*8], r11d
    extend.done:
        ret
"""

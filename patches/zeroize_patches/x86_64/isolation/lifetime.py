"""Sets a domain up as the file loads, and takes it down as the file is closed."""

from zeroize_patches.specs import Isolation
from zeroize_patches.x86_64.domains import HAS_HEAP, IS_WATCHED, KEY, KEY_BITS, RESET_BY_FORK, WATCH, domain
from zeroize_patches.x86_64.system import MADVISE, PKEY_ALLOC, PKEY_FREE, die, keeping, system_call

_DISABLE_ACCESS, _WIPE_ON_FORK = 1, 18


def routines(isolation: Isolation) -> str:
    enter, leave = keeping("rbx", "r15")
    allocate_key = f"""
        xor edi, edi
        mov esi, {_DISABLE_ACCESS}
        {system_call(PKEY_ALLOC)}
        test rax, rax
        jle @start_isolation.founded
        mov dword ptr [r15 + {KEY}], eax
        lea ecx, [rax + rax]
        mov eax, 3
        shl eax, cl
        mov dword ptr [r15 + {KEY_BITS}], eax
        mov rdi, r15
        mov esi, dword ptr [r15 + {KEY}]
        call @tell_watcher
    """
    join = f"""
        call @join_domain
        setne bl
        lea rax, [rip + @domain]
        cmp rax, r15
        jne @start_isolation.founded
        mov byte ptr [r15 + {HAS_HEAP}], bl
        call @offer_hooks
        call @watch_forks
    """
    redirect = "call @start_heap\ncall @redirect_files"
    require = f"cmp dword ptr [r15 + {KEY}], 0\nje @no_protection_keys"
    return f"""
    .routine start_isolation
        .clobbers caller_saved
        {enter}
        {domain("r15")}
        call @retire_stacks             ; those of calls made before now have no key
        {join if isolation.has_heap else ""}
        mov rdi, r15
        mov esi, {RESET_BY_FORK}
        mov edx, {_WIPE_ON_FORK}
        {system_call(MADVISE)}
        {"" if isolation.keys == "off" else allocate_key}
    start_isolation.founded:
        {require if isolation.keys == "require" else ""}
        {redirect if isolation.has_heap else ""}
        {leave}
        ret
    {die("no_protection_keys", "this library was hardened to require a memory protection key, and none is available")}

    .routine tell_watcher
        .clobbers caller_saved
        cmp qword ptr [rip + @slot.{WATCH}], 0
        je @tell_watcher.none
        jmp qword ptr [rip + @slot.{WATCH}]
    tell_watcher.none:
        ret

    .routine end_isolation              ; at dlclose, or at exit, when other threads may still be making calls
        .clobbers caller_saved
        {enter}
        {domain("r15")}
        call @retire_stacks
        xor ebx, ebx
        xchg dword ptr [r15 + {KEY}], ebx
        test ebx, ebx
        je @end_isolation.done
        mov dword ptr [r15 + {IS_WATCHED}], 0
        xor edi, edi
        mov esi, ebx
        call @tell_watcher
        mov edi, ebx
        {system_call(PKEY_FREE)}
    end_isolation.done:
        {leave}
        ret
    """

"""Starts a program again with other settings, where glibc could not run it with an audit module.

With such a module, glibc lays out thread-local storage before it loads the libraries, and then treats theirs as if they
came from dlopen. Storage at a fixed place must fit in a reserve, which a tunable enlarges. Any other is made by malloc
on first use, which never ends if it belongs to malloc itself. We find out as each library is mapped, when none of the
program's code has run, and start again with a larger reserve or, if that cannot help, without LD_AUDIT.
"""

from zeroize_patches.x86_64.heap import next_symbol
from zeroize_patches.x86_64.linkage import gnu_hash, text
from zeroize_patches.x86_64.system import CLOSE, EXECVE, O_CLOEXEC, OPEN, PREAD, READLINK, WRITE, keeping

TLS_ALIGNMENT = 64  # the most that the reserve has
TLS_TUNABLE, DEFAULT_TLS_TUNING = "glibc.rtld.optional_static_tls", 512
UNTUNED_TLS_RESERVE = 1152  # the reserve is this and the tunable
VARIABLES = dict.fromkeys(("arguments", "environment", "audit_list", "is_running", "all_tls", "fixed_tls"), 8)
L_ADDR, L_NAME, L_LD = 0, 8, 16  # struct link_map

_TUNING_PREFIX, _DIGITS = f"{TLS_TUNABLE}=0", 10  # octal, of a fixed width, so that it can be changed in place
_HEADERS, _HEADER_COUNT = 32, 56  # Elf64_Ehdr
_HEADER_BYTES, _MEMORY_SIZE, _ALIGNMENT, _PT_TLS = 56, 40, 48, 7
_DT_FLAGS, _DF_STATIC_TLS = 30, 0x10
_AT_BASE, _AT_EXECFN, _PAGE = 7, 31, 4096
_WARNING = b"zeroize-rewrite: this program's thread-local storage rules out LD_AUDIT, so it runs without that\n"


def tuning(size: int) -> str:
    """An entry for GLIBC_TUNABLES."""
    return f"{_TUNING_PREFIX}{size:0{_DIGITS}o}"


def routines() -> str:
    return _check() + _measure() + _find_tuning() + _restart() + next_symbol.find_in_file()


def _check() -> str:
    enter, leave = keeping("rbx", "rbp")
    return f"""
    .routine la_activity
        endbr64
        test esi, esi                   ; LA_ACT_CONSISTENT: the libraries of the start are all there
        sete al
        or byte ptr [rip + @is_running], al
        ret

    .routine check_tls                  ; of the file whose link_map is in rdi
        {enter}
        mov rbx, rdi
        cmp byte ptr [rip + @is_running], 0
        jne @check_tls.done
        mov rdi, qword ptr [rbx + {L_NAME}]
        call @measure_tls
        test rax, rax
        je @check_tls.done
        lea rbp, [rax + rdx]
        add qword ptr [rip + @all_tls], rbp
        mov rcx, qword ptr [rbx + {L_LD}]
    check_tls.tag:
        mov rax, qword ptr [rcx]
        add rcx, 16
        test rax, rax
        je @check_tls.on_first_use
        cmp rax, {_DT_FLAGS}
        jne @check_tls.tag
        test byte ptr [rcx - 8], {_DF_STATIC_TLS}
        je @check_tls.on_first_use
        add qword ptr [rip + @fixed_tls], rbp
        cmp rdx, {TLS_ALIGNMENT}
        ja @check_tls.give_up
        jmp @check_tls.size
    check_tls.on_first_use:
        mov rdi, qword ptr [rbx + {L_ADDR}]
        mov rsi, qword ptr [rbx + {L_LD}]
        lea rdx, [rip + @check_tls.malloc]
        mov ecx, {gnu_hash("malloc")}
        call @find_in_file
        test rax, rax
        jne @check_tls.give_up
    check_tls.size:
        call @find_tuning
        test rax, rax
        je @check_tls.untuned
        mov rsi, qword ptr [rip + @all_tls] ; all of it, since the program too can ask for a fixed place for any
        add rdx, {UNTUNED_TLS_RESERVE}
        cmp rsi, rdx
        jbe @check_tls.done
        mov ecx, {_DIGITS}
    check_tls.digit:
        mov edx, esi
        and edx, 7
        add edx, {ord("0")}
        mov byte ptr [rax + rcx - 1], dl
        shr rsi, 3
        dec ecx
        jne @check_tls.digit
        xor edi, edi
        test rsi, rsi
        je @check_tls.restart
    check_tls.untuned:
        cmp qword ptr [rip + @fixed_tls], {UNTUNED_TLS_RESERVE + DEFAULT_TLS_TUNING}
        jbe @check_tls.done
    check_tls.give_up:
        mov rdi, qword ptr [rip + @audit_list]
        test rdi, rdi
        je @check_tls.done
    check_tls.restart:
        call @restart
    check_tls.done:
        {leave}
        ret
        {text("check_tls.malloc", b"malloc")}
    """


def _measure() -> str:
    """From the file, since patchelf and BOLT move the program headers to where they are not easily found in memory."""
    enter, leave = keeping("rbp", room=_PAGE)
    return f"""
    .routine measure_tls                ; of the file at the path in rdi: its size or 0, and its alignment in rdx
        {enter}
        xor ebp, ebp
        call @is_path                   ; not the program, whose storage has its place, nor the vDSO
        jne @measure_tls.done
        mov esi, {O_CLOEXEC}
        mov eax, {OPEN}
        syscall
        test rax, rax
        js @measure_tls.done
        mov rdi, rax
        mov rsi, rsp
        mov edx, {_PAGE}
        xor r10d, r10d
        mov eax, {PREAD}
        syscall
        movzx edx, word ptr [rsp + {_HEADER_COUNT}]
        imul edx, edx, {_HEADER_BYTES}
        cmp edx, {_PAGE}
        ja @measure_tls.close
        mov r10, qword ptr [rsp + {_HEADERS}]
        mov eax, {PREAD}
        syscall
    measure_tls.header:
        sub rax, {_HEADER_BYTES}
        js @measure_tls.close
        cmp dword ptr [rsp + rax], {_PT_TLS}
        jne @measure_tls.header
        mov rbp, qword ptr [rsp + rax + {_MEMORY_SIZE}]
        mov rdx, qword ptr [rsp + rax + {_ALIGNMENT}]
    measure_tls.close:
        mov eax, {CLOSE}
        syscall
    measure_tls.done:
        mov rax, rbp
        {leave}
        ret
    """


def _find_tuning() -> str:
    variable = b"GLIBC_TUNABLES="
    return f"""
    .routine find_tuning                ; the digits of the last `tuning` in the environment or 0, and its value in rdx
        xor eax, eax
        mov r8, qword ptr [rip + @environment]
    find_tuning.variable:
        mov rdi, qword ptr [r8]
        add r8, 8
        test rdi, rdi
        je @find_tuning.done
        lea rsi, [rip + @find_tuning.name]
        mov ecx, {len(variable)}
        repe cmpsb byte ptr [rsi], byte ptr [rdi]
        jne @find_tuning.variable
        lea r8, [rdi - 1]
    find_tuning.place:
        inc r8
        cmp byte ptr [r8], 0
        je @find_tuning.done
        mov rdi, r8
        lea rsi, [rip + @find_tuning.prefix]
        mov ecx, {len(_TUNING_PREFIX)}
        repe cmpsb byte ptr [rsi], byte ptr [rdi]
        jne @find_tuning.place
        xor r9d, r9d
    find_tuning.digit:
        movzx esi, byte ptr [rdi + rcx]
        sub esi, {ord("0")}
        cmp esi, 7
        ja @find_tuning.place
        lea r9, [rsi + r9*8]
        inc ecx
        cmp ecx, {_DIGITS}
        jb @find_tuning.digit
        mov rax, rdi
        mov rdx, r9
        jmp @find_tuning.place
    find_tuning.done:
        ret
        {text("find_tuning.name", variable)}
        {text("find_tuning.prefix", _TUNING_PREFIX.encode())}
    """


def _restart() -> str:
    enter, leave = keeping("rbx", "rbp", "r12", "r13", "r14", room=_PAGE)
    return f"""
    .routine restart                    ; rdi is the value of LD_AUDIT, to be emptied, or 0. It returns if it cannot.
        {enter}
        mov rbx, rdi
        mov rax, qword ptr [rip + @environment]
    restart.variable:
        add rax, 8
        cmp qword ptr [rax - 8], 0
        jne @restart.variable
        xor ebp, ebp
        xor edx, edx
    restart.auxiliary:
        mov rcx, qword ptr [rax]
        cmp rcx, {_AT_BASE}
        cmove rdx, qword ptr [rax + 8]
        cmp rcx, {_AT_EXECFN}
        cmove rbp, qword ptr [rax + 8]
        add rax, 16
        test rcx, rcx
        jne @restart.auxiliary
        test rdx, rdx
        je @restart.done                ; started as `ld.so PROGRAM`, whose own arguments are gone
        lea rdi, [rip + @own_program]
        call @identify_as_known
        mov rdi, rbp                    ; the same path as before, from which the kernel takes the process's name
        mov rax, r12
        call @is_known_file
        je @restart.found
        lea rdi, [rip + @own_program]   ; that was a script's, and the arguments are now its interpreter's
        mov rsi, rsp
        mov edx, {_PAGE - 1}
        mov eax, {READLINK}
        syscall
        test rax, rax
        jle @restart.done
        mov byte ptr [rsp + rax], 0
        mov rbp, rsp
    restart.found:
        test rbx, rbx
        je @restart.execute
        mov byte ptr [rbx], 0
        mov edi, 2
        lea rsi, [rip + @restart.warning]
        mov edx, {len(_WARNING)}
        mov eax, {WRITE}
        syscall
    restart.execute:
        mov rdi, rbp
        mov rsi, qword ptr [rip + @arguments]
        mov rdx, qword ptr [rip + @environment]
        mov eax, {EXECVE}
        syscall
    restart.done:
        {leave}
        ret
        {text("restart.warning", _WARNING)}
    """

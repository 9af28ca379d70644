"""Starts a program again without LD_AUDIT, where glibc could not run it with an audit module.

With such a module, glibc lays out thread-local storage before it loads the libraries, and then treats theirs as if they
came from dlopen. Storage at a fixed place must fit in a reserve. Any other is made by malloc on first use, which never
ends if it belongs to malloc itself. We find out as each library is mapped, when none of the program's code has run.
"""

from zeroize_patches.x86_64.heap import next_symbol, zeroing
from zeroize_patches.x86_64.linkage import gnu_hash, text
from zeroize_patches.x86_64.system import EXECVE, READLINK, WRITE, keeping

TLS_ALIGNMENT = 64  # the most that the reserve has
TLS_TUNABLE, DEFAULT_TLS_TUNING = "glibc.rtld.optional_static_tls", 512
UNTUNED_TLS_RESERVE = 1152  # the reserve is this and the tunable
VARIABLES = dict.fromkeys(("arguments", "environment", "audit_list", "is_running", "fixed_tls"), 8)

_ELF_MAGIC, _HEADERS, _HEADER_COUNT, _ELF_HEADER_BYTES = 0x464C457F, 32, 56, 64
_HEADER_BYTES, _MEMORY_SIZE, _ALIGNMENT, _PT_TLS = 56, 40, 48, 7
_L_ADDR, _L_NAME, _L_LD = 0, 8, 16  # struct link_map
_DT_FLAGS, _DF_STATIC_TLS = 30, 0x10
_AT_BASE, _PATH_MAX = 7, 4096
_WARNING = b"zeroize-rewrite: this program's thread-local storage rules out LD_AUDIT, so it runs without that\n"


def routines(tls_tuning: int) -> str:
    enter, leave = keeping("rbx")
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
        mov rax, qword ptr [rbx + {_L_NAME}]
        cmp byte ptr [rax], 0
        je @check_tls.done              ; the program's own has its place
        mov rdi, qword ptr [rbx + {_L_ADDR}]
        call @is_readable
        jne @check_tls.done
        cmp dword ptr [rdi], {_ELF_MAGIC}
        jne @check_tls.done
        cmp qword ptr [rdi + {_HEADERS}], {_ELF_HEADER_BYTES}
        jne @check_tls.done             ; a table that was moved may lie elsewhere in memory
        lea rsi, [rdi + {_ELF_HEADER_BYTES}]
        movzx edx, word ptr [rdi + {_HEADER_COUNT}]
        imul eax, edx, {_HEADER_BYTES}
        lea r8, [rsi + rax]
    check_tls.header:
        sub r8, {_HEADER_BYTES}
        cmp r8, rsi
        jb @check_tls.done
        cmp dword ptr [r8], {_PT_TLS}
        jne @check_tls.header
        mov rcx, qword ptr [rbx + {_L_LD}]
    check_tls.tag:
        mov rax, qword ptr [rcx]
        add rcx, 16
        test rax, rax
        je @check_tls.on_first_use
        cmp rax, {_DT_FLAGS}
        jne @check_tls.tag
        test byte ptr [rcx - 8], {_DF_STATIC_TLS}
        je @check_tls.on_first_use
        cmp qword ptr [r8 + {_ALIGNMENT}], {TLS_ALIGNMENT}
        ja @check_tls.restart
        mov rax, qword ptr [r8 + {_MEMORY_SIZE}]
        add rax, qword ptr [rip + @fixed_tls]
        mov qword ptr [rip + @fixed_tls], rax
        cmp rax, {UNTUNED_TLS_RESERVE + tls_tuning}
        ja @check_tls.restart
        jmp @check_tls.done
    check_tls.on_first_use:
        lea rcx, [rip + @check_tls.malloc]
        mov r8d, {gnu_hash("malloc")}
        call @find_in_file
        test rax, rax
        je @check_tls.done
    check_tls.restart:
        call @restart
    check_tls.done:
        {leave}
        ret
        {text("check_tls.malloc", b"malloc")}
    {_restart()}
    {next_symbol.find_in_file()}
    {zeroing.probes()}
    """


def _restart() -> str:
    enter, leave = keeping("rbx", room=_PATH_MAX)
    return f"""
    .routine restart                    ; it returns only if that fails
        {enter}
        mov rbx, qword ptr [rip + @audit_list]
        test rbx, rbx
        je @restart.done
        mov rax, qword ptr [rip + @environment]
    restart.variable:
        add rax, 8
        cmp qword ptr [rax - 8], 0
        jne @restart.variable
    restart.auxiliary:
        mov rcx, qword ptr [rax]
        add rax, 16
        test rcx, rcx
        je @restart.done
        cmp rcx, {_AT_BASE}
        jne @restart.auxiliary
        cmp qword ptr [rax - 8], 0
        je @restart.done                ; started as `ld.so PROGRAM`, whose own arguments are gone
        lea rdi, [rip + @own_program]   ; by its real path, from which the kernel takes the process's name
        mov rsi, rsp
        mov edx, {_PATH_MAX - 1}
        mov eax, {READLINK}
        syscall
        test rax, rax
        jle @restart.done
        mov byte ptr [rsp + rax], 0
        mov byte ptr [rbx], 0
        mov edi, 2
        lea rsi, [rip + @restart.warning]
        mov edx, {len(_WARNING)}
        mov eax, {WRITE}
        syscall
        mov rdi, rsp
        mov rsi, qword ptr [rip + @arguments]
        mov rdx, qword ptr [rip + @environment]
        mov eax, {EXECVE}
        syscall
    restart.done:
        {leave}
        ret
        {text("restart.warning", _WARNING)}
    """

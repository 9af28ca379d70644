"""A module for glibc's LD_AUDIT interface, which makes the loader open the instrumented copy in place of a library."""

from zeroize_patches.x86_64.assembler import Assembly

_STAT = 4
_STAT_BYTES, _DEVICE, _INODE = 144, 0, 8


def assemble(name: bytes, device: int, inode: int, copy: bytes) -> Assembly:
    """The copy stands in for the bare `name`, and for every path to the file with this device and inode."""
    assembly = Assembly()
    assembly.add(f"""
    .routine la_version
        endbr64
        mov eax, 1
        ret

    .routine la_objsearch               ; the loader takes the path that this returns for the one in rdi
        endbr64
        mov rdx, rdi
        lea rsi, [rip + @name]
        mov ecx, {len(name) + 1}
        repe cmpsb byte ptr [rsi], byte ptr [rdi]
        je @replace
        mov rdi, rdx
    find_slash:                         ; a bare name is not a file in the current folder
        movzx eax, byte ptr [rdi]
        inc rdi
        test eax, eax
        je @keep
        cmp eax, {ord("/")}
        jne @find_slash
        sub rsp, {_STAT_BYTES}
        mov rdi, rdx
        mov rsi, rsp
        mov eax, {_STAT}
        syscall
        mov rcx, qword ptr [rsp + {_DEVICE}]
        mov rsi, qword ptr [rsp + {_INODE}]
        add rsp, {_STAT_BYTES}
        xor rcx, qword ptr [rip + @device]
        xor rsi, qword ptr [rip + @inode]
        or rax, rcx
        or rax, rsi
        je @replace
    keep:
        mov rax, rdx
        ret
    replace:
        lea rax, [rip + @copy]
        ret
    device:
        .bytes {device.to_bytes(8, "little").hex()}
    inode:
        .bytes {inode.to_bytes(8, "little").hex()}
    name:
        .bytes {name.hex()}00
    copy:
        .bytes {copy.hex()}00
    """)
    return assembly

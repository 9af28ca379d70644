"""Finds the definition that a preloaded library hides, as dlsym(RTLD_NEXT) does.

dlsym cannot be used from `free`: it frees and allocates, and it changes what `dlerror` says, even when `dlerror` is
the caller. It also passes over a definition that has only an old version, as those of glibc's debugging malloc have.
"""

from zeroize_patches.x86_64.system import keeping

IMPORTS = ("dl_iterate_phdr",)
_NAME, _HASH, _IS_PAST_US, _ADDRESS, _FILE = 0, 8, 16, 24, 32  # the question, and its answer
_BASE, _HEADERS, _HEADER_COUNT = 0, 16, 24  # struct dl_phdr_info
_HEADER_BYTES, _VADDR, _PT_DYNAMIC = 56, 16, 2
_TABLES = {"r8": 5, "r9": 6, "r10": 0x6FFFFEF5, "r11": 4}  # DT_STRTAB, DT_SYMTAB, DT_GNU_HASH, DT_HASH
_INFO, _SECTION, _VALUE, _IFUNC = 4, 6, 8, 10  # Elf64_Sym


def find_next() -> str:
    return _find("find_next", is_past_us=False) + _search_file("base")


def find_anywhere() -> str:
    """For a hardened library, which looks in every file."""
    return _find("find_anywhere", is_past_us=True) + _search_file("image_start")


def _find(name: str, is_past_us: bool) -> str:
    return f"""
    .routine {name}                     ; the name at rdi, whose GNU hash is esi: its address or 0, and its file in rdx
        .clobbers caller_saved
        push 0
        push 0
        push {is_past_us:d}
        push rsi
        push rdi
        .cfa rsp, 48
        lea rdi, [rip + @search_file]
        mov rsi, rsp
        call qword ptr [rip + @slot.dl_iterate_phdr]
        mov rax, qword ptr [rsp + {_ADDRESS}]
        mov rdx, qword ptr [rsp + {_FILE}]
        add rsp, 40
        .cfa rsp, 8
        ret
    """


def find_in_file() -> str:
    return f"""
    .routine find_in_file               ; 1 if the file at rdi, dynamic section rsi, defines the name rdx, hash ecx
        sub rsi, rdi
        push rsi                        ; one program header,
        push 0
        push {_PT_DYNAMIC}
        mov rsi, rsp
        push 0                          ; the question,
        push 0
        push 1
        push rcx
        push rdx
        mov rdx, rsp
        push 0                          ; and the file as dl_iterate_phdr would describe it
        push 1
        push rsi
        push 0
        push rdi
        .cfa rsp, 112
        mov rdi, rsp
        call @search_file
        add rsp, 104
        .cfa rsp, 8
        ret
    {_search_file("base")}
    """


def _search_file(base: str) -> str:
    enter, leave = keeping("rbx", "rbp", "r12")
    tables = "\n".join(f"cmp rax, {tag}\ncmove {register}, rcx" for register, tag in _TABLES.items())
    clear = "\n".join(f"xor {register}d, {register}d" for register in _TABLES)
    return f"""
    .routine search_file                ; called for each file, in the order of the loader's own search
        endbr64
        {enter}
        mov rbx, rdx
        mov rbp, qword ptr [rdi + {_BASE}]
        cmp qword ptr [rbx + {_IS_PAST_US}], 0
        jne @search_file.headers
        lea rax, [rip + @{base}]
        cmp rax, rbp
        sete byte ptr [rbx + {_IS_PAST_US}]
        jmp @search_file.absent
    search_file.headers:
        mov rsi, qword ptr [rdi + {_HEADERS}]
        movzx ecx, word ptr [rdi + {_HEADER_COUNT}]
    search_file.header:
        sub ecx, 1
        jb @search_file.absent
        mov eax, dword ptr [rsi]
        mov rdx, qword ptr [rsi + {_VADDR}]
        add rsi, {_HEADER_BYTES}
        cmp eax, {_PT_DYNAMIC}
        jne @search_file.header
        add rdx, rbp
        {clear}
    search_file.tag:
        mov rcx, qword ptr [rdx + 8]
        lea rax, [rcx + rbp]
        cmp rcx, rbp                    ; glibc has added the base to most tables' addresses, and musl to none
        cmovb rcx, rax
        mov rax, qword ptr [rdx]
        add rdx, 16
        {tables}
        test rax, rax
        jne @search_file.tag
        test r10, r10
        jne @search_file.bucket
        test r11, r11
        je @search_file.absent
        mov r12d, dword ptr [r11 + 4]   ; with only the old kind of table, try every symbol
    search_file.each:
        sub r12d, 1
        jbe @search_file.absent
        call @is_wanted
        jne @search_file.each
        jmp @search_file.found
    search_file.bucket:
        mov eax, dword ptr [r10 + 8]
        lea r11, [r10 + rax*8 + 16]     ; the buckets, past the filter
        mov eax, dword ptr [rbx + {_HASH}]
        mov ecx, dword ptr [r10]
        test ecx, ecx
        je @search_file.absent
        xor edx, edx
        div ecx
        mov r12d, dword ptr [r11 + rdx*4]
        test r12d, r12d
        je @search_file.absent
        mov eax, dword ptr [r10 + 4]
        sub rcx, rax
        lea r11, [r11 + rcx*4]          ; the chains, by symbol number
    search_file.link:
        call @is_wanted
        je @search_file.found
        inc r12d
        test byte ptr [r11 + r12*4 - 4], 1
        je @search_file.link
    search_file.absent:
        xor eax, eax
        jmp @search_file.done
    search_file.found:
        mov rax, qword ptr [rdx + {_VALUE}]
        add rax, rbp
        movzx ecx, byte ptr [rdx + {_INFO}]
        and ecx, 15
        cmp ecx, {_IFUNC}
        jne @search_file.answer
        call rax
    search_file.answer:
        mov qword ptr [rbx + {_ADDRESS}], rax
        mov qword ptr [rbx + {_FILE}], rbp
        mov eax, 1
    search_file.done:
        {leave}
        ret

    .routine is_wanted                  ; ZF if symbol r12, which it leaves in rdx, defines the name
        .clobbers rax, rdx, rsi, rdi
        lea rdx, [r12 + r12*2]
        lea rdx, [r9 + rdx*8]
        cmp word ptr [rdx + {_SECTION}], 0
        je @is_wanted.no
        cmp qword ptr [rdx + {_VALUE}], 0
        je @is_wanted.no
        mov esi, dword ptr [rdx]
        add rsi, r8
        mov rdi, qword ptr [rbx + {_NAME}]
    is_wanted.letter:
        movzx eax, byte ptr [rdi]
        cmp al, byte ptr [rsi]
        jne @is_wanted.no
        inc rdi
        inc rsi
        test eax, eax
        jne @is_wanted.letter
        ret
    is_wanted.no:
        or eax, 1
        ret
    """

"""Libraries from a few lines of assembly."""

from support.building import tool


def function(name, body):
    return f".text; .p2align 4; {name}: .cfi_startproc; {body}; .cfi_endproc;"


def export(name, body):
    return f".globl {name}; .type {name}, @function; {function(name, body)}"


def push(register):
    return f"push {register}; .cfi_adjust_cfa_offset 8"


def pop(register):
    return f"pop {register}; .cfi_adjust_cfa_offset -8"


def assemble(path, *parts, flags=()):
    source = f".intel_syntax noprefix; {';'.join(parts)}\n"
    tool("gcc", "-shared", "-Wl,-z,noexecstack", *flags, "-xassembler", "-", "-o", path, input=source)
    return path

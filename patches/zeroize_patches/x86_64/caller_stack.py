"""How a stub or a detour leaves a private stack. isolation/callbacks.py has the routines that these lead to."""

from zeroize_patches.specs import CallerStackCall, Moved, ToCallerStack

# Unlike `image_start`, this takes in the stock file's code where the boundary is only a part of it.
FILE_START = "file_start"


def label(call: CallerStackCall) -> str:
    return f"way_out_{call.stack_bytes}_{call.allowance}_{call.attempt or call.kind}"


def operand(moved: Moved) -> str:
    return moved.operands if moved.refers_to is None else f"qword ptr [rip + @{moved.refers_to:#x}]"


def returning_to(address: int) -> str:
    """Pushes that address, and preserves every register."""
    return f"push r11\npush r11\nlea r11, [rip + @{address:#x}.exact]\nmov qword ptr [rsp + 8], r11\npop r11"


def leaving(target: str, call: CallerStackCall) -> str:
    """In place of a jump to the operand `target`."""
    return f"mov r11, {target}\njmp @{label(call)}"


def to_import(route: ToCallerStack) -> str:
    """Goes in place of a stub's last jump."""
    if route.plt is None:
        return leaving(f"qword ptr [rip + @{route.slot:#x}]", route.call)
    return f"lea r11, [rip + @{route.plt:#x}]\njmp @{label(route.call)}"

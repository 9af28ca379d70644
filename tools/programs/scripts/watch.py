"""Run by gdb. It paints the stack under the first calls of each entry point, and looks at what each call leaves."""

import json
import os
from bisect import bisect_left
from pathlib import Path

import gdb

PAINT, WINDOW, CALLS_EACH, MOST_STOPS = b"\xa5", 32 << 10, 2, 12
GENERAL, VECTORS = ("rcx", "rsi", "rdi", "r8", "r9", "r10", "r11"), [f"xmm{number}" for number in range(2, 16)]

order = json.loads(Path(os.environ["WATCH_ORDER"]).read_text())
inside, calls, waiting = [tuple(pair) for pair in order["inside"]], [], {}


def word(name):
    return int(gdb.parse_and_eval(f"(unsigned long) ${name}"))


def registers():
    return {name: word(name) for name in GENERAL} | {
        name: str(gdb.parse_and_eval(f"${name}.uint128")) for name in VECTORS
    }


def is_from_inside(address):
    index = bisect_left(inside, (address, 0))
    return (index > 0 and address <= inside[index - 1][1]) or order["added"][0] <= address <= order["added"][1]


class Entry(gdb.Breakpoint):
    def __init__(self, address, name):
        super().__init__(f"*{base + address:#x}", internal=True)
        self.name, self.stops, self.calls = name, 0, 0

    def stop(self):
        rsp, memory = word("rsp"), gdb.selected_inferior()
        back = int.from_bytes(bytes(memory.read_memory(rsp, 8)), "little")
        self.stops += 1
        if not is_from_inside(back - base) and rsp not in waiting:
            self.calls += 1
            for size in (WINDOW, WINDOW // 4, 0):  # the kernel may not grow a stack for a debugger
                try:
                    memory.write_memory(rsp - size, PAINT * size)
                    break
                except gdb.MemoryError:
                    continue
            waiting[rsp] = self.name, size, registers(), Return(back, rsp)
        if self.calls >= CALLS_EACH or self.stops >= MOST_STOPS:
            self.enabled = False
        return False


class Return(gdb.Breakpoint):
    def __init__(self, address, rsp):
        super().__init__(f"*{address:#x}", internal=True)
        self.rsp = rsp

    def stop(self):
        if word("rsp") == self.rsp + 8 and self.rsp in waiting:
            name, size, before, _ = waiting.pop(self.rsp)
            stack = bytes(gdb.selected_inferior().read_memory(self.rsp - size, size)) if size else b""
            left = [each for each, value in registers().items() if value not in (0, "0", before[each])]
            dirty, depth = len(stack.translate(None, b"\0" + PAINT)), len(stack.lstrip(b"\0" + PAINT))
            calls.append({"name": name, "bytes": dirty, "depth": depth, "registers": left})
            self.enabled = False
        return False


gdb.execute("set breakpoint always-inserted on")
gdb.execute("handle all nostop noprint pass", to_string=True)
gdb.execute(f"starti {order['arguments']}", to_string=True)
auxiliary = gdb.execute("info auxv", to_string=True).splitlines()
base = next(int(line.split()[-1], 16) for line in auxiliary if "AT_ENTRY" in line) - order["entry"]
breakpoints = [Entry(address, name) for address, name in order["entries"]]
gdb.execute("continue")
Path(order["result"]).write_text(json.dumps({"exit": int(gdb.parse_and_eval("$_exitcode")), "calls": calls}))

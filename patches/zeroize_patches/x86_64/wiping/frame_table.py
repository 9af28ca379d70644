"""The table by which runtime/leaving walks a file's frames. steps.h there has its format."""

import struct
from collections.abc import Iterable, Sequence

from zeroize_patches.specs import FrameLayout, FrameRow, FrameTable

_BY_RBP, _IS_FIXED_FRAME, _RBP_DEPTH, _OFFSET_SHIFT = 1, 2, 0xF8, 8
_DEPTH_SHIFT = 4
_ADDRESS_BITS = 22
_LARGEST_OFFSET = (1 << 32 - _OFFSET_SHIFT) - 1
# A listed call takes a row of 4 bytes or two, and the reader of unwind tables takes 2.5 KB. An index has 9 bits.
MOST_LISTED = 480
LARGEST_LISTED = 1 << _ADDRESS_BITS - 2  # file or frame, which leaves room for the added code


def rule(layout: FrameLayout) -> int | None:
    """None if the walk cannot pass such a frame."""
    rbp_depth = -dict(layout.saved).get("rbp", 0)
    if layout.base not in ("rsp", "rbp") or rbp_depth & ~_RBP_DEPTH or not 0 < layout.offset <= _LARGEST_OFFSET:
        return None
    return layout.offset << _OFFSET_SHIFT | rbp_depth | (_BY_RBP if layout.base == "rbp" else 0)


def table(spec: FrameTable, fixed: Sequence[tuple[str, int]]) -> str:
    """Goes last, where the other members of a group find it.

    `fixed` has the return address of each fixed frame, in order, and the depth below its caller that it wipes.
    """
    rows = _by_function(spec, fixed) if spec.calls is None else _by_call(spec, fixed)
    places = "frame_table, image_end, tracked_frames, frameless_code, frame_rows, frame_rows_end"
    return "\n".join(
        [".align 4\nframe_rows:", *rows, f"frame_table:\n.offsets {spec.base:#x}, {places}, unwind_index, step_cache"]
    )


def _by_function(spec: FrameTable, fixed: Sequence[tuple[str, int]]) -> Iterable[str]:
    yield from (f".offsets {spec.base:#x}, {start:#x}.exact\n{_word(_facts(row))}" for start, row in sorted(spec.rows))
    yield from (f".offsets {spec.base + 1:#x}, {back}\n{_word(_facts(FrameRow(depth)))}" for back, depth in fixed)
    yield "frame_rows_end:"


def _by_call(spec: FrameTable, fixed: Sequence[tuple[str, int]]) -> Iterable[str]:
    rows: list[tuple[str, int, int]] = []  # a return address, how far before it the key lies, and the value
    for back, layout, row in sorted(spec.calls or ()):
        rows += [(f"{back:#x}.exact", 2, _facts(row))] if any(row) else []
        rows.append((f"{back:#x}.exact", 1, rule(layout) or 0))
    rows += [(back, 1, depth << _OFFSET_SHIFT | _IS_FIXED_FRAME) for back, depth in fixed]
    indexes = {value: index for index, value in enumerate(dict.fromkeys(value for _, _, value in rows))}
    for label, before, value in rows:
        yield f".offsets {spec.base + before - (indexes[value] << _ADDRESS_BITS):#x}, {label}"
    yield "frame_rows_end:"
    yield from map(_word, indexes)


def _facts(row: FrameRow) -> int:
    return row.depth << _DEPTH_SHIFT | row.may_suspend << 3 | row.is_lost << 2 | row.may_resume << 1 | row.is_below_rsp


def _word(value: int) -> str:
    return f".data {struct.pack('<I', value).hex()}"

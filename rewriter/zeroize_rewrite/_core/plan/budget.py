"""Works out how much more stack than the stock call a hardened one may touch, and what that is spent on."""

from dataclasses import dataclass

from zeroize_patches.specs import Settings, Signals, Trampoline
from zeroize_patches.x86_64 import processor
from zeroize_patches.x86_64.wiping import frames, signal_frames, trail, tripwire
from zeroize_patches.x86_64.wiping.inner_frames import LEAST_LENGTH, copy_area
from zeroize_patches.x86_64.wiping.wipe import GRAIN, WIDEST_GAP, overshoot

from zeroize_rewrite._core.options import SLACK, Options

# The most that a call through a pointer reserves for a target that cannot be given a mark.
MOST_UNMARKED = 4608
# A member's everyday calls are allowed up to 5 KiB, for another member or for lazy binding. A mark on each would cost
# far more than one longer wipe. The second slack is no more than its callers allow it, so that they need no mark.
_CALLING_SLACK, _LAZY_SLACK = 5632, 5120
# Below this, marks would go on most calls, so signals are given up instead.
_LEAST_SLACK_WITH_SIGNALS = 512
_MOST_COPIED = 256
# Six more stores cost a sixth of what it costs to lower a floor.
_HEADROOM = 192
# A frame that aligns itself to 256 bytes is no reason for a detour.
_LEAST_LARGE_FRAME = 272


@dataclass(frozen=True)
class Budget:
    signals: Signals = "detect"
    slack: int = SLACK
    room: int | None = None  # under a hard limit, the most that may be reserved and not used
    most_below: int | None = None
    widening: int = 0  # of the slack, for a member of a group

    @property
    def spare(self) -> int:
        """The most that a function reserves and may not use, where a mark can be put."""
        return self.slack + self.widening

    @property
    def large_frame(self) -> int:
        """A frame of this size is reserved only on the paths that make it."""
        return max(self.slack, _LEAST_LARGE_FRAME)

    @property
    def most_copied(self) -> int:
        """A function with more bytes of stack arguments goes without a frame if it can."""
        return _MOST_COPIED if self.room is None else 0

    @property
    def headroom(self) -> int:
        """What an entry point that calls through a pointer reserves in addition, since its target often marks."""
        return _HEADROOM if self.room is None else 0

    def allow(self, size: int) -> int:
        return size if self.room is None else min(size, self.room)


def member_slack(calls_members: bool, binds_lazily: bool) -> int:
    return _CALLING_SLACK if calls_members else _LAZY_SLACK if binds_lazily else SLACK


def plan_budget(options: Options, handler_allowance: int, spare: int = SLACK) -> Budget:
    limit = options.extra_stack
    if limit is None:
        return Budget(options.signals, widening=spare - SLACK)
    margin = _margin(handler_allowance)
    room = limit - _frame_bytes(options.step) - margin - tripwire.SPACING - trail.rounding(Settings()) + GRAIN
    if options.signals != "ignore" and room >= _LEAST_SLACK_WITH_SIGNALS:
        return Budget(options.signals, min(SLACK, room), room, margin)
    room = limit - _frame_bytes(options.step) - trail.STEP + GRAIN
    return Budget("ignore", min(SLACK, room), room, 0)


def _frame_bytes(step: int, is_limited: bool = True) -> int:
    """A tracked frame with its return address and rbp, and what the wipe rounds up."""
    return frames.SIZE + 16 + overshoot(step, is_limited)


def _margin(handler_allowance: int) -> int:
    return processor.margin(processor.AVX512_AREA, Settings(handler_allowance=handler_allowance))


def extra_stack(entry: Trampoline, unused: int, is_tracked: bool, settings: Settings) -> int:
    """The most that a call touches below the stock one, where `unused` is the most that it reserves in vain."""
    has_inner_wipes = is_tracked and settings.distrusts_hints  # these pass through the tripwires above them
    if settings.signals == "ignore":
        below = 0
    elif settings.signals == "always" or settings.most_below or entry.is_frameless or has_inner_wipes:
        below = _margin(settings.handler_allowance) + (0 if settings.most_below else signal_frames.READS_BEYOND_MARGIN)
    else:
        below = max(tripwire.OFFSETS[-1], tripwire.overhang(settings))
    if is_tracked and settings.uses_tripwire:
        below += tripwire.SPACING
    if has_inner_wipes:
        below += LEAST_LENGTH // 2
    if is_tracked:
        below += trail.rounding(settings) - GRAIN
    if settings.speculative and settings.strategy == "unrolled" and settings.most_below is None:
        below += WIDEST_GAP
    copies_to_private_stack = entry.isolated is not None and entry.isolated.caller_stack_call is None
    copy = 0 if copies_to_private_stack else copy_area(entry.copied)
    return unused + entry.headroom + _frame_bytes(settings.step, settings.most_below is not None) + copy + below

"""Recognises AES key schedules, at any address, and the parts of one that are left.

Most words of a schedule are the sum of the word before and of the one a key's length before. That holds byte by byte,
and survives InvMixColumns, so one test of the aligned words serves every form. Where it holds, the step that adds a
round constant tells the form and the round, and from there the schedule is run backwards to the key.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from .derived import (
    INVERSE_MIX,
    MIX,
    aes_expansion_number,
    aes_key_before,
    aes_round_keys,
    mixed_columns,
    reversed_blocks,
    swapped_words,
)
from .matcher import variety
from .recognised import RecognisedKey

MARGIN = 256  # more than the longest schedule
_WORD, _ROUND_KEY = 4, 16
# By the key's size, and whether the last round key comes first: how many words away the second term lies.
_DISTANCES = {(16, False): -4, (24, False): -6, (32, False): -8, (16, True): 4, (24, True): 2, (32, True): 8}
_LEAST_VARIETY = 5  # of two words. Arrays of small numbers are full of such sums; random words fail once in 10 ** 5.


def aes_schedules(block: bytes) -> Iterator[RecognisedKey]:
    """Those that reach into the block without a `MARGIN` at each end. Addresses are offsets in the block."""
    words = np.frombuffer(block, "<u4", len(block) // _WORD)
    first, last = MARGIN // _WORD, len(words) - MARGIN // _WORD
    sums = words[first:last] ^ words[first - 1 : last - 1]
    # The last test is against the three words a, b and their sum, repeated.
    may_count = (sums != 0) & (words[first:last] != words[first - 3 : last - 3])
    for (size, is_reversed), distance in _DISTANCES.items():
        places = first + np.flatnonzero((sums == words[first + distance : last + distance]) & may_count)
        if not len(places):
            continue
        pairs = np.column_stack((words[places - 1], words[places])).view(np.uint8)
        done = 0
        for place in (_WORD * places[variety(list(pairs.T)) >= _LEAST_VARIETY]).tolist():
            if place >= done and (found := _around(block, place, size, is_reversed)):
                done = found.end
                yield found


def _around(block: bytes, place: int, size: int, is_reversed: bool) -> RecognisedKey | None:
    """Tries each round key that has the word at `place` after its first, with the two round keys before it."""
    for start in range(place - 3 * _WORD, place - _WORD + 1):
        if is_reversed:
            three = reversed_blocks(block[start : start + 3 * _ROUND_KEY])
        else:
            three = block[start - 2 * _ROUND_KEY : start + _ROUND_KEY]
        if not all(_is_sum(three, at, size) for at in (36, 44)):  # a word with an odd number always is
            continue
        for is_swapped, is_mixed in product((False, True), repeat=2):
            plain = swapped_words(three, _WORD) if is_swapped else three
            if (recovered := _recover(mixed_columns(plain, MIX) if is_mixed else plain, size)) is None:
                continue
            key, offset = recovered
            schedule = _as_kept(aes_round_keys(key), is_reversed, is_swapped, is_mixed)
            base = start - (len(schedule) - _ROUND_KEY - offset if is_reversed else offset)
            rounds = range(0, len(schedule), _ROUND_KEY)
            intact = [at for at in rounds if block.startswith(schedule[at : at + _ROUND_KEY], base + at)]
            if _ROUND_KEY * len(intact) > size:
                form = "round keys" if len(intact) == len(rounds) else f"{len(intact)} of {len(rounds)} round keys"
                form += " for decryption" * (is_reversed or is_mixed) + ", 4-byte words swapped" * is_swapped
                return RecognisedKey(f"AES-{8 * size} key", key, form, base + intact[0], base + intact[-1] + _ROUND_KEY)
    return None


def _is_sum(words: bytes, at: int, size: int) -> bool:
    one, other, result = (int.from_bytes(words[at - back :][:_WORD]) for back in (size, _WORD, 0))
    return one ^ other == result


def _recover(three: bytes, size: int) -> tuple[bytes, int] | None:
    """The key, and the offset in its schedule of the last of these three round keys."""
    for at in (32, 40) if size == 24 else (32,):
        before = three[at - size : at]
        number = aes_expansion_number(before[:_WORD], before[-_WORD:], three[at : at + _WORD])
        if number and number * size % _ROUND_KEY == at % _ROUND_KEY and number * size < _WORD * size + 7 * _ROUND_KEY:
            return aes_key_before(before, number * size), number * size - at % _ROUND_KEY
    return None


def _as_kept(schedule: bytes, is_reversed: bool, is_swapped: bool, is_mixed: bool) -> bytes:
    if is_mixed:
        inner = mixed_columns(schedule[_ROUND_KEY:-_ROUND_KEY], INVERSE_MIX)
        schedule = schedule[:_ROUND_KEY] + inner + schedule[-_ROUND_KEY:]
    if is_reversed:
        schedule = reversed_blocks(schedule)
    return swapped_words(schedule, _WORD) if is_swapped else schedule

"""Models of the C library's functions. They use no stack, and the process has no files and no environment."""

import errno
import struct
from collections.abc import Callable
from itertools import count
from typing import NoReturn

from zeroize_patches.x86_64 import system as calls
from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.domains import WATCH

from .endings import AbortedError, UnmodelledError
from .system import C_LIBRARY, CLOSE, ERRNO, GETRANDOM, MLOCK, MUNLOCK, NOW, OPEN, THREAD, TLS_ADDRESS, System

Model = Callable[..., int]  # takes the six argument registers
CALLBACK = "(callback)"
_SC_PAGESIZE, _SC_NPROCESSORS = 30, (83, 84)
_INT = 0xFFFF_FFFF
_ADDED_KEYS = 512
SMALL_BLOCK, SMALL_SPARE, NOTE_BYTES = 4096, 256, 16  # as in runtime/heap/blocks.c

_DO_NOTHING = f"""
    {CALLBACK} getenv secure_getenv getauxval getuid geteuid getgid getegid __cxa_atexit __cxa_finalize atexit
    __register_atfork pthread_atfork pthread_key_delete sched_yield pthread_mutex_init pthread_mutex_destroy
    pthread_mutexattr_init pthread_mutexattr_settype pthread_mutexattr_destroy pthread_rwlock_init
    pthread_rwlock_destroy _ZNSt8ios_base4InitC1Ev"""
_LOCKS = """
    pthread_mutex_lock pthread_mutex_trylock pthread_mutex_unlock pthread_rwlock_rdlock pthread_rwlock_wrlock
    pthread_rwlock_tryrdlock pthread_rwlock_trywrlock pthread_rwlock_unlock"""
_ABORT = "abort raise exit _exit __assert_fail __stack_chk_fail __chk_fail _ZSt9terminatev"
_SYSTEM_CALLS = {
    "mmap mmap64": calls.MMAP,
    "munmap": calls.MUNMAP,
    "mprotect": calls.MPROTECT,
    "madvise": calls.MADVISE,
    "mlock": MLOCK,
    "munlock": MUNLOCK,
    "getrandom": GETRANDOM,
    "getpid": calls.GETPID,
    "open open64": OPEN,
    "close": CLOSE,
}


class Imports:
    def __init__(self, system: System, observe: Callable[..., None], realloc_over_allocates: bool) -> None:
        """`observe` is told the values on which the real function's branches and addresses would depend."""
        self._system, self._memory, self._observe = system, system.memory, observe
        self._realloc_over_allocates = realloc_over_allocates
        groups: dict[str, Model] = {
            _DO_NOTHING: lambda *_: 0,
            _LOCKS: self._lock,
            _ABORT: _abort,
            "memcpy memmove": self._copy,
            "__memcpy_chk __memmove_chk": _checked(self._copy),
            "mempcpy": lambda to, source, size, *_: self._copy(to, source, size) + size,
            "memset": self._set,
            "__memset_chk": _checked(self._set),
            "bzero explicit_bzero __explicit_bzero_chk": lambda to, size, *_: self._set(to, 0, size),
            "memcmp bcmp": lambda a, b, size, *_: self._compare(self._read(a, size), self._read(b, size)),
            "memchr": lambda at, byte, size, *_: self._found(at, self._read(at, size).find(byte & 0xFF)),
            "strlen": lambda at, *_: len(self._string(at)),
            "strnlen": lambda at, limit, *_: len(self._string(at, limit)),
            "strcmp": lambda a, b, *_: self._compare(self._string(a), self._string(b)),
            "strncmp": lambda a, b, limit, *_: self._compare(self._string(a, limit), self._string(b, limit)),
            "strcasecmp": lambda a, b, *_: self._compare(self._string(a).lower(), self._string(b).lower()),
            "strchr": lambda at, byte, *_: self._found(at, (self._string(at) + b"\0").find(byte & 0xFF)),
            "strrchr": lambda at, byte, *_: self._found(at, (self._string(at) + b"\0").rfind(byte & 0xFF)),
            "strstr": lambda at, part, *_: self._found(at, self._string(at).find(self._string(part))),
            "strcpy": lambda to, source, *_: self._copy(to, source, len(self._string(source)) + 1),
            "strncpy": lambda to, at, size, *_: self._copy(self._set(to, 0, size), at, len(self._string(at, size))),
            "strdup": self._duplicate,
            "malloc _Znwm _Znam": lambda size, *_: self._allocate(size),
            "calloc": lambda count, size, *_: self._set(block := self._allocate(count * size), 0, self._size(block)),
            "aligned_alloc memalign": lambda alignment, size, *_: self._allocate(size, alignment),
            "posix_memalign": self._allocate_into,
            "realloc": self._reallocate,
            "free free_sized free_aligned_sized _ZdlPv _ZdaPv _ZdlPvm _ZdaPvm": self._free,
            "malloc_usable_size": self._size,
            "getentropy": lambda to, size, *_: self._call(GETRANDOM, (to, size, 0, 0)) - size,
            "syscall": lambda number, *rest: self._call(number, rest),
            "fopen fopen64 opendir": lambda *_: self._fail(errno.ENOENT, 0),
            "sysconf": lambda name, *_: {_SC_PAGESIZE: PAGE, **dict.fromkeys(_SC_NPROCESSORS, 1)}.get(name & _INT, -1),
            "time": lambda to, *_: self._store(to, struct.pack("<q", NOW)) + NOW,
            "gettimeofday": lambda to, *_: self._store(to, struct.pack("<qq", NOW, 0)),
            "clock_gettime": lambda clock, to, *_: self._store(to, struct.pack("<qq", NOW, 0)),
            "__errno_location": lambda *_: ERRNO,
            "__tls_get_addr": lambda index, *_: self._memory.word(TLS_ADDRESS) + self._memory.word(index + 8),
            "dladdr": self._describe_address,
            f"dl_iterate_phdr {WATCH}": self._answer_nothing,
            "zeroize_rewrite_is_protected_page": lambda *_: 0,
            "pthread_self": lambda *_: THREAD,
            "pthread_key_create": self._create_key,
            "pthread_getspecific": lambda key, *_: system.state.thread_keys.get(key & _INT, 0),
            "pthread_setspecific": self._set_key,
        }
        for names, number in _SYSTEM_CALLS.items():
            groups[names] = self._wrapper(number)
        self.models = {name: model for names, model in groups.items() for name in names.split()}

    def _read(self, address: int, size: int) -> bytes:
        self._observe(address, size)
        return self._memory.read(address, size)

    def _string(self, address: int, limit: int = 1 << 63) -> bytes:
        text = self._memory.string(address, limit)
        self._observe(address, len(text))
        return text

    def _store(self, address: int, content: bytes) -> int:
        self._memory.write(address, content if address else b"")
        return 0

    def _copy(self, to: int, source: int, size: int, *_: int) -> int:
        self._observe(to)
        self._memory.write(to, self._read(source, size))
        return to

    def _set(self, to: int, byte: int, size: int, *_: int) -> int:
        self._observe(to, size)
        self._memory.fill(to, byte, size)
        return to

    def _compare(self, first: bytes, second: bytes) -> int:
        same = next(
            (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
        )
        self._observe(same)
        return sum(first[same : same + 1]) - sum(second[same : same + 1])

    def _found(self, address: int, index: int) -> int:
        self._observe(index + 1)
        return address + index if index >= 0 else 0

    def _duplicate(self, address: int, *_: int) -> int:
        size = len(self._string(address)) + 1
        return self._copy(self._allocate(size), address, size)

    def _allocate(self, size: int, alignment: int = 16) -> int:
        self._observe(size)
        return self._system.allocate(size, alignment) or self._fail(errno.ENOMEM, 0)

    def _allocate_into(self, cell: int, alignment: int, size: int, *_: int) -> int:
        block = self._system.allocate(size, alignment)
        return self._store(cell, struct.pack("<Q", block)) if block else errno.ENOMEM

    def _lock(self, lock: int, *_: int) -> int:
        """It faults on a bad pointer as the real one does, since a stub looks at the lock first."""
        self._read(lock, 8)
        return 0

    def _size(self, block: int, *_: int) -> int:
        return self._system.usable(block)

    def _free(self, block: int, *_: int) -> int:
        self._system.free(block)
        return 0

    def _reallocate(self, old: int, size: int, *_: int) -> int:
        if old and not size:
            return self._free(old)
        # As --wipe-heap decides, so that addresses and contents agree.
        usable = self._size(old)
        if old and usable // 2 <= size <= usable:
            return self._resize_in_place(old, size, usable)
        over_allocates = self._realloc_over_allocates and size > usable > SMALL_BLOCK
        if new := self._allocate(max(size, usable + usable // 2) if over_allocates else size):
            self._copy(new, old, min(size, usable))
            self._free(old)
        return new

    def _resize_in_place(self, block: int, size: int, usable: int) -> int:
        end = usable
        if self._realloc_over_allocates and usable > SMALL_BLOCK and usable - size > SMALL_SPARE:
            note = block + usable - NOTE_BYTES
            noted, check = struct.unpack("<Qq", self._memory.read(note, NOTE_BYTES))
            end = min(noted if check == ~(noted ^ block) else usable, usable - NOTE_BYTES)
            self._memory.write(note, struct.pack("<Qq", size, ~(size ^ block)))
        self._set(block + size, 0, max(end - size, 0))
        return block

    def _describe_address(self, address: int, info: int, *_: int) -> int:
        """Enough for --wipe-heap, which asks whether two imports come from one file."""
        if not self._system.for_added_code:
            raise UnmodelledError("calls dladdr, which is not modelled")
        self._memory.write(info, struct.pack("<4Q", 0, C_LIBRARY if address else 0, 0, 0))
        return int(bool(address))

    def _answer_nothing(self, *_: int) -> int:
        """The added code then finds no file and no watcher, so it protects no block and blocks signals."""
        if not self._system.for_added_code:
            raise UnmodelledError("calls dl_iterate_phdr, which is not modelled")
        return 0

    def _create_key(self, cell: int, *_: int) -> int:
        keys = self._system.state.thread_keys
        key = next(key for key in count(_ADDED_KEYS if self._system.for_added_code else 0) if key not in keys)
        self._memory.write(cell, struct.pack("<I", key))
        return self._set_key(key, 0)

    def _set_key(self, key: int, value: int, *_: int) -> int:
        self._system.state.thread_keys[key & _INT] = value
        return 0

    def _fail(self, error: int, result: int) -> int:
        self._memory.write(ERRNO, struct.pack("<i", error))
        return result

    def _call(self, number: int, arguments: tuple[int, ...]) -> int:
        result = self._system.call(number, *arguments)
        return self._fail(-result, -1) if result < 0 else result

    def _wrapper(self, number: int) -> Model:
        return lambda *arguments: self._call(number, arguments)


def _abort(*_: int) -> NoReturn:
    raise AbortedError


def _checked(model: Model) -> Model:
    """The form that _FORTIFY_SOURCE calls, which is also told how much room there is."""
    return lambda to, source, size, room, *_: model(to, source, size) if size <= room else _abort()

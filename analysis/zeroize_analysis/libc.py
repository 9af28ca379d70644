"""What the C and C++ run-time libraries do with the stack. tests/analysis/test_allowances.py measures the figures."""

from dataclasses import dataclass, replace

from .facts import Floats

# An import that nothing is known about.
UNKNOWN_ALLOWANCE = 4096
# The lazy resolver saves every vector register (2.5 KB with AVX-512), then looks the symbol up.
LAZY_BINDING_ALLOWANCE = 4096
# The user's own code, called through a pointer.
CALLBACK_ALLOWANCE = 1024
# For an import that may take far less. A call that takes 4 KiB must run on a stack of 16 KiB, tripwire and all.
MOST_UNCERTAIN = 8448


@dataclass(frozen=True, slots=True)
class Import:
    allowance: int
    returns: bool = True
    unwinds: bool = False  # an exception may come out of it
    jumps_back: bool = False  # it goes on in a frame further up, as longjmp does, which may then return as usual
    is_plain: bool = True  # no x87, and a result in rax at most
    has_stack_arguments: bool = False  # it may read arguments beyond the six in registers
    needs_caller: bool = False  # it returns twice, or acts for whoever its return address belongs to


_IN_MEMORY = """
    memcpy memmove memset memcmp memchr memrchr mempcpy bcmp bzero explicit_bzero __explicit_bzero_chk
    __memcpy_chk __memmove_chk __memset_chk strlen strnlen strcmp strncmp strchr strrchr strcpy strncpy stpcpy
    strcat strncat __strcpy_chk __strncpy_chk __strcat_chk __strncat_chk __stpcpy_chk __errno_location
    __ctype_b_loc __ctype_tolower_loc __ctype_toupper_loc tolower toupper pthread_self pthread_equal
    pthread_getspecific getpid getuid geteuid getgid getegid getauxval __fdelt_chk htonl htons ntohl ntohs"""
_ALLOCATING = "malloc calloc realloc free posix_memalign aligned_alloc memalign strdup strndup"
_GROUPS = {
    Import(0, returns=False): """
        abort _exit _Exit exit quick_exit __assert_fail __stack_chk_fail __stack_chk_fail_local __chk_fail
        __fortify_fail verr verrx _ZSt9terminatev __cxa_pure_virtual""",
    Import(0, returns=False, has_stack_arguments=True): "err errx",
    Import(512, returns=False, jumps_back=True): "longjmp _longjmp siglongjmp __longjmp_chk",
    Import(512, unwinds=True, jumps_back=True, is_plain=False): "setcontext swapcontext",
    Import(192): _IN_MEMORY,
    # open, fcntl and ioctl are variadic, but read no more than three arguments.
    Import(512): """
        read write close lseek lseek64 fstat fstat64 stat stat64 lstat __fxstat __fxstat64 __xstat __xstat64 chmod
        unlink mmap mmap64 munmap mprotect madvise mlock munlock poll select getrandom getentropy gettimeofday
        clock_gettime time nanosleep sched_yield getrusage open open64 fcntl fcntl64 ioctl socket bind connect listen
        accept shutdown send recv sendto recvfrom sendmsg recvmsg getsockopt setsockopt getsockname __read_chk
        pthread_mutex_lock pthread_mutex_trylock pthread_mutex_unlock pthread_mutex_init pthread_mutex_destroy
        pthread_rwlock_rdlock pthread_rwlock_wrlock pthread_rwlock_unlock pthread_rwlock_init pthread_rwlock_destroy
        pthread_key_create pthread_key_delete strcasecmp strncasecmp strspn strcspn strpbrk getenv secure_getenv
        strtol strtoul strtoll strtoull atoi atol raise feof ferror fileno clearerr
        __isoc23_strtol __isoc23_strtoul __isoc23_strtoll __isoc23_strtoull""",
    Import(512, unwinds=True): "pthread_once",
    Import(512, is_plain=False, has_stack_arguments=True): "syscall",
    # With room for --wipe-heap. Once in a process glibc goes deeper, to count the processors for its ninth arena.
    Import(768): _ALLOCATING,
    Import(2560): "strstr signal sigaction __tls_get_addr",
    # These call malloc or free through a PLT of their own, which may be bound lazily.
    Import(4096, unwinds=True): "_Znwm _Znam _ZnwmSt11align_val_t",
    Import(4096): """
        fopen fopen64 fdopen fclose fread fwrite fflush fgets fputs fputc puts putchar fseek ftell setbuf reallocarray
        _ZdlPv _ZdaPv _ZdlPvm _ZdaPvm _ZdlPvSt11align_val_t _ZdlPvmSt11align_val_t pthread_setspecific
        gmtime_r __cxa_atexit __cxa_finalize pthread_create pthread_join""",
    Import(4096, is_plain=False): "strtod strtof atof",
    # glibc 2.28 reads the list of processors into a buffer of 8 KiB, and musl resolves a path in two of 4 KiB.
    Import(MOST_UNCERTAIN): "sysconf realpath __realpath_chk",
    Import(18432, is_plain=False): "strtold",  # it converts in 17 KB of big numbers
    # More would break the promise of at most 8 KiB beyond what a call uses, since these often take only 1.5 KB.
    Import(6144, is_plain=False): """
        vsnprintf vsprintf vasprintf vfprintf vdprintf __vsnprintf_chk __vsprintf_chk __vasprintf_chk __vfprintf_chk
        vprintf __vprintf_chk __vdprintf_chk
        vscanf vsscanf vfscanf __isoc99_vscanf __isoc23_vscanf
        __isoc99_vsscanf __isoc99_vfscanf __isoc23_vsscanf __isoc23_vfscanf""",
    Import(6144, is_plain=False, has_stack_arguments=True): """
        snprintf sprintf asprintf printf fprintf dprintf __snprintf_chk __sprintf_chk __asprintf_chk __printf_chk
        __fprintf_chk __dprintf_chk
        scanf sscanf fscanf __isoc99_scanf __isoc23_scanf __isoc99_sscanf __isoc99_fscanf
        __isoc23_sscanf __isoc23_fscanf""",
    Import(6144, is_plain=False, needs_caller=True): "dlsym dlvsym",
    # The loader goes down a library's dependencies, and runs their constructors.
    Import(MOST_UNCERTAIN, is_plain=False, needs_caller=True): "dlopen dlmopen",
    # These load the modules that nsswitch.conf names, the first time.
    Import(MOST_UNCERTAIN, unwinds=True, is_plain=False): """
        getaddrinfo gethostbyname gethostbyname2 gethostbyname_r gethostbyaddr getservbyname getservbyname_r
        getpwnam getpwuid getpwnam_r getpwuid_r getgrnam getgrgid getgrnam_r getgrgid_r iconv_open""",
    Import(512, is_plain=False, needs_caller=True): "setjmp _setjmp sigsetjmp __sigsetjmp getcontext vfork",
    # Catching counts as throwing: the unwinder has been below this frame, whoever threw.
    Import(8192, unwinds=True): "__cxa_begin_catch",
    Import(8192, returns=False, unwinds=True): """
        __cxa_throw __cxa_rethrow _Unwind_Resume __cxa_bad_cast __cxa_bad_typeid __cxa_throw_bad_array_new_length
        __cxa_call_unexpected pthread_exit""",
}
_IMPORTS = {name: facts for facts, names in _GROUPS.items() for name in names.split()}
SETJMPS = frozenset(("setjmp", "_setjmp", "sigsetjmp", "__sigsetjmp", "getcontext"))
# A fibre starts with the signal mask that getcontext saw.
FIBRE_CALLS = frozenset(("getcontext", "setcontext", "swapcontext"))
# Not a symbol. Its slow path saves every register, then calls __tls_get_addr.
TLS_DESCRIPTOR = "TLS descriptor"
_IMPORTS[TLS_DESCRIPTOR] = Import(4096)
# With AMX, glibc's register area there takes 11,008 bytes. Like a signal's it starts with the x87 and SSE registers,
# so the tripwire below this allowance sees it, and only a call that did go down there pays for the longer wipe.
_GLIBC_TLS_DESCRIPTOR = MOST_UNCERTAIN
# Ends the name of a function in the file itself that reports a failure and is not analysed. It may throw.
NEVER_RETURNS = " (never returns)"
_ENDING = Import(8192, returns=False, unwinds=True, has_stack_arguments=True)
# The same for any other such function. It is the user's own code, as a callback is.
NOT_ANALYSED = " (not analysed)"
_UNKNOWN = Import(UNKNOWN_ALLOWANCE, unwinds=True, is_plain=False, has_stack_arguments=True)


# musl converts floating-point numbers in buffers of 8 KB on the stack.
_MUSL_CONVERSIONS = 10240
_MUSL_SENDMSG = 1536  # it copies the control messages to a buffer of 1 KB


# A call whose format is seen to convert such a number has an allowance of its own, under a name with this ending.
_CONVERTING = {Floats.DOUBLE: " of a double", Floats.LONG_DOUBLE: " of a long double"}
_SCANNED_LONG_DOUBLE = 20480


def converting(name: str, floats: Floats) -> str:
    return name + _CONVERTING.get(floats, "")


def symbol_of(name: str) -> str:
    """Undoes `converting`."""
    return name.partition(" of a ")[0]


# Up to 2.36, glibc formats for an unbuffered stream in a buffer of 8 KiB, and takes 11,032 bytes in all. A wipe of this
# length goes on for the rest, as any long one does. More would not fit a small stack where a later glibc takes 1.4 KB.
UNBUFFERED_PRINTF = 9856
_TO_GIVEN_STREAM = frozenset(("fprintf", "vfprintf", "__fprintf_chk", "__vfprintf_chk"))
_WIDE_TO_STREAM = ("wprintf", "vwprintf", "fwprintf", "vfwprintf")
_TO_STREAM = _TO_GIVEN_STREAM | {"printf", "vprintf", "__printf_chk", "__vprintf_chk"}


def prints_to_first_argument(name: str) -> bool:
    """A long double is left out, since it needs room whatever the stream."""
    return name.removesuffix(_CONVERTING[Floats.DOUBLE]) in _TO_GIVEN_STREAM


def deepest(name: str, is_musl: bool) -> int:
    """What an import may take in a dependency that is not hardened, where nothing looks at its arguments."""
    return UNBUFFERED_PRINTF if symbol_of(name) in _TO_STREAM and not is_musl else allowance(name, is_musl)


def may_pass_allowance(name: str) -> bool:
    """Whether ordinary arguments can take it further than any allowance that fits a small stack.

    Wide text for an unbuffered stream takes 35 KB up to glibc 2.36, and a long double up to 28 KB.
    """
    prints_long_double = name.endswith(_CONVERTING[Floats.LONG_DOUBLE]) and "printf" in name
    return prints_long_double or name.strip("_").removesuffix("_chk") in _WIDE_TO_STREAM


def rare_depth(name: str) -> int:
    """What an import of the table takes for a format that is not constant, if that is more than its allowance."""
    return _SCANNED_LONG_DOUBLE if name.endswith("scanf") else 0


def allowance(name: str, is_musl: bool) -> int:
    usual = describe(name).allowance
    if is_musl and name.endswith((*_CONVERTING.values(), "strtod", "strtof", "strtold", "atof")):
        return max(usual, _MUSL_CONVERSIONS)
    if is_musl and name.endswith(("printf", "scanf")):  # a format that is not constant may convert one too
        return MOST_UNCERTAIN
    if name.endswith(_CONVERTING[Floats.LONG_DOUBLE]):
        return max(usual, MOST_UNCERTAIN)  # in `printf`, its big numbers grow with the exponent
    if symbol_of(name) in _TO_STREAM:  # for a call that cannot be led past a look at the stream
        return MOST_UNCERTAIN
    if name == TLS_DESCRIPTOR and not is_musl:
        return _GLIBC_TLS_DESCRIPTOR
    return _MUSL_SENDMSG if is_musl and name == "sendmsg" else usual


# These only compute, or wait no longer than another thread computes.
_NON_BLOCKING = frozenset(
    f"""{_IN_MEMORY} {_ALLOCATING} _Znwm _Znam _ZdlPv _ZdaPv _ZdlPvm _ZdaPvm __tls_get_addr mmap mmap64 munmap mprotect
    madvise mlock munlock getrandom getentropy pthread_mutex_lock pthread_mutex_unlock""".split()
)


_WITH_TWO_ARGUMENTS_AT_MOST = """
    abort exit _exit __stack_chk_fail malloc calloc realloc free strlen strcmp strdup strchr explicit_bzero close
    puts fclose fopen fflush getenv time pthread_join pthread_mutex_lock pthread_mutex_unlock __errno_location
    __tls_get_addr _Znwm _Znam _ZdlPv _ZdaPv _ZdlPvm _Unwind_Resume"""


def may_take_third_argument(name: str) -> bool:
    return name not in _WITH_TWO_ARGUMENTS_AT_MOST.split()


def cannot_block(name: str) -> bool:
    """Whether a call is soon over, or else is the end of its caller."""
    return name in _NON_BLOCKING or not describe(name).returns


def is_known(name: str) -> bool:
    return describe(name) is not _UNKNOWN


def describe(name: str) -> Import:
    if name.endswith(NEVER_RETURNS):
        return _ENDING
    if name.startswith("_ZSt") and "__throw_" in name:
        return _IMPORTS["__cxa_throw"]
    facts = _IMPORTS.get(symbol_of(name), _UNKNOWN)
    return replace(facts, allowance=_SCANNED_LONG_DOUBLE) if name.endswith("scanf of a long double") else facts

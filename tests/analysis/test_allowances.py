"""The allowances for the C and C++ libraries, against what those really use."""

import re
import subprocess

import pytest
from support.building import CXX, need, tool
from zeroize_analysis import libc
from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import Floats
from zeroize_rewrite._core.plan.allowances import Allowances

# Each is a thread's first call, in a process of its own, so that first-use paths count.
CALLS = {
    "memcpy": "memcpy(big, big + 70000, n)",
    "memmove": "memmove(big + 1, big, n)",
    "memset": "memset(big, 1, n)",
    "memcmp": "n = memcmp(big, big + 9, n)",
    "strlen": "n = strlen(text)",
    "strcmp": "n = strcmp(text, text + 1)",
    "strncpy": "strncpy(big, text, n)",
    "explicit_bzero": "(explicit_bzero(big, n), 0)",
    "strstr": "block = strstr(text, text + 2)",
    "strcspn": "n = strcspn(text, text + 4)",
    "strtol": "strtol(text, 0, 0)",
    "strtod": "strtod(text, 0)",
    "getenv": "getenv(text)",
    "open": 'open("/dev/null", O_RDONLY)',
    "read": "read(-1, big, n)",
    "fstat": "fstat(0, (struct stat *)big)",
    "mmap": "mmap(0, n, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)",
    "getrandom": "getrandom(big, 32, 0)",
    "clock_gettime": "clock_gettime(CLOCK_REALTIME, (struct timespec *)big)",
    "pthread_mutex_lock": "pthread_mutex_lock((pthread_mutex_t *)big)",
    "pthread_rwlock_wrlock": "pthread_rwlock_wrlock((pthread_rwlock_t *)big)",
    "pthread_once": "pthread_once((pthread_once_t *)big, nothing)",
    "malloc": "malloc(n)",
    "malloc large": "malloc(n * 1000)",
    "calloc": "calloc(n, 3)",
    "realloc": "realloc(block, n * 9)",
    "free": "(free(block), 0)",
    "posix_memalign": "posix_memalign((void **)big, 4096, n)",
    "strdup": "strdup(text)",
    "signal": "signal(SIGUSR1, SIG_IGN)",
    "sysconf": "sysconf(_SC_NPROCESSORS_ONLN)",
    "fopen": 'fopen("/dev/null", "r")',
    "fwrite": "fwrite(big, 1, n, sink)",
    "snprintf": 'snprintf(big, n, "%s %d %f", text, (int)n, 1e30 / n)',
    "sscanf": 'sscanf(text, "%lf", (double *)big)',
    "sscanf text": 'sscanf(text, "%x%ms %ls", (int *)big, (char **)big + 1, (int *)big + 4)',
    "snprintf text": 'snprintf(big, n, "%2$s %1$d", 1, text)',
    "fprintf": 'fprintf(sink, "%s %f", text, 1e30 / n)',
    "strtod small": 'strtod("1.23456789012345678901234567890e-300", 0)',
    "strtold": 'strtold("1.23456789e-4900", 0)',
    "sscanf long": 'sscanf("1.23456789e-4900", "%Lf", (long double *)big)',
    "snprintf wide": 'snprintf(big, n, "%ls %.300f", L"wide", 1e300 / n)',
    "asprintf": 'asprintf((char **)big, "%s %f", text, 1e30 / n)',
    "dprintf": 'dprintf(fileno(sink), "%s %f", text, 1e30 / n)',
    "fscanf": 'fscanf(source, "%lf", (double *)big)',
    "reallocarray": "reallocarray(block, n, 9)",
    "realpath": 'realpath("/usr/../tmp", big)',
    "sendmsg": "sendmsg(-1, (struct msghdr *)big, 0)",
    "getpwuid": "getpwuid(0)",
    "iconv_open": 'iconv_open("UTF-16", "KOI8-R")',
    "dlopen": 'dlopen("libabsent.so", RTLD_NOW)',
    "snprintf long": 'snprintf(big, n, "%Lf", 1e300L / n)',
    "pthread_create": "pthread_create((pthread_t *)big, 0, idle, 0)",
}
PROGRAM = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <iconv.h>
#include <pthread.h>
#include <pwd.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PAINTED = 1 << 16 };
char big[1 << 18] __attribute__((aligned(64))), text[] = "12345.678e9 and more";
long n = 60000;
void *block;
FILE *sink, *source;
void nothing(void) {}
void *idle(void *unused) { return unused; }

void *measure(void *unused) {
    volatile unsigned char *rsp;
    __asm__ volatile("mov %%rsp, %0" : "=r"(rsp));
    for (long at = 1; at <= PAINTED; at++) rsp[-at] = 0xa5;
    CALL;
    long depth = PAINTED;
    while (depth && rsp[-depth] == 0xa5) depth--;
    printf("%ld", depth);
    return unused;
}

int main(void) {
    pthread_t thread;
    block = malloc(n), sink = fopen("/dev/null", "w"), source = fmemopen(text, 11, "r");
    return pthread_create(&thread, 0, measure, 0) || pthread_join(thread, 0);
}
"""


def depth_of(call, directory, compiler="gcc", binding="now"):
    need(compiler)
    program = directory / "measure"
    language = "c++" if compiler in CXX.values() else "c"
    flags = "-O0", "-fno-builtin", "-pthread", "-w", f"-Wl,-z,{binding}", f"-DCALL={call}"
    tool(compiler, *flags, "-x", language, "-", "-o", program, input=PROGRAM)
    return int(subprocess.run([program], capture_output=True, check=True).stdout)


def floats_of(call):
    return Floats.LONG_DOUBLE if "%Lf" in call else Floats.DOUBLE if re.search(r"%[l.\d]*f", call) else Floats.NONE


@pytest.mark.parametrize("compiler", ["gcc", "musl-gcc"])
@pytest.mark.parametrize("case", CALLS)
def test_an_import_stays_within_its_allowance(case, compiler, tmp_path):
    name = libc.converting(case.split()[0], floats_of(CALLS[case]))
    assert libc.is_known(name)
    assert 8 <= depth_of(CALLS[case], tmp_path, compiler) <= libc.allowance(name, is_musl=compiler == "musl-gcc")


def test_lazy_binding_stays_within_its_allowance(tmp_path):
    assert 512 < depth_of("getpid()", tmp_path, binding="lazy") <= libc.LAZY_BINDING_ALLOWANCE


def test_the_unwinder_stays_within_its_allowance(tmp_path):
    depth = depth_of("try { throw 1; } catch (int) {}", tmp_path, "g++")
    assert 1024 < depth <= libc.describe("__cxa_throw").allowance


def test_the_stack_arguments_of_imports_are_counted_where_they_can_be(tmp_path):
    dependency = """
        long none(long a) { return a; }
        long two(long a, long b, long c, long d, long e, long f, long g, long h) { return g + h; }
        long any(int n, ...) {
            __builtin_va_list list;
            __builtin_va_start(list, n);
            while (n--) __builtin_va_arg(list, long);
            return __builtin_va_arg(list, long);
        }"""
    expected = {"none": 0, "two": 16, "any": None, "missing": None, "strtod": 0, "snprintf": None, "syscall": None}
    user = "".join(f"void {name}(); void *to_{name} = {name};" for name in expected)
    build = "gcc", "-O2", "-shared", "-fPIC", "-w", "-xc", "-", "-o"
    tool(*build, tmp_path / "libdependency.so", input=dependency)
    tool(*build, tmp_path / "user.so", f"-L{tmp_path}", "-ldependency", input=user)
    allowances = allowances_of(tmp_path / "user.so")
    assert {name: allowances.stack_arguments(name) for name in expected} == expected


def allowances_of(path):
    return Allowances(path, Image(path.read_bytes()), [])


def test_the_installed_c_library_raises_the_table_but_never_lowers_it(tmp_path):
    c_library = """
        #define USE(bytes) volatile char frame[bytes]; frame[n] = 1; return frame[0]
        static long shallow(long n) { return n; }
        static long deep(long n) { USE(2000); }
        static void *choose(void) { extern int has_it; return has_it ? deep : shallow; }
        int has_it;
        long memset(long) __attribute__((ifunc("choose")));
        long bzero(long n) { return memset(n) + 1; }
        long malloc(long n) { return n; }
        __attribute__((noinline)) static long once(long n) { USE(5000); }
        long free(long n) { return n ? once(n) + 1 : 0; }
        long unheard_of(long n) { USE(7000); }
        long vast(long n) { USE(100000); }"""
    names = "memset", "bzero", "malloc", "free", "unheard_of", "vast"
    build = "gcc", "-O2", "-shared", "-fPIC", "-w", "-fno-builtin", "-nostdlib", "-xc", "-", "-o"
    tool(*build, tmp_path / "libc.so.6", "-Wl,-soname,libc.so.6,-z,now", input=c_library)
    user = "".join(f"void {name}(); void *to_{name} = {name};" for name in names)
    tool(*build, tmp_path / "user.so", "-xnone", tmp_path / "libc.so.6", "-Wl,-rpath,$ORIGIN", input=user)
    allowances = allowances_of(tmp_path / "user.so")
    assert 2000 <= allowances.of("memset") < allowances.of("bzero") < 2200
    assert allowances.describe("memset")[1] == "analysis of libc.so.6"
    assert allowances.describe("malloc") == (libc.describe("malloc").allowance, "table of the C library")
    assert allowances.of("free") == libc.describe("free").allowance
    assert "a rare path in libc.so.6 may take 5" in allowances.describe("free")[1]
    assert 7000 <= allowances.of("unheard_of") < allowances.of("vast") == libc.MOST_UNCERTAIN
    assert list(allowances.dependencies) == [str(tmp_path / "libc.so.6")]


@pytest.mark.parametrize(
    ("compiler", "name", "call"),
    [
        ("gcc", "tmpfile", "tmpfile()"),
        ("musl-gcc", "getcwd", "getcwd(0, 0)"),
    ],
)
def test_an_import_that_the_table_lacks_stays_within_its_allowance(compiler, name, call, tmp_path):
    source = f"void {name}(); void *pointer = {name};"
    tool(compiler, "-shared", "-fPIC", "-w", "-xc", "-", "-o", tmp_path / "user.so", input=source)
    assert not libc.is_known(name)
    assert depth_of(call, tmp_path, compiler) <= allowances_of(tmp_path / "user.so").of(name)

"""The allowances for the C and C++ libraries, against what those really use."""

import subprocess

import pytest
from support.building import CXX, need, tool
from zeroize_analysis import libc
from zeroize_analysis.elf.image import Image
from zeroize_rewrite._plan.allowances import Allowances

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
    "fprintf": 'fprintf(sink, "%s %f", text, 1e30 / n)',
    "pthread_create": "pthread_create((pthread_t *)big, 0, idle, 0)",
}
PROGRAM = """
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PAINTED = 1 << 16 };
char big[1 << 18] __attribute__((aligned(64))), text[] = "12345.678e9 and more";
long n = 60000;
void *block;
FILE *sink;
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
    block = malloc(n), sink = fopen("/dev/null", "w");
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


@pytest.mark.parametrize("compiler", ["gcc", "musl-gcc"])
@pytest.mark.parametrize("case", CALLS)
def test_an_import_stays_within_its_allowance(case, compiler, tmp_path):
    name = case.split()[0]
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
    allowances = Allowances(tmp_path / "user.so", Image((tmp_path / "user.so").read_bytes()), [])
    assert {name: allowances.stack_arguments(name) for name in expected} == expected

"""A call wipes what it has used before a callback, which may wait or not come back, and before a lock that is held."""

import pytest
from support.building import need, tool
from support.key_on_stack import assert_wiped, counter, library, outcome
from zeroize_patches.specs import RUN_DESCRIPTORS
from zeroize_rewrite import Options, rewrite
from zeroize_rewrite._cli import main
from zeroize_rewrite._core.pipeline import prepare
from zeroize_rewrite._core.plan import before_callbacks
from zeroize_rewrite._progress import SILENT

SOURCE = """#include <unistd.h>
typedef int Callback(unsigned);
static EXPAND(expand, 9000)
long calls(const unsigned char *key, Callback *back) { long sum = expand(key); return back(1) + sum; }
__attribute__((noipa)) static int notify(Callback *back) { return back(1); }
long jumps(const unsigned char *key, Callback *back) { long sum = expand(key); return notify(back) + sum; }
static int spin(unsigned time) { return time + 1; }
long sleeps_or_spins(const unsigned char *key, Callback *back) {
    Callback *volatile pause = back ? usleep : spin;
    long sum = expand(key);
    return pause(1) + sum;
}
long derive(const unsigned char *key) { return expand(key) + 1; }
long stream_read(Callback *back) { return back(1) + 1; }
long progress(Callback *back) { return back(1) + 2; }
"""
# As libssl has libcrypto derive a key, and then read from a source of the program's.
OUTER = """long derive(const unsigned char *), stream_read(void *);
long shakes_hands(const unsigned char *key, void *back) { long sum = derive(key); return stream_read(back) + sum; }
"""
# Its `usleep` never comes back, so the stack stays as it was during the wait.
HOST = """#include <setjmp.h>
static jmp_buf to;
int usleep(int time) { longjmp(to, 3); }
long CALLED(const unsigned char *, void *);
long op(const unsigned char *key) { return setjmp(to) ?: CALLED(key, usleep); }
"""


def before_and_after(workshop, tmp_path, folders, name, *flags):
    host = library(tmp_path, "host", HOST, f"-DCALLED={name}", f"-L{folders[0]}", *flags)
    return [outcome("/usr/bin/env", f"LD_PRELOAD={host}", counter(workshop), host, folder=each) for each in folders]


@pytest.fixture
def stock(workshop):
    return workshop.once("calling back", (), lambda directory: library(directory, "inner", SOURCE))


@pytest.mark.parametrize("name", ["calls", "jumps", "sleeps_or_spins"])
def test_a_callback_that_never_comes_back_finds_the_stack_wiped(workshop, harden, stock, tmp_path, name):
    folders = stock.parent, harden(stock, isolate=False).path.parent
    assert_wiped(*before_and_after(workshop, tmp_path, folders, name, "-linner"))


def test_the_frames_that_it_may_leave_are_named(harden, stock):
    report = harden(stock, isolate=False).report
    assert "the frames that some longjmps leave" in report.left_to_run
    assert not any("waits in other code" in text for text in report.left_to_run)


def test_a_member_of_a_group_wipes_what_another_has_left(workshop, tmp_path):
    inner, outer = library(tmp_path / "stock", "inner", SOURCE), library(tmp_path / "stock", "outer", OUTER, "-linner")
    assert main([str(outer), str(inner), "-o", f"{tmp_path}/hard/"]) == 0
    assert_wiped(*before_and_after(workshop, tmp_path, (inner.parent, tmp_path / "hard"), "shakes_hands", "-louter"))


def test_a_wait_in_a_library_that_is_no_member_is_named(tmp_path):
    library(tmp_path, "inner", SOURCE)
    report = rewrite(library(tmp_path, "outer", OUTER, "-linner"), dry_run=True)
    assert "the stack below some waits in other code" in report.left_to_run


def test_a_file_with_too_many_pointers_looks_at_those_for_input_and_names_the_others(stock, monkeypatch):
    def call_in(name):
        lines = tool("objdump", f"--disassemble={name}", "--no-show-raw-insn", stock).splitlines()
        return "0x" + next(line.split(":")[0].strip() for line in lines if "call   *" in line)

    monkeypatch.setattr(before_callbacks, "_MOST_SITES", 2)
    report = rewrite(stock, dry_run=True)
    assert "the stack below some waits in other code" in report.left_to_run
    note = next(note for note in report.notes if note.startswith("nothing is wiped before some calls"))
    assert call_in("progress") in note and call_in("stream_read") not in note


LOCKING = """#include <fcntl.h>
#include <pthread.h>
static EXPAND(expand, 9000)
long locks(const unsigned char *key, int kind, void *lock) {
    long sum = expand(key);
    if (kind == 0) return sum + pthread_mutex_lock(lock);
    if (kind == 1) return sum + pthread_rwlock_rdlock(lock);
    if (kind < 4) return sum + pthread_rwlock_wrlock(lock);
    return sum + fcntl(*(int *)lock, 38, &(struct flock){.l_type = F_WRLCK}); /* F_OFD_SETLKW */
}"""
# For each kind of lock, it counts the key on the stack of a thread that waits for it.
HOLDER = r"""
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
long locks(const unsigned char *, int, void *);
static unsigned char key[32], stack[1 << 17] __attribute__((aligned(4096)));
static volatile int kind, waiter;
static void *work(void *lock) { waiter = syscall(SYS_gettid); return (void *)locks(key, kind, lock); }
static int waits(void) {
    char path[64];
    long call = -1;
    sprintf(path, "/proc/self/task/%d/syscall", waiter);
    FILE *file = fopen(path, "r");
    if (file) fscanf(file, "%ld", &call), fclose(file);
    return call == SYS_futex || call == SYS_fcntl;
}
int main(int count, char **arguments) {
    for (int at = 0; at < 32; at++) key[at] = 0x81 + 3 * at;
    for (; kind < 5; kind++) {
        pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
        pthread_rwlock_t both = PTHREAD_RWLOCK_INITIALIZER;
        int mine = open(arguments[1], O_RDWR | O_CREAT, 0600), yours = open(arguments[1], O_RDWR), pieces = 0;
        pthread_mutex_lock(&mutex);
        (kind == 3 ? pthread_rwlock_rdlock : pthread_rwlock_wrlock)(&both);
        if (kind == 4) fcntl(mine, 38, &(struct flock){.l_type = F_WRLCK});
        pthread_t thread;
        pthread_attr_t attributes;
        void *result;
        memset(stack, waiter = 0, sizeof stack);
        pthread_attr_init(&attributes), pthread_attr_setstack(&attributes, stack, sizeof stack);
        pthread_create(&thread, &attributes, work, kind == 0 ? (void *)&mutex : kind < 4 ? (void *)&both : &yours);
        while (!waits()) usleep(1000);
        for (size_t at = 0; at + 8 <= sizeof stack; at++) pieces += !memcmp(stack + at, key, 8);
        pthread_mutex_unlock(&mutex), pthread_rwlock_unlock(&both), close(mine), pthread_join(thread, &result);
        printf("%ld %d ", (long)result, pieces);
    }
}"""


@pytest.mark.parametrize("compiler", ["gcc", "musl-gcc"])
def test_a_thread_that_waits_for_a_lock_holds_no_key(tmp_path, compiler):
    need(compiler)
    stock, program = library(tmp_path / "stock", "locking", LOCKING, compiler=compiler), tmp_path / "holder"
    tool(compiler, "-O1", "-w", "-xc", "-", f"-L{stock.parent}", "-llocking", "-o", program, input=HOLDER)
    rewrite(stock, tmp_path / "hard" / stock.name)
    before, after = (outcome(program, tmp_path / "lock", folder=tmp_path / each) for each in ("stock", "hard"))
    assert all(before[1::2]) and len(before) == 10
    assert after[::2] == before[::2] and not any(after[1::2])


READING = """#include <unistd.h>
static EXPAND(expand, 9000)
long reads(const unsigned char *key, int file) { long sum = expand(key); return sum + read(file, 0, 0); }"""
# It stands in for `run`, with a `read` that counts the key on the dead stack.
READER = r"""
#include <stdio.h>
long reads(const unsigned char *, int);
#ifdef TABLE
unsigned char TABLE[2 << 18] = {[4] = 1, [5] = 2, [1 << 18] = 2};
#endif
static unsigned char key[32];
static int pieces;
long read(int file, void *to, unsigned long size) {
    volatile unsigned char *top = __builtin_frame_address(0);
    for (int depth = 200; depth < 9000; depth++) pieces += top[-depth] == key[0] && top[1 - depth] == key[1];
    return file;
}
int main(void) {
    int files[] = {3, 4, 5, 1 << 18, -1};
    for (int at = 0; at < 32; at++) key[at] = 0x81 + 3 * at;
    for (int at = 0; at < 5; at++, pieces = 0) printf("%ld ", reads(key, files[at])), printf("%d ", pieces);
}"""


@pytest.mark.parametrize("has_table", [False, True])
def test_a_copy_spares_the_wipe_only_for_a_socket_that_run_knows_to_be_nonblocking(tmp_path, has_table):
    stock, program = library(tmp_path / "stock", "reading", READING), tmp_path / "reader"
    flags = "-O1", "-w", "-rdynamic", *[f"-DTABLE={RUN_DESCRIPTORS}"] * has_table
    tool("gcc", *flags, "-xc", "-", f"-L{stock.parent}", "-lreading", "-o", program, input=READER)
    (copy,) = prepare([stock], None, Options(), True, SILENT, is_for_run=True)
    (tmp_path / "hard").mkdir()
    (tmp_path / "hard" / stock.name).write_bytes(copy.hardened.data)
    before, after = (outcome(program, folder=tmp_path / each) for each in ("stock", "hard"))
    assert all(before[1::2]) and after[::2] == before[::2]
    assert [bool(pieces) for pieces in after[1::2]] == [False, False, has_table, False, False]

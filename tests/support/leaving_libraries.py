"""Generates libraries that put a key on the stack and in registers, and then leave in one of many ways."""

import random

from .processor import HAS_AVX, HAS_AVX512

_GENERAL = ("rcx", "rsi", "r8", "r9", "r10", "r11")
# Unless DWARF says what a callee returns, these may hold its result, and so the next call's argument.
_MAY_BE_PASSED_ON = ("rdx", "xmm0", "xmm1")
_PRELUDE = r"""
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>
#include <unistd.h>
#ifdef IS_DECLARED /* a function that the compiler has specialised has no declaration */
#define OWN static __attribute__((noipa, unused))
#else
#define OWN static __attribute__((noinline, unused))
#endif
typedef const unsigned char *Key;
typedef float Vector __attribute__((vector_size(16)));
typedef struct { long a; double b; } Mixed;
typedef struct { double a, b; } Pair;
typedef struct {
    jmp_buf error;
    ucontext_t parked, *home;
    void (*progress)(int), (*jump)(int), (*throw_code)(int);
    char *thread_frame, fibre_stack[1 << 16];
} Host;
extern unsigned char key[32];
static volatile long sink;
"""
# `%s` is the work. Each defines `op(Key, Host *)`, or what `op` needs.
_WAYS = {
    "returns": "%s;",
    "longjmp": "%s; if (sink >= 0) longjmp(host->error, 1);",
    "throw": "%s; if (sink >= 0) __cxa_throw(__cxa_allocate_exception(sizeof(int)), &_ZTIi, 0);",
    "fibre": """shared = host; getcontext(&host->parked);
        host->parked.uc_stack = (stack_t){.ss_sp = host->fibre_stack, .ss_size = sizeof host->fibre_stack};
        makecontext(&host->parked, fibre, 0); swapcontext(&starter, &host->parked);""",
    "context": "%s; swapcontext(&host->parked, host->home);",
    "callback": "%s; host->progress(50); sink++;",
    "callback that jumps": "%s; host->jump(50); sink++;",
    "callback that throws": "%s; host->throw_code(50); sink++;",
    "lazy import": "%s; sink = !getppid();",
    "hand-over": "void *block = malloc(32); %s; release(block);",
    "worker": "static pthread_t t; shared = host; pthread_create(&t, 0, worker, 0); sem_wait(&done); usleep(20000);",
    "lock": """static pthread_t t; shared = host; pthread_mutex_lock(&held);
        pthread_create(&t, 0, worker, 0); sem_wait(&done); usleep(20000);""",
    "thread exit": "pthread_t t; shared = host; pthread_create(&t, 0, lane, 0); pthread_join(t, 0);",
    "constructor": "sink++;",
    "destructor": 'dlclose(dlopen("libmoduleSEED.so", RTLD_NOW));',
}
WAYS = len(_WAYS)
_HELPERS = {
    "hand-over": "static void (*release)(void *) = free; void set_free_SEED(void (*to)(void *)) { release = to; }",
    "worker": """static Host *shared; static sem_t done, never;
        OWN void *worker(void *none) {
            shared->thread_frame = __builtin_frame_address(0);
            for (;; sem_wait(&never)) { sem_post(&done); sink = none != 0; %s; } }""",
    "throw": "extern char _ZTIi; void *__cxa_allocate_exception(size_t); void __cxa_throw(void *, void *, void *);",
    "fibre": """static Host *shared; static ucontext_t starter;
        OWN void fibre(void) { for (;; swapcontext(&shared->parked, &starter)) %s; }""",
    "lock": """static Host *shared; static sem_t done; static pthread_mutex_t held;
        OWN void *worker(void *none) {
            shared->thread_frame = __builtin_frame_address(0);
            sem_post(&done); %s; pthread_mutex_lock(&held); return none; }""",
    "thread exit": """static Host *shared;
        OWN void *lane(void *none) { shared->thread_frame = __builtin_frame_address(0); %s; pthread_exit(none); }""",
    "constructor": "__attribute__((constructor)) static void start(void) { %s; }",
    "destructor": "\n#ifdef IS_MODULE\n__attribute__((destructor)) static void end(void) { %s; }\n#endif\n",
}
# The type, the value, and how the program prints it.
RESULTS = {
    "long": ("sink + 3", 'printf("%ld\\n", r)'),
    "double": ("sink + 0.5", 'printf("%g\\n", r)'),
    "long double": ("sink + 0.25L", 'printf("%Lg\\n", r)'),
    "Vector": ("(Vector){sink, 1, 2, 3}", 'printf("%g %g\\n", r[1], r[3])'),
    "Mixed": ("(Mixed){sink + 1, sink + 2.5}", 'printf("%ld %g\\n", r.a, r.b)'),
    "Pair": ("(Pair){sink + 1.5, sink + 2.5}", 'printf("%g %g\\n", r.a, r.b)'),
}


def _loads(rng, avoided):
    """Assembly that puts parts of the key, which rdi points to, in some registers of each kind."""
    general = [name for name in ("rax", "rdx", *rng.sample(_GENERAL, 3)) if name not in avoided]
    vectors = [name for name in (f"xmm{n}" for n in (0, 1, *rng.sample(range(2, 16), 5))) if name not in avoided]
    lines = [f"mov {8 * rng.randrange(4)}(%0), %%{name}" for name in general]
    wide = HAS_AVX and rng.random() < 0.5
    lines += [f"vmovdqu (%0), %%y{name[1:]}" if wide else f"movdqu (%0), %%{name}" for name in vectors]
    if HAS_AVX512:
        lines += [f"vmovdqu64 (%0), %%ymm{rng.randrange(16, 32)}", f"kmovq 8(%0), %%k{rng.randrange(8)}"]
    if rng.random() < 0.5:
        lines += [f"movq 16(%0), %%mm{rng.randrange(8)}", "emms"]
    clobbers = ", ".join(f'"{name}"' for name in (*general, *vectors, "memory"))
    return f'__asm__ volatile("{"; ".join(lines)}" : : "D"(key) : {clobbers});'


def flags(seed):
    """Every other round of the ways has debug information."""
    declared = ("-g", "-DIS_DECLARED") if seed // WAYS % 2 else ()
    level = ("-O2", "-O1", "-Os")[seed // WAYS % 3]
    return level, "-fexceptions", f"-Wl,-z,{'now' if seed % 7 < 4 else 'lazy'}", *declared


def generate(seed):
    """Gives the way, the source, and the result type of `value_SEED`."""
    rng = random.Random(seed)
    way, result = list(_WAYS)[seed % len(_WAYS)], rng.choice(list(RESULTS))
    avoided = _MAY_BE_PASSED_ON if way.startswith(("callback", "hand-over")) and "-g" not in flags(seed) else ()
    size, levels = rng.choice([64, 900, 5000, 30000]), rng.choice([0, 0, 3, 40])
    work = f"dig({levels})"
    source = f"""{_PRELUDE}
        OWN void spread(void) {{
            volatile unsigned char schedule[{size}];
            for (int at = 0; at < {size}; at++) schedule[at] = ((volatile unsigned char *)key)[at % 32];
            {_loads(rng, avoided)}
        }}
        OWN void dig(int levels) {{ if (levels) dig(levels - 1); else spread(); __asm__ volatile(""); }}
        {_HELPERS.get(way, "").replace("%s", work)}
        void op_SEED(Host *host) {{ {_WAYS[way].replace("%s", work)} }}
        {result} value_SEED(void) {{ spread(); return {RESULTS[result][0]}; }}
    """
    return way, source.replace("SEED", str(seed)), result


CATCHER = """extern "C" void catching(void (*op)(void *), void *host) { try { op(host); } catch (int) {} }
extern "C" void throws(int code) { throw code; }"""


def program(seeds):
    """It prints each result, and on lines that start with `left` how many pieces of the key each library left."""
    cases = ""
    for seed in seeds:
        _, _, result = generate(seed)
        cases += f"""
        void op_{seed}(Host *); {result} value_{seed}(void);
        static void call_{seed}(void) {{
            if (!setjmp(host.error)) catching(op_{seed}, &host);
            SAVE();
            getpid(); /* only a further call shows that nothing reads st0 */
        }}
        static void read_{seed}(void) {{ volatile {result} r = value_{seed}(); SAVE(); {RESULTS[result][1]}; }}"""
    calls = "".join(f"judge({seed}, read_{seed}, call_{seed});" for seed in seeds)
    return rf"""{_PRELUDE}
    #include <signal.h>
    #include <stdio.h>
    #include <sys/mman.h>
    #include <string.h>
    unsigned char key[32] = "0123456789abcdefghijklmnopqrstuv";
    static Host host;
    static ucontext_t home;
    static struct {{ char stack[1 << 17], state[1 << 14]; gregset_t general; }} seen;
    /* A fault saves the registers. Code that read them would count as a caller that needs them. */
    static char guard[4096] __attribute__((aligned(4096)));
    #define SAVE() __asm__ volatile("movb $0, %0; xor %%eax, %%eax; xor %%edx, %%edx; xorps %%xmm0, %%xmm0;" \
        "xorps %%xmm1, %%xmm1" : "=m"(guard) : : "rax", "rdx", "xmm0", "xmm1")
    static void save(int signal, siginfo_t *details, void *context) {{
        const mcontext_t *registers = &((ucontext_t *)context)->uc_mcontext;
        if (details->si_addr != guard) abort();
        memcpy(seen.general, registers->gregs, sizeof seen.general);
        memcpy(seen.state, registers->fpregs, ((unsigned *)registers->fpregs)[120]); /* the kernel's size for them */
        memset(seen.state + 416, 0, 48); /* xsave leaves these as the stack had them */
        mprotect(guard, sizeof guard, PROT_READ | PROT_WRITE);
    }}
    static void progress(int done) {{ SAVE(); sink = done - 50; }}
    static void jump(int done) {{ SAVE(); longjmp(host.error, done); }}
    void catching(void (*)(Host *), Host *), throws(int);
    static void throw_code(int done) {{ SAVE(); throws(done); }}
    static int pieces(const char *start, size_t size) {{
        int count = 0;
        for (size_t at = 0; at + 8 <= size; at++)
            for (int part = 0; part < 32; part += 8) {{
                int same = 0;
                while (same < 8 && start[at + same] == ((volatile char *)key)[part + same]) same++;
                count += same == 8;
            }}
        return count;
    }}
    static int left_by(void (*call)(void)) {{
        static ucontext_t painted;
        memset(&seen, 0, sizeof seen);
        sigaction(SIGSEGV, &(struct sigaction){{.sa_sigaction = save, .sa_flags = SA_SIGINFO}}, 0);
        mprotect(guard, sizeof guard, PROT_READ);
        host = (Host){{.home = &home, .progress = progress, .jump = jump, .throw_code = throw_code}};
        getcontext(&painted);
        painted.uc_stack = (stack_t){{.ss_sp = seen.stack, .ss_size = sizeof seen.stack}}, painted.uc_link = &home;
        makecontext(&painted, call, 0);
        swapcontext(&home, &painted);
        int count = pieces((char *)&seen, sizeof seen) + pieces((char *)&host, sizeof host);
        return count + (host.thread_frame ? pieces(host.thread_frame - (1 << 16), 1 << 16) : 0);
    }}
    static void judge(int seed, void (*read)(void), void (*call)(void)) {{
        int by_value = left_by(read);
        printf("left %d %d %d\n", seed, by_value, left_by(call));
    }}
    {cases}
    int main(void) {{
        char *frame = __builtin_frame_address(0);
        for (volatile char *at = frame; at > frame - (1 << 16); at -= 4096) sink = *at & 0;
        printf("left -1 0 %d\n", pieces(frame - (1 << 16), 1 << 16));
        {calls}
    }}"""

/* The main program of every driver: runs the scenarios named on the command line, or all of them. */
#define _GNU_SOURCE
#include "residue.h"

#include <cpuid.h>
#include <errno.h>
#include <link.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "secret.h"
#include "snapshot.h"

enum { PAGE = 4096, STACK_BYTES = 1 << 20, RETURN_ADDRESS = 8, SCRATCH_REGISTERS = 9, MAX_SCENARIOS = 64 };
enum { ARITHMETIC_FLAGS = 0x8d5, DIRECTION_FLAG = 0x400, MXCSR_CONTROL = 0xffc0 };
/* The legacy part of an xsave area, and the numbers of the later components. */
enum { X87_CONTROL = 0, X87_TAGS = 4, MXCSR = 24, X87_REGISTERS = 32, XMM_REGISTERS = 160 };
enum { YMM_HIGH = 2, OPMASK = 5, ZMM_HIGH = 6, ZMM_16_TO_31 = 7, COMPONENTS };

struct snapshot {
    unsigned char xsave[SNAPSHOT_GENERAL];
    uint64_t general[GENERAL_REGISTERS], flags;
} __attribute__((aligned(64)));

struct snapshot before, after;
unsigned char *argument_page, *call_top, *returned_rsp;
void *target;
int has_xsave;
volatile int single_step;
void measured_call(void), paint_registers(int has_avx);

static const char *const general_names[] = {"rax", "rcx", "rdx", "rsi", "rdi", "r8",  "r9",
                                            "r10", "r11", "rbx", "r12", "r13", "r14", "r15"};
static unsigned component_offset[COMPONENTS]; /* 0 where the processor lacks the component */
static unsigned char *stack_bottom, *painted_until;
static const char *call_name;
static long call_results;
static struct {
    const char *name;
    void (*run)(void);
} scenarios[MAX_SCENARIOS];
static int scenario_count;

static uint64_t read_bytes(const void *from, size_t size) {
    uint64_t value = 0;
    memcpy(&value, from, size);
    return value;
}

static long count_secret(const unsigned char *bytes, size_t size) {
    /* Inverted, so that the search itself never holds the secret. */
    static const volatile uint32_t low = ~(uint32_t)SECRET, high = ~(uint32_t)(SECRET >> 32);
    long count = 0;
    for (size_t at = 0; at + 4 <= size; at++) {
        uint32_t inverted = ~(uint32_t)read_bytes(bytes + at, 4);
        count += inverted == low || inverted == high;
    }
    return count;
}

struct findings {
    char dirty[1024];
    long secret;
};

static void list_name(char *list, const char *name) {
    sprintf(list + strlen(list), "%s\"%s\"", *list ? "," : "", name);
}

/* Beyond the result, each word of a register must be zero or unchanged. */
static void examine(struct findings *found, const char *name, const void *old, const void *new, int size, int result) {
    int dirty = 0;
    for (int at = result; at < size; at = (at | 7) + 1) {
        int length = 8 - at % 8;
        uint64_t now = read_bytes((const char *)new + at, length);
        if (now && now != read_bytes((const char *)old + at, length)) {
            dirty = 1;
            found->secret += count_secret((const unsigned char *)new + at, length);
        }
    }
    if (dirty) list_name(found->dirty, name);
}

static void gather_vector(const struct snapshot *from, int n, unsigned char out[64]) {
    memset(out, 0, 64);
    if (n >= 16) {
        if (component_offset[ZMM_16_TO_31])
            memcpy(out, from->xsave + component_offset[ZMM_16_TO_31] + 64 * (n - 16), 64);
        return;
    }
    memcpy(out, from->xsave + XMM_REGISTERS + 16 * n, 16);
    if (component_offset[YMM_HIGH]) memcpy(out + 16, from->xsave + component_offset[YMM_HIGH] + 16 * n, 16);
    if (component_offset[ZMM_HIGH]) memcpy(out + 32, from->xsave + component_offset[ZMM_HIGH] + 32 * n, 32);
}

static int result_size(int field) { return call_results >> 8 * field & 0xff; }

static void examine_registers(struct findings *found) {
    char name[8];
    for (int n = 0; n < SCRATCH_REGISTERS; n++)
        examine(found, general_names[n], &before.general[n], &after.general[n], 8,
                n == 0 ? result_size(0) : n == 2 ? result_size(1) : 0);
    for (int n = 0; n < 32; n++) {
        unsigned char old[64], new[64];
        gather_vector(&before, n, old);
        gather_vector(&after, n, new);
        sprintf(name, "xmm%d", n);
        examine(found, name, old, new, 64, n < 2 ? result_size(2 + n) : 0);
    }
    for (int n = 0; n < 8 && component_offset[OPMASK]; n++) {
        unsigned at = component_offset[OPMASK] + 8 * n;
        sprintf(name, "k%d", n);
        examine(found, name, before.xsave + at, after.xsave + at, 8, 0);
    }
    /* A result rotates the x87 stack, so these are compared with the paint. An MMX write sets the exponent bits. */
    const uint64_t paint = 0x0101010101010101u * PAINT;
    for (int n = result_size(4); n < 8; n++) {
        const unsigned char *new = after.xsave + X87_REGISTERS + 16 * n;
        sprintf(name, "st%d", n);
        if (memcmp(new, before.xsave + X87_REGISTERS + 16 * n, 8)) examine(found, name, &paint, new, 8, 0);
    }
}

void report_call(int abandoned) {
    if (!target) return;
    int saved_errno = errno;
    const uint64_t *word = (uint64_t *)stack_bottom;
    while (*word == 0x0101010101010101u * PAINT) word++;
    unsigned char *lowest = painted_until = (unsigned char *)word, *end = call_top - RETURN_ADDRESS;
    while (*lowest == PAINT && lowest < end) lowest++;
    long dirty_bytes = 0;
    for (const unsigned char *at = lowest; at < end; at++) dirty_bytes += *at != 0 && *at != PAINT;

    struct findings found = {0};
    examine_registers(&found);
    char clobbered[128] = "";
    for (int n = SCRATCH_REGISTERS; n < GENERAL_REGISTERS && !abandoned; n++)
        if (before.general[n] != after.general[n]) list_name(clobbered, general_names[n]);
    if (returned_rsp != call_top && !abandoned) list_name(clobbered, "rsp");

    fprintf(stderr,
            "@call {\"name\":\"%s\",\"depth\":%ld,\"dirty_bytes\":%ld,\"dirty_registers\":[%s],\"secret_on_stack\":%ld,"
            "\"secret_in_registers\":%ld,\"clobbered\":[%s],\"rax\":%lu,\"flags\":%lu,\"modes\":[%lu,%lu,%d,%lu]}\n",
            call_name, (long)(call_top - lowest), dirty_bytes, found.dirty, count_secret(lowest, call_top - lowest),
            found.secret, clobbered, after.general[0], after.flags & ARITHMETIC_FLAGS, after.flags & DIRECTION_FLAG,
            read_bytes(after.xsave + X87_CONTROL, 2), __builtin_popcount(after.xsave[X87_TAGS]),
            read_bytes(after.xsave + MXCSR, 4) & MXCSR_CONTROL);
    errno = saved_errno;
}

void *prepare_call(const char *name, void *function, long results) {
    /* Valgrind and gdb are to see the library, not a change of stacks. */
    if (getenv("UNMEASURED")) return function;
    call_name = name;
    target = function;
    call_results = results;
    memset(painted_until, PAINT, stack_bottom + STACK_BYTES - painted_until);
    painted_until = stack_bottom;
    paint_registers(component_offset[YMM_HIGH]);
    return (void *)measured_call;
}

void report_memory(const char *name, const void *start, size_t size) {
    report_figure(name, count_secret(start, size));
}

void report_figure(const char *name, long value) { fprintf(stderr, "@figure [\"%s\",%ld]\n", name, value); }

static int report_library(struct dl_phdr_info *info, size_t size, void *unused) {
    fprintf(stderr, "@loaded \"%s\"\n", info->dlpi_name);
    return 0;
}

void report_loaded_libraries(void) { dl_iterate_phdr(report_library, NULL); }

long mapped_kib(void) {
    long pages;
    FILE *file = fopen("/proc/self/statm", "r");
    if (fscanf(file, "%ld", &pages) != 1) abort();
    fclose(file);
    return pages * PAGE / 1024;
}

void add_scenario(const char *name, void (*run)(void)) {
    scenarios[scenario_count].name = name;
    scenarios[scenario_count++].run = run;
}

static void find_components(void) {
    unsigned a, b, c, d, enabled;
    __cpuid(1, a, b, c, d);
    has_xsave = c & bit_OSXSAVE;
    if (!has_xsave) return;
    __asm__("xgetbv" : "=a"(enabled), "=d"(d) : "c"(0));
    for (int n = YMM_HIGH; n < COMPONENTS; n++)
        if (enabled & XSAVE_COMPONENTS & 1u << n) __cpuid_count(0xd, n, a, component_offset[n], c, d);
}

static void run_scenarios(const char *name) {
    int found = 0;
    for (int n = 0; n < scenario_count; n++)
        if (!name || !strcmp(name, scenarios[n].name)) {
            printf("== %s\n", scenarios[n].name);
            scenarios[n].run();
            found = 1;
        }
    if (!found) {
        fprintf(stderr, "no scenario %s\n", name);
        exit(2);
    }
}

int main(int argc, char **argv) {
    /* measured_call copies ARGUMENT_BYTES from its caller's frame upwards, so that much must exist. */
    char headroom[ARGUMENT_BYTES];
    __asm__ volatile("" : : "r"(headroom) : "memory");
    /* One write for each line, so that those of a forked child stay whole. */
    static char records[4096];
    setvbuf(stderr, records, _IOLBF, sizeof records);
    setvbuf(stdout, NULL, _IOLBF, 0);
    find_components();
    unsigned char *guard = mmap(NULL, PAGE + STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(guard, PAGE, PROT_NONE);
    painted_until = stack_bottom = guard + PAGE;
    argument_page = stack_bottom + STACK_BYTES - PAGE - ARGUMENT_BYTES;

    report_loaded_libraries();
    if (argc == 1) run_scenarios(NULL);
    for (int n = 1; n < argc; n++) run_scenarios(argv[n]);
    return 0;
}

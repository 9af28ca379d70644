/* Functions that a caller reaches by adding a distance to another's address, which no analysis of the file can see. */
#include "secret.h"

#define FUNCTION(name, body) __asm__(".text\n.p2align 4\n" #name ":\n" body)

/* No unwind entry, no type and no size. The first returns its argument plus one, and leaves the secret behind. */
FUNCTION(bare, "movabs $0x5EC2E7D1C0DEF00D, %rax; mov %rax, -64(%rsp); lea 1(%rdi), %rax; ret");
FUNCTION(tidy, "lea 1(%rdi), %rax; ret");
/* Goes on in r11 and the red zone, so that anything that takes its middle for a function's start is noticed. */
FUNCTION(patient, "mov %rdi, %r11; mov %rdi, -16(%rsp); 1: dec %rdi; jnz 1b; mov -16(%rsp), %rax; add %r11, %rax; ret");
FUNCTION(landing, "lea 1(%r11), %rax; add -8(%rsp), %rax; jmp *%rsi");
FUNCTION(anchor, "ret");

__attribute__((used)) static long compiled(long value, void (*callback)(void)) {
    volatile unsigned long key[4] = {SECRET, SECRET, SECRET, SECRET};
    if (callback) callback();
    return value + (key[0] == SECRET);
}

__asm__(".section .rodata\n.globl distances\n.type distances, @object\n.size distances, 40\n.p2align 3\ndistances:\n"
        ".quad bare - anchor, tidy - anchor, patient - anchor, landing - anchor, compiled - anchor\n"
        ".globl own_distance\n.type own_distance, @object\n.size own_distance, 8\nown_distance: .quad anchor - .\n"
        ".text");

static volatile int started;
__attribute__((constructor)) static void start(void) { started = 1; }
__attribute__((destructor)) static void stop(void) { started = 0; }

static long listed_choice(long value) { return value + started; }
static void *choose(void) { return listed_choice; }
long listed(long value) __attribute__((ifunc("choose")));

long waits(void (*callback)(void)) { return callback(), started; }

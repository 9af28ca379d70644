#include "overlay.h"

#include "app/bytes.h"
#include "app/copies.h"
#include "app/environment.h"
#include "app/execute.h"
#include "app/memory.h"
#include "app/start.h"
#include "by_loader.h"
#include "segments.h"
#include "symbols/symbols.h"

// The kernel starts the heap at most 1 GiB behind the program, with nothing between them.
#define FARTHEST_HEAP (2UL << 30)
// How glibc registers its area for restartable sequences. A C library of 2.28 has no header for them.
enum { SYSCALL_RSEQ = 334, RSEQ_UNREGISTER = 1, RSEQ_SIGNATURE = 0x53053053, RSEQ_ALIGNMENT = 32 };

struct process {
    const char **environment;
    struct elf_file stock, copy, loader;
    uintptr_t base, loader_base;
};

static const struct copy *own_copy(const struct settings *settings, const char **environment) {
    struct identity program = identify(OWN_PROGRAM);
    if (program.is_regular)
        return copy_of(settings, MAPPED, &program);
    // A chroot may have no /proc. For a script, the first argument is the interpreter.
    const char *executed = (const char *)auxiliary_value(environment, AT_EXECFN);
    for (const char *const *path = LIST(executed, *arguments_before(environment)); *path; path++) {
        program = identify(*path);
        const struct copy *copy = copy_of(settings, MAPPED, &program);
        if (copy)
            return copy;
    }
    return NULL;
}

static size_t table_size(const struct elf_file *elf) {
    return elf->header->e_phnum * sizeof(Elf64_Phdr);
}

static bool is_what_runs(const struct elf_file *elf, const char **environment) {
    return auxiliary_value(environment, AT_PHNUM) == elf->header->e_phnum &&
           bytes_equal((const void *)auxiliary_value(environment, AT_PHDR), elf->segments, table_size(elf));
}

// The loader's code differs from its file if a debugger has set a breakpoint there, or the file has just been updated.
// A debugger may also have set some in the program, and finds the copy's symbols only if that is executed.
static bool can_restart_loader(struct process *process) {
    const Elf64_Phdr *name = segment_of_type(&process->stock, PT_INTERP);
    return name && map_elf((const char *)process->stock.file.bytes + name->p_offset, &process->loader) &&
           bytes_equal((const void *)process->loader_base, process->loader.header, sizeof(Elf64_Ehdr)) &&
           has_code_of(&process->loader, process->loader_base);
}

// The kernel would go on writing to the area, and refuse the one that the loader registers next.
static bool unregister_rseq(const struct process *process) {
    const Elf64_Phdr *segment = segment_of_type(&process->loader, PT_DYNAMIC);
    if (!segment)
        return false;
    const Elf64_Dyn *dynamic = (const Elf64_Dyn *)(process->loader_base + segment->p_vaddr);
    struct symbol_table symbols = read_symbol_table(process->loader_base, dynamic);
    const unsigned int *size = find_address(&symbols, "__rseq_size");
    const ptrdiff_t *offset = find_address(&symbols, "__rseq_offset");
    if (!size || !offset || !*size)
        return true;
    long area = (long)__builtin_thread_pointer() + *offset;
    long aligned = (*size + RSEQ_ALIGNMENT - 1L) / RSEQ_ALIGNMENT * RSEQ_ALIGNMENT; // glibc's versions differ in this
    return !system_call_6(SYSCALL_RSEQ, area, aligned, RSEQ_UNREGISTER, RSEQ_SIGNATURE, 0, 0) ||
           !system_call_6(SYSCALL_RSEQ, area, *size, RSEQ_UNREGISTER, RSEQ_SIGNATURE, 0, 0);
}

// Moves the heap's end past the added segments, if it is in their way. Nothing of the first start is needed from it.
static bool make_room(uintptr_t base, uintptr_t stock_end, uintptr_t end) {
    uintptr_t heap = (uintptr_t)system_call(SYS_brk, 0, 0, 0);
    if (heap < base || heap > stock_end + FARTHEST_HEAP)
        return false;
    return heap >= end || (uintptr_t)system_call(SYS_brk, (long)end, 0, 0) == end;
}

// A duplicate of the copy's program headers, behind its last segment, which grows to take them in.
static const Elf64_Phdr *moved_headers(const struct elf_file *copy, uintptr_t base) {
    uintptr_t place = end_of(copy, base);
    long flags = MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS, size = (long)table_size(copy);
    if (system_call_6(SYS_mmap, (long)place, size, PROT_READ | PROT_WRITE, flags, -1, 0) < 0)
        return NULL;
    Elf64_Phdr *table = (Elf64_Phdr *)place;
    for (Elf64_Phdr *each = table; each < table + copy->header->e_phnum; each++) {
        *each = copy->segments[each - table];
        if (each->p_type == PT_PHDR)
            each->p_vaddr = each->p_paddr = place - base;
        if (each->p_type == PT_LOAD && base + each->p_vaddr + each->p_memsz > place - PAGE) // no two share a page
            each->p_memsz = place + table_size(copy) - base - each->p_vaddr;
    }
    return system_call(SYS_mprotect, (long)place, size, PROT_READ) ? NULL : table;
}

// The kernel goes on telling a debugger where the stock program's headers are, and gdb finds the program only if they
// are still the stock file's. So those are put back, and the ELF header points to the copy's in another place.
static const Elf64_Phdr *place_headers(const struct process *process) {
    const struct elf_file *copy = &process->copy;
    uintptr_t base = process->base, old = auxiliary_value(process->environment, AT_PHDR) - base;
    const Elf64_Phdr *own = segment_of_type(copy, PT_PHDR), *holder = segment_at(copy, old);
    // Code that has been writable may not be allowed to run again.
    if (!own || own->p_vaddr != old || !holder || holder->p_offset || holder->p_flags & PF_X)
        return own ? (const Elf64_Phdr *)(base + own->p_vaddr) : NULL;
    const Elf64_Phdr *table = moved_headers(copy, base);
    Elf64_Off offset = (uintptr_t)table - base - holder->p_vaddr;
    bool is_done =
        table &&
        write_to_segment(copy, base, holder->p_vaddr + offsetof(Elf64_Ehdr, e_phoff), &offset, sizeof offset) &&
        write_to_segment(copy, base, old, process->stock.segments, table_size(&process->stock));
    return is_done ? table : NULL;
}

static bool map_copy(const struct process *process) {
    const struct elf_file *stock = &process->stock, *copy = &process->copy;
    uintptr_t base = process->base, entry = stock->header->e_entry;
    const Elf64_Phdr *code = segment_at(stock, entry);
    if (!code || copy->header->e_entry != entry)
        return false;
    // A tracer such as `search` waits for the program with a breakpoint on its first instruction.
    uint8_t first = *(const uint8_t *)(base + entry);
    bool has_breakpoint = first != stock->file.bytes[entry - code->p_vaddr + code->p_offset];
    if (!make_room(base, end_of(stock, base), end_of(copy, base) + (table_size(copy) / PAGE + 1) * PAGE) ||
        !map_segments(copy, base, 0) || (has_breakpoint && !write_to_segment(copy, base, entry, &first, 1)))
        return false;
    const Elf64_Phdr *table = place_headers(process);
    if (!table)
        return false;
    *auxiliary_entry(process->environment, AT_PHDR) = (uintptr_t)table;
    *auxiliary_entry(process->environment, AT_PHNUM) = copy->header->e_phnum;
    return true;
}

// The psABI has rdx hold a function for atexit, or zero.
static _Noreturn void enter(uintptr_t entry, const char **stack) {
    __asm__ volatile("mov %1, %%rsp\n"
                     "jmp *%0\n"
                     :
                     : "a"(entry), "c"(stack), "d"(0L)
                     : "memory");
    __builtin_unreachable();
}

static _Noreturn void start_again(struct process *process, const char *copy) {
    const char **environment = process->environment, **arguments = arguments_before(environment);
    for (const char **each = environment; *each; each++)
        if (value_in(*each, "GLIBC_TUNABLES")) // glibc has moved it to memory of its own
            *each = JOIN(*each);
    process->base = auxiliary_value(environment, AT_ENTRY) - process->stock.header->e_entry;
    if (!map_elf(copy, &process->copy) || !can_restart_loader(process) || !unregister_rseq(process) ||
        !map_copy(process) || !map_segments(&process->loader, process->loader_base, PF_W))
        execute_or_fail(copy, arguments, environment);
    uintptr_t entry = process->loader_base + process->loader.header->e_entry;
    unmap_file(&process->stock.file);
    unmap_file(&process->copy.file);
    unmap_file(&process->loader.file);
    enter(entry, arguments - 1);
}

const struct copy *use_program_copy(const struct settings *settings, const char **arguments, const char **environment) {
    if (!has_copies(settings, MAPPED))
        return NULL;
    struct process process;
    process.environment = environment;
    process.loader_base = auxiliary_value(environment, AT_BASE);
    if (!process.loader_base) { // the kernel started the loader as the program
        execute_copy_by_loader(settings, arguments, environment);
        return NULL;
    }
    const struct copy *copy = own_copy(settings, environment);
    if (!copy)
        return NULL;
    bool is_readable = map_elf(copy->stock.path, &process.stock);
    bool is_stock = is_readable && is_what_runs(&process.stock, environment);
    if (is_stock && is_usable(copy))
        start_again(&process, copy->copy);
    unmap_file(&process.stock.file);
    return is_readable && !is_stock ? copy : NULL;
}

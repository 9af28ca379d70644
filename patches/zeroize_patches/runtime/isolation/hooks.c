#include "hooks.h"

#include <linux/futex.h>

#include "hooked.h"
#include "protected_heap.h"
#include "symbols/symbols.h"
#include "text.h"

enum work { FREE, RESIZE, RESIZE_ARRAY, MEASURE };
enum { LONGEST_NAME = 39 };

#define NUMBER(name, work) HOOK_##name,
enum { EACH_HOOKED(NUMBER) HOOK_COUNT };

#define ROW(name, work) {#name, work},
static const struct {
    char name[LONGEST_NAME];
    uint8_t work;
} hooked[] = {EACH_HOOKED(ROW)};

#define IMPORT(name, work) extern uintptr_t slot_##name __asm__("slot." #name);
EACH_HOOKED(IMPORT)

extern const char hooks[] __attribute__((visibility("hidden")));

static void *do_work(void *block, size_t second, size_t third, unsigned number) {
    switch (hooked[number].work) {
    case FREE:
        free_protected(block);
        return NULL;
    case MEASURE:
        return (void *)measure_protected(block);
    case RESIZE_ARRAY:
        if (__builtin_mul_overflow(second, third, &second))
            return no_memory();
        __attribute__((fallthrough));
    default:
        return block ? resize_protected(block, second) : allocate_or_fail(second);
    }
}

void *run_hook(void *block, size_t second, size_t third, unsigned number) {
    if (is_protected(block))
        return do_work(block, second, third, number);
    return own_domain.originals[number](block, second, third);
}

// This file's own calls come here. Any other block goes to the stand-in of --wipe-heap.
#define STAND_IN(name, work)                                                                                           \
    Hooked stand_in_##name, protecting_##name;                                                                         \
    void *protecting_##name(void *block, size_t second, size_t third) {                                                \
        if (block ? is_protected(block) : (work) != FREE && is_protecting())                                           \
            return do_work(block, second, third, HOOK_##name);                                                         \
        return stand_in_##name(block, second, third);                                                                  \
    }
EACH_DEALLOCATOR(STAND_IN)

static long allow(const uintptr_t *slot, int access) {
    return system_call(SYS_mprotect, (long)((uintptr_t)slot / PAGE * PAGE), PAGE, access);
}

// A slot that was read-only is made so again, and one that is not aligned is left alone.
static void write_slot(uintptr_t *slot, uintptr_t value) {
    // This wakes nobody, and ORs zero into the slot.
    long written =
        system_call_6(SYS_futex, (long)slot, FUTEX_WAKE_OP_PRIVATE, 0, 0, (long)slot, FUTEX_OP(FUTEX_OP_OR, 0, 0, 0));
    if (written >= 0) {
        *slot = value;
    } else if (written == -EFAULT && allow(slot, PROT_READ | PROT_WRITE) == 0) {
        *slot = value;
        allow(slot, PROT_READ);
    }
}

static void redirect_slot(const struct symbol_table *file, const Elf64_Rela *relocation) {
    uint32_t type = ELF64_R_TYPE(relocation->r_info);
    if (type != R_X86_64_JUMP_SLOT && type != R_X86_64_GLOB_DAT && type != R_X86_64_64)
        return;
    const Elf64_Sym *symbol = &file->symbols[ELF64_R_SYM(relocation->r_info)];
    size_t number = 0;
    while (number < HOOK_COUNT && !text_equals(hooked[number].name, file->names + symbol->st_name))
        number++;
    if (number == HOOK_COUNT || !own_domain.originals[number])
        return;
    uintptr_t *slot = (uintptr_t *)(file->base + relocation->r_offset);
    // It is not bound yet if it leads into its own file, and to no definition there.
    bool is_lazy = type == R_X86_64_JUMP_SLOT && file->base <= *slot && *slot < (uintptr_t)slot &&
                   *slot != file->base + symbol->st_value;
    if (is_lazy || *slot == (uintptr_t)own_domain.originals[number])
        write_slot(slot, (uintptr_t)hooks + number * HOOK_BYTES);
}

static void redirect_table(const struct symbol_table *file, const Elf64_Dyn *start, const Elf64_Dyn *size) {
    if (!start || !size)
        return;
    // glibc has added the base to this address, and musl has not.
    const Elf64_Rela *table =
        (const Elf64_Rela *)(start->d_un.d_ptr + (start->d_un.d_ptr < file->base ? file->base : 0));
    for (size_t row = 0; row < size->d_un.d_val / sizeof *table; row++)
        redirect_slot(file, &table[row]);
}

static const Elf64_Dyn *find_tag(const Elf64_Dyn *dynamic, Elf64_Sxword tag) {
    for (; dynamic->d_tag != DT_NULL; dynamic++)
        if (dynamic->d_tag == tag)
            return dynamic;
    return NULL;
}

static int redirect_file(struct dl_phdr_info *loaded, size_t size, void *unused) {
    (void)size;
    (void)unused;
    const Elf64_Phdr *segment = find_segment(loaded, PT_DYNAMIC);
    if (!segment)
        return 0;
    const Elf64_Dyn *dynamic = (const Elf64_Dyn *)(loaded->dlpi_addr + segment->p_vaddr);
    if (find_tag(dynamic, DT_TEXTREL)) // its slots may lie in code
        return 0;
    struct symbol_table file = read_symbol_table(loaded->dlpi_addr, dynamic);
    redirect_table(&file, find_tag(dynamic, DT_RELA), find_tag(dynamic, DT_RELASZ));
    redirect_table(&file, find_tag(dynamic, DT_JMPREL), find_tag(dynamic, DT_PLTRELSZ));
    return 0;
}

__attribute__((noinline)) static void unhook(uintptr_t *slot) {
    size_t number = (*slot - current_domain()->hooks) / HOOK_BYTES;
    if (number < HOOK_COUNT)
        write_slot(slot, (uintptr_t)current_domain()->originals[number]);
}

#define UNHOOK(name, work) unhook(&slot_##name);

void unhook_own_slots(void){EACH_HOOKED(UNHOOK)}

#define KEEP_ORIGINAL(name, work) own_domain.originals[HOOK_##name] = (Hooked *)slot_##name;

void offer_hooks(void) {
    EACH_HOOKED(KEEP_ORIGINAL)
    own_domain.hooks = (uintptr_t)hooks;
    own_domain.redirect = redirect_file;
}

// An unwinder that has symbols is asked through its own functions.
#include "symbols/symbols.h"
#include "unwinders.h"

enum { RAX = 0, RDX = 1 };

#define DECLARE(name) extern void import_##name(void) __asm__("_Unwind_" #name) __attribute__((weak));
EACH_FUNCTION(DECLARE)
#pragma weak dl_iterate_phdr

#define NAME(name) "_Unwind_" #name "\0"
static const char names[] = EACH_FUNCTION(NAME);

struct search {
    struct passed_frame *frame;
    uintptr_t caller;
};

static uintptr_t get(const struct passed_frame *frame, int function) {
    return ((uintptr_t (*)(void *))frame->functions[function])(frame->context);
}

static bool read_by_functions(struct passed_frame *frame, uintptr_t caller) {
    uintptr_t lowest = UINTPTR_MAX, highest = 0;
    for (int n = 0; n < UNWIND_FUNCTIONS; n++) {
        lowest = frame->functions[n] < lowest ? frame->functions[n] : lowest;
        highest = frame->functions[n] > highest ? frame->functions[n] : highest;
    }
    if (!lowest || caller <= lowest || caller >= highest || highest - lowest >= WIDEST_UNWINDER)
        return false;
    frame->start = get(frame, UNWIND_GetRegionStart);
    frame->return_address = get(frame, UNWIND_GetIP);
    frame->data = (const uint8_t *)get(frame, UNWIND_GetLanguageSpecificData);
    frame->resume = frame->functions[UNWIND_Resume];
    return true;
}

bool read_by_imports(struct passed_frame *frame, uintptr_t caller) {
#define TAKE(name) frame->functions[UNWIND_##name] = (uintptr_t)import_##name;
    EACH_FUNCTION(TAKE)
    return read_by_functions(frame, caller);
}

static int take_exports(struct dl_phdr_info *file, size_t size, void *argument) {
    (void)size;
    const struct search *search = argument;
    for (const Elf64_Phdr *segment = file->dlpi_phdr; segment < file->dlpi_phdr + file->dlpi_phnum; segment++) {
        if (segment->p_type != PT_LOAD || search->caller - file->dlpi_addr - segment->p_vaddr >= segment->p_memsz)
            continue;
        struct symbol_table table = symbols_of(file);
        uintptr_t *function = search->frame->functions;
        for (const char *name = names; *name;) {
            *function++ = (uintptr_t)find_address(&table, name);
            while (*name++) {
            }
        }
        return 1;
    }
    return 0;
}

bool read_by_exports(struct passed_frame *frame, uintptr_t caller) {
    struct search search = {frame, caller};
    return dl_iterate_phdr && dl_iterate_phdr(take_exports, &search) && read_by_functions(frame, caller);
}

void land_by_functions(const struct passed_frame *frame, uintptr_t pad, uintptr_t exception) {
    void (*set_register)(void *, int, uintptr_t) = (void (*)(void *, int, uintptr_t))frame->functions[UNWIND_SetGR];
    ((void (*)(void *, uintptr_t))frame->functions[UNWIND_SetIP])(frame->context, pad);
    set_register(frame->context, RAX, exception);
    set_register(frame->context, RDX, frame->resume);
}

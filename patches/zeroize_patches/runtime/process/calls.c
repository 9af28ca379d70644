#include "process/calls.h"

#include "process/code.h"
#include "process/routes.h"

enum {
    PROLOGUE_BYTES = 48,  // endbr64, six pushes, a frame pointer, an alignment, and a few moves between them
    MOST_FUNCTIONS = 12,  // that are followed through jumps
    SAVED_REGISTERS = 64, // bytes, with a return address and an alignment
    NEAR_BYTES = 5,       // of a call or a jump with 32 bits of distance
    CALL = 0xE8,
    JUMP = 0xE9,
    SHORT_JUMP = 0xEB,
    THROUGH_POINTER = 0xFF, // the next byte tells a call from a jump
};

static int32_t word_at(const uint8_t *code) {
    return (int32_t)((uint32_t)(code[0] | code[1] << 8 | code[2] << 16) | (uint32_t)code[3] << 24);
}

// For an instruction that ends in a distance of 32 bits.
static uintptr_t target_of(const uint8_t *end) {
    return (uintptr_t)end + (uintptr_t)(intptr_t)word_at(end - 4);
}

uint32_t reserved_by_prologue(const struct unwind_rule *function) {
    const uint8_t *code = (const uint8_t *)function->function_start;
    for (size_t n = 0; n < PROLOGUE_BYTES && function->function_start + n + 8 <= function->function_end; n++) {
        int32_t bytes = 0;
        if (code[n] == 0x48 && code[n + 1] == 0x81 && code[n + 2] == 0xEC) // sub rsp, N
            bytes = word_at(code + n + 3);
        else if (code[n] == 0x48 && code[n + 1] == 0x83 && code[n + 2] == 0xEC && code[n + 3] <= INT8_MAX)
            bytes = code[n + 3];
        else if (word_at(code + n) == 0x249C8D4C) // lea r11, [rsp - N], for a loop that probes each page
            bytes = (int32_t)-(uint32_t)word_at(code + n + 4);
        if (bytes > 0)
            return (uint32_t)bytes;
    }
    return 0;
}

// Whether it subtracts a register from rsp, or moves any but rbp there.
static bool has_alloca(const struct unwind_rule *function) {
    const uint8_t *end = (const uint8_t *)function->function_end;
    for (const uint8_t *code = (const uint8_t *)function->function_start; code + 3 <= end; code++)
        if ((code[0] & 0xFB) == 0x48 && (code[2] & 0xC7) == 0xC4 &&
            (code[1] == 0x29 || (code[1] == 0x89 && (code[0] != 0x48 || code[2] != 0xEC))))
            return true;
    return false;
}

bool is_own_return_address(uintptr_t address, uintptr_t word, uintptr_t depth) {
    struct unwind_rule function = rule_at(address);
    if (word <= function.function_start || word > function.function_end)
        return false;
    return depth > SAVED_REGISTERS || !has_alloca(&function); // a call before the alloca may have left it
}

// The functions that a call can go on to by jumps: tail calls, cold parts, and the detours of a hardened file.
struct reach {
    struct range {
        uintptr_t start, end;
    } functions[MOST_FUNCTIONS];
    size_t count;
    bool is_open; // it may go anywhere
};

// Where an entry of a PLT leads, or else the address itself.
static uintptr_t past_plt(uintptr_t address, uintptr_t end) {
    const uint8_t *code = (const uint8_t *)address;
    if (address + 11 <= end && (uint32_t)word_at(code) == 0xFA1E0FF3) // endbr64, and perhaps bnd
        code += code[4] == 0xF2 ? 5 : 4;
    bool is_plt = (uintptr_t)code + 6 <= end && code[0] == THROUGH_POINTER && code[1] == 0x25;
    return is_plt ? *(const uintptr_t *)target_of(code + 6) : address;
}

// `is_certain` says that the address is from a real instruction, and so is code even if no table describes it.
static void add_function(struct reach *reach, uintptr_t address, bool is_certain) {
    struct unwind_rule rule = rule_at(address);
    uintptr_t beyond = rule.function_end && is_certain ? past_plt(address, rule.function_end) : address;
    if (beyond != address)
        rule = rule_at(beyond);
    if (!rule.function_end) {
        reach->is_open |= is_certain;
        return;
    }
    for (size_t n = 0; n < reach->count; n++)
        if (reach->functions[n].start == rule.function_start)
            return;
    if (reach->count == MOST_FUNCTIONS)
        reach->is_open = true;
    else
        reach->functions[reach->count++] = (struct range){rule.function_start, rule.function_end};
}

static bool has_no_frame(const uint8_t *code) {
    struct unwind_rule rule = rule_at((uintptr_t)code);
    return rule.base == NO_RULE || (rule.base == FROM_RSP && rule.offset == sizeof(uintptr_t));
}

static void follow_jumps(struct reach *reach, struct range function) {
    const uint8_t *start = (const uint8_t *)function.start, *end = (const uint8_t *)function.end;
    for (const uint8_t *code = start; code + 2 <= end && !reach->is_open; code++) {
        uintptr_t target = function.start;
        bool is_near = *code == JUMP || (code > start && code[-1] == 0x0F && *code >> 4 == 8); // or a conditional one
        if (is_near && code + NEAR_BYTES <= end)
            target = target_of(code + NEAR_BYTES);
        else if (*code == SHORT_JUMP || *code >> 4 == 7)
            target = (uintptr_t)(code + 2 + (int8_t)code[1]);
        else if ((*code == THROUGH_POINTER && (code[1] & 0x38) == 0x20) || (*code == 0x24 && code[1] == 0xC3))
            reach->is_open = has_no_frame(code) || *code == 0x24; // the second is a retpoline's end: mov [rsp]; ret
        if (target - function.start < function.end - function.start)
            continue;
        if (is_near || rule_at(target).function_start == target)
            add_function(reach, target, false);
        // A linker may give its PLT no rules.
        reach->is_open |= *code == JUMP && target - function.start + (1 << 26) < 1 << 27 &&
                          !rule_at(target).function_end && has_no_frame(code);
    }
}

// This module's exports jump through a table, but only to the functions that they hide.
static bool may_be_hidden(uintptr_t callee) {
    uintptr_t file = file_of(callee);
    for (enum route route = 0; route < EXPORT_COUNT; route++)
        if (routes.next[route] && (!route || routes.file[route] != routes.file[route - 1]) &&
            file_of((uintptr_t)routes.next[route]) == file)
            return true;
    return file == file_of((uintptr_t)may_be_hidden);
}

bool may_have_called(const struct unwind_rule *caller, uintptr_t return_address, uintptr_t callee) {
    const uint8_t *end = (const uint8_t *)return_address;
    size_t before = return_address - caller->function_start;
    // A fibre's first function is often given the start of another function to return to.
    if (before < NEAR_BYTES || end[-NEAR_BYTES] != CALL)
        return return_address != caller->function_end || (before > NEAR_BYTES && end[-6] == THROUGH_POINTER);
    struct reach reach;
    reach.count = 0;
    reach.is_open = false;
    add_function(&reach, target_of(end), true);
    for (size_t n = 0; n < reach.count && !reach.is_open; n++) {
        if (callee - reach.functions[n].start < reach.functions[n].end - reach.functions[n].start)
            return true;
        if (file_of(reach.functions[n].start) == file_of((uintptr_t)may_be_hidden))
            reach.is_open = may_be_hidden(callee);
        else
            follow_jumps(&reach, reach.functions[n]);
    }
    return reach.is_open;
}

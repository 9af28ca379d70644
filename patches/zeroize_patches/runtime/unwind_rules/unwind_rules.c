#include "unwind_rules/unwind_rules.h"

#include <stdbool.h>
#include <stddef.h>

// From DWARF 5, section 6.4, and the psABI's numbers for the registers.
enum { RBP = 6, RSP = 7, RETURN_ADDRESS = 16, NO_REGISTER = 255, MOST_REMEMBERED = 4 };
enum { FORMAT_MASK = 0x0F, UDATA4 = 0x03, SDATA4 = 0x0B, PC_RELATIVE = 0x10, DATA_RELATIVE = 0x30 };
enum { ADVANCE = 1, OFFSET = 2, RESTORE = 3 }; // in an instruction's top two bits
enum {
    NOP = 0x00,
    ADVANCE_1 = 0x02,
    ADVANCE_2 = 0x03,
    ADVANCE_4 = 0x04,
    OFFSET_EXTENDED = 0x05,
    RESTORE_EXTENDED = 0x06,
    UNDEFINED = 0x07,
    SAME_VALUE = 0x08,
    REGISTER = 0x09,
    REMEMBER_STATE = 0x0A,
    RESTORE_STATE = 0x0B,
    DEF_CFA = 0x0C,
    DEF_CFA_REGISTER = 0x0D,
    DEF_CFA_OFFSET = 0x0E,
    DEF_CFA_EXPRESSION = 0x0F,
    EXPRESSION = 0x10,
    OFFSET_EXTENDED_SIGNED = 0x11,
    VALUE_EXPRESSION = 0x16,
    GNU_ARGS_SIZE = 0x2E,
};

struct row {
    uint32_t offset;
    uint16_t rbp_depth;
    uint8_t base;
    bool has_return_address;
};

struct machine {
    const uint8_t *at;
    uintptr_t location;
    int64_t data_step;
    struct row row, remembered[MOST_REMEMBERED];
    size_t depth;
};

static uint64_t take(const uint8_t **at, size_t size) {
    uint64_t value = 0;
    for (size_t n = 0; n < size; n++)
        value |= (uint64_t)*(*at)++ << 8 * n;
    return value;
}

static uint64_t take_unsigned(const uint8_t **at) {
    uint64_t value = 0;
    for (unsigned shift = 0;; shift += 7) {
        value |= (uint64_t)(**at & 0x7F) << shift % 64;
        if (!(*(*at)++ & 0x80))
            return value;
    }
}

static int64_t take_signed(const uint8_t **at) {
    const uint8_t *start = *at;
    uint64_t value = take_unsigned(at), sign = 1UL << (7 * (*at - start) - 1) % 64;
    return (int64_t)((value ^ sign) - sign);
}

static void skip_block(const uint8_t **at) {
    uint64_t size = take_unsigned(at);
    *at += size;
}

// `depth` is where the register is saved below the CFA, or else RBP_UNCHANGED or RBP_LOST.
static void set_register(struct row *row, uint64_t number, int64_t depth) {
    if (number == RBP)
        row->rbp_depth = depth >= 0 && depth <= UINT16_MAX ? (uint16_t)depth : RBP_LOST;
    else if (number == RETURN_ADDRESS)
        row->has_return_address = depth == sizeof(uintptr_t);
    else if (number == RSP && depth != RBP_UNCHANGED) // the caller is on another stack
        row->has_return_address = false;
}

static void restore_register(struct row *row, uint64_t number) {
    set_register(row, number, number == RETURN_ADDRESS ? sizeof(uintptr_t) : RBP_UNCHANGED);
}

static bool run_register_instruction(struct machine *machine, uint8_t code) {
    const uint8_t **at = &machine->at;
    uint64_t number = take_unsigned(at);
    int64_t depth = RBP_LOST;
    if (code == OFFSET_EXTENDED)
        depth = -(int64_t)take_unsigned(at) * machine->data_step;
    else if (code == OFFSET_EXTENDED_SIGNED)
        depth = -take_signed(at) * machine->data_step;
    else if (code == SAME_VALUE)
        depth = RBP_UNCHANGED;
    else if (code == REGISTER)
        take_unsigned(at);
    else if (code == EXPRESSION || code == VALUE_EXPRESSION)
        skip_block(at);
    else if (code != UNDEFINED)
        return false;
    set_register(&machine->row, number, depth);
    return true;
}

static bool run_instruction(struct machine *machine) {
    const uint8_t **at = &machine->at;
    struct row *row = &machine->row;
    uint8_t code = *(*at)++, operand = code & 0x3F;
    if (code >> 6 == ADVANCE) {
        machine->location += operand;
    } else if (code >> 6 == OFFSET) {
        set_register(row, operand, -(int64_t)take_unsigned(at) * machine->data_step);
    } else if (code >> 6 == RESTORE || code == RESTORE_EXTENDED) {
        restore_register(row, code == RESTORE_EXTENDED ? take_unsigned(at) : operand);
    } else if (code >= ADVANCE_1 && code <= ADVANCE_4) {
        machine->location += take(at, 1U << (code - ADVANCE_1));
    } else if (code == REMEMBER_STATE) {
        if (machine->depth == MOST_REMEMBERED)
            return false;
        machine->remembered[machine->depth++] = *row;
    } else if (code == RESTORE_STATE) {
        if (!machine->depth)
            return false;
        *row = machine->remembered[--machine->depth];
    } else if (code >= DEF_CFA && code <= DEF_CFA_OFFSET) {
        if (code != DEF_CFA_OFFSET)
            row->base = (uint8_t)take_unsigned(at);
        if (code != DEF_CFA_REGISTER)
            row->offset = (uint32_t)take_unsigned(at);
    } else if (code == DEF_CFA_EXPRESSION) {
        row->base = NO_REGISTER;
        skip_block(at);
    } else if (code == GNU_ARGS_SIZE) {
        take_unsigned(at);
    } else if (code != NOP) {
        return run_register_instruction(machine, code);
    }
    return true;
}

static bool run(struct machine *machine, const uint8_t *start, const uint8_t *end, uintptr_t address) {
    for (machine->at = start; machine->at < end && machine->location <= address;)
        if (!run_instruction(machine))
            return false;
    return true;
}

// Runs the instructions of a common information entry (CIE), if its records' addresses are in the usual form.
static bool run_common_entry(struct machine *machine, const uint8_t *at) {
    const uint8_t *end = at + 4;
    end += take(&at, 4);
    at += 5; // its identifier and version
    const uint8_t *letters = at;
    while (*at++) {
    }
    if (*letters != 'z' || take_unsigned(&at) != 1) // the size of an instruction, by which advances are counted
        return false;
    machine->data_step = take_signed(&at);
    if (*at++ != RETURN_ADDRESS)
        return false;
    const uint8_t *instructions = at;
    skip_block(&instructions);
    take_unsigned(&at);
    uint8_t address_form = 0;
    for (letters++; *letters; letters++) {
        if (*letters != 'P' && *letters != 'L' && *letters != 'R') // such as S, for a signal's frame
            return false;
        uint8_t form = *at++;
        if (*letters == 'P')
            at += (form & FORMAT_MASK) == UDATA4 || (form & FORMAT_MASK) == SDATA4 ? 4 : 8;
        if (*letters == 'R')
            address_form = form;
    }
    return address_form == (PC_RELATIVE | SDATA4) && run(machine, instructions, end, UINTPTR_MAX);
}

static const uint8_t *find_record(const uint8_t *index, uintptr_t address) {
    if (index[0] != 1 || (index[1] & FORMAT_MASK) != SDATA4 || index[2] != UDATA4 ||
        index[3] != (DATA_RELATIVE | SDATA4))
        return NULL;
    const uint8_t *at = index + 8;
    size_t low = 0, high = take(&at, 4);
    const struct __attribute__((packed)) {
        int32_t start, record;
    } *table = (const void *)at;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if ((uintptr_t)(index + table[middle].start) <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low ? index + table[low - 1].record : NULL;
}

struct unwind_rule read_unwind_rule(const uint8_t *index, uintptr_t address) {
    struct unwind_rule rule = {.base = NO_RULE};
    const uint8_t *at = find_record(index, address);
    if (!at)
        return rule;
    const uint8_t *end = at + 4;
    end += take(&at, 4);
    struct machine machine;
    machine.location = machine.depth = 0;
    machine.row = (struct row){.base = NO_REGISTER};
    const uint8_t *common = at;
    if (!run_common_entry(&machine, common - take(&at, 4)))
        return rule;
    const uint8_t *start = at;
    machine.location = (uintptr_t)(start + (int32_t)take(&at, 4));
    uintptr_t size = take(&at, 4);
    if (address - machine.location >= size)
        return rule;
    rule.function_start = machine.location;
    rule.function_end = machine.location + size;
    skip_block(&at);
    if (!run(&machine, at, end, address) || !machine.row.has_return_address)
        return rule;
    rule.base = machine.row.base == RSP ? FROM_RSP : machine.row.base == RBP ? FROM_RBP : NO_RULE;
    rule.offset = machine.row.offset;
    rule.rbp_depth = machine.row.rbp_depth;
    return rule;
}

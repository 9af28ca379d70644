// For a file with so few calls on the way to a wait that a list of them is smaller than a reader of unwind tables.
#include "leaving/steps.h"

#include <stddef.h>

// A row has an address in these bits, and above them the index of its value. The values follow the rows.
enum { ADDRESS_BITS = 22 };

static uint32_t value_at(const struct frame_table *table, uint32_t address) {
    const uint32_t *rows = (const uint32_t *)(base_of(table) + table->rows);
    size_t count = (table->rows_end - table->rows) / sizeof *rows;
    for (size_t low = 0, high = count; low < high;) {
        size_t middle = (low + high) / 2;
        uint32_t found = rows[middle] % (1U << ADDRESS_BITS);
        if (found == address)
            return rows[count + (rows[middle] >> ADDRESS_BITS)];
        if (found < address)
            low = middle + 1;
        else
            high = middle;
    }
    return 0;
}

// The rule is listed under a call's last byte, and any facts under the one before. A fixed frame has its depth in
// place of an offset.
struct step listed_step(const struct frame_table *table, uint32_t back) {
    uint32_t rule = value_at(table, back - 1);
    if (rule & IS_FIXED_FRAME)
        return (struct step){RBP_FRAME, rule >> OFFSET_SHIFT << DEPTH_SHIFT};
    return (struct step){rule, value_at(table, back - 2)};
}

#include "additions.h"

#include "app/bytes.h"
#include "app/environment.h"
#include "app/memory.h"
#include "system.h"
#include "text.h"

// How the note marks a variable that got an addition. With nested folders, one that was unset may get two.
#define ADDED "+"
#define ADDED_TO_EMPTY "="

static size_t hash(const char *text) {
    uint32_t value = 0;
    for (; *text; text++)
        value = 31 * value + (uint8_t)*text;
    return value;
}

static void add(struct additions *additions, const char *name, const char *value, bool is_default, bool is_passed_on) {
    for (struct addition *each = additions->each; each < additions->each + additions->count; each++)
        if (text_equals(each->name, name)) {
            each->value = JOIN(value, ":", each->value); // in the order that the launcher gives
            return;
        }
    additions->each[additions->count++] = (struct addition){name, value, is_default, is_passed_on, false};
}

static bool has_entry(const char **environment, const char *name, const char *entry) {
    const char *list = variable(environment, name);
    return list && find_entry(list, entry);
}

// The audit module may have changed the digits, and started the process again.
static const char *as_tuned(const char *list, const char *entry) {
    const char *key = first_bytes(entry, length_before(entry, "=") + 1);
    for (; list && *list; list += *list == ':') {
        size_t length = length_before(list, ":");
        if (after_prefix(list, key) && length == text_length(entry))
            return first_bytes(list, length);
        list += length;
    }
    return entry;
}

void plan_additions(const struct settings *settings, const char *folder, const char **environment,
                    struct additions *additions) {
    const struct setup *setup = settings->setup;
    additions->count = 0;
    additions->each = allocate((setup->variable_count + 1) * sizeof *additions->each);
    additions->note = JOIN("ZEROIZE_REWRITE_ADDED_", decimal(hash(folder)));
    additions->padding = JOIN(additions->note, "_");
    // The launcher leaves out the folder of a copy that is out of date.
    for (const struct copy *copy = settings->copies; copy < settings->copies + settings->copy_count; copy++)
        if (*copy->library_path && has_entry(environment, "LD_LIBRARY_PATH", copy->library_path))
            add(additions, "LD_LIBRARY_PATH", copy->library_path, false, true);
    for (const struct variable *each = setup->variables; each < setup->variables + setup->variable_count; each++) {
        const char *value = each->value;
        if (text_equals(each->name, "GLIBC_TUNABLES"))
            value = as_tuned(variable(environment, each->name), value);
        else if (each->is_default && variable(environment, each->name))
            value = JOIN(variable(environment, each->name)); // the user's own, which the program may write over
        // A process that had to give up the audit module would see each of its children do the same.
        bool is_given_up = text_equals(each->name, "LD_AUDIT") && !has_entry(environment, each->name, value);
        add(additions, each->name, value, each->is_default, !is_given_up);
    }
}

// The heap wipe must come before any allocator.
static bool is_in_list(const struct addition *addition, const char *list) {
    const char *found = find_entry(list, addition->value);
    return text_equals(addition->name, "LD_PRELOAD") ? found == list : found != NULL;
}

// The list, if this is the addition's variable and lacks it, or else NULL.
static const char *list_without(const struct addition *addition, const char *assignment) {
    const char *list = addition->is_default || !addition->is_passed_on ? NULL : value_in(assignment, addition->name);
    return list && !is_in_list(addition, list) ? list : NULL;
}

// An environment that has a list of ours is inherited. If that lacks a default, the user has taken it out.
static bool is_inherited(const struct additions *additions, const char **environment) {
    for (const struct addition *each = additions->each; each < additions->each + additions->count; each++)
        if (!each->is_default && has_entry(environment, each->name, each->value))
            return true;
    return false;
}

static bool is_to_be_set(const struct additions *additions, const struct addition *addition, const char **environment) {
    return addition->is_passed_on && !variable(environment, addition->name) &&
           !(addition->is_default && is_inherited(additions, environment));
}

size_t room_for_additions(const struct additions *additions, const char *const *given) {
    const char **environment = (const char **)given;
    if (variable(environment, LEAVE_ALONE))
        return 0;
    size_t bytes = 0;
    for (const struct addition *each = additions->each; each < additions->each + additions->count; each++) {
        size_t own = 2 * text_length(each->name) + text_length(each->value) + sizeof "=:" + sizeof ADDED ":";
        bytes += is_to_be_set(additions, each, environment) ? own : 0;
        for (const char **entry = environment; *entry; entry++)
            bytes += list_without(each, *entry) ? own + text_length(*entry) : 0;
    }
    size_t entries = list_length(environment) + additions->count + 3; // the note, the padding and NULL
    return bytes ? entries * sizeof *environment + bytes + 2 * (text_length(additions->padding) + sizeof "=") : 0;
}

static char *append_all(char *end, const char *const *parts) {
    for (; *parts; parts++)
        end = append_text(end, *parts);
    return end;
}

static const char *first_list_without(const struct addition *addition, const char **environment) {
    while (*environment && !list_without(addition, *environment))
        environment++;
    return *environment ? list_without(addition, *environment) : NULL;
}

const char **with_additions(const struct additions *additions, const char *const *given, void *room) {
    const struct addition *first = additions->each, *end = first + additions->count;
    const char **environment = (const char **)given, **list = (const char **)room;
    size_t length = list_length(environment), count = 0;
    char *text = (char *)(list + length + additions->count + 3);
    for (; count < length; count++) {
        list[count] = environment[count];
        for (const struct addition *each = first; each < end; each++) {
            const char *rest = list_without(each, environment[count]);
            if (rest) {
                list[count] = text;
                text = append_all(text, LIST(each->name, "=", each->value, *rest ? ":" : "", rest)) + 1;
            }
        }
    }
    for (const struct addition *each = first; each < end; each++)
        if (is_to_be_set(additions, each, environment)) {
            list[count++] = text;
            text = append_all(text, LIST(each->name, "=", each->value)) + 1;
        }
    list[count++] = text;
    text = append_all(text, LIST(additions->note, "="));
    for (const struct addition *each = first; each < end; each++) {
        const char *before = first_list_without(each, environment);
        if (before || is_to_be_set(additions, each, environment))
            text = append_all(text, LIST(before && !*before ? ADDED_TO_EMPTY : ADDED, each->name, ":"));
    }
    if ((count - length) % 2) { // the child can then fill their place with whole entries of the auxiliary vector
        list[count++] = ++text;
        append_all(text, LIST(additions->padding, "="));
    }
    list[count] = NULL;
    return list;
}

// Gives the assignment without the addition, or NULL if nothing of it is left.
static const char *without(struct addition *addition, const char *assignment, const char *note) {
    bool was_empty = find_entry(note, JOIN(ADDED_TO_EMPTY, addition->name));
    if (!was_empty && !find_entry(note, JOIN(ADDED, addition->name)))
        return assignment;
    if (addition->is_default) {
        addition->is_hidden = true;
        return NULL;
    }
    // musl goes on reading this one. The others change in place, as setproctitle wants the strings in one area.
    if (text_equals(addition->name, "LD_LIBRARY_PATH"))
        assignment = JOIN(assignment);
    const char *list = value_in(assignment, addition->name);
    char *entry = (char *)find_entry(list, addition->value);
    if (entry) {
        const char *rest = entry + text_length(addition->value);
        append_text(entry - (!*rest && entry > list), rest + (*rest == ':'));
    }
    return was_empty || *list ? assignment : NULL;
}

void hide_additions(const struct additions *additions, const char **environment) {
    if (!additions->count)
        return;
    const char *note = NULL, **kept = environment, **entry;
    for (entry = environment; *entry; entry++) // a static program may have passed on an earlier one
        note = value_in(*entry, additions->note) ? value_in(*entry, additions->note) : note;
    if (!note)
        return;
    for (entry = environment; *entry; entry++) {
        const char *assignment = *entry;
        if (value_in(assignment, additions->note) || value_in(assignment, additions->padding))
            continue;
        for (struct addition *each = additions->each; assignment && each < additions->each + additions->count; each++)
            if (value_in(assignment, each->name))
                assignment = without(each, assignment, note);
        if (assignment)
            *kept++ = assignment;
    }
    // Go and others find the auxiliary vector by the end of the environment, and skip entries of this type.
    bool is_even = (entry - kept) % 2 == 0;
    for (const char **freed = kept; freed < entry; freed++)
        *freed = (const char *)(uintptr_t)(is_even && (freed - kept) % 2 ? AT_IGNORE : 0);
}

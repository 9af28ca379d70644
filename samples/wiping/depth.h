/* Calls whose depth only the run can tell, and entry points that no symbol names. */
#pragma once

typedef void pause_function(void);

long recursive(long levels);
long mutually_recursive(long levels);
long recursive_through_pointer(long levels);
long allocates(unsigned long bytes);
long allocates_in_loop(long rounds, unsigned long bytes);
long allocates_aligned(unsigned long bytes, long b, long c, long d, long e, long f, long g, long h);
double recursive_doubles(long levels, double a, double b, double c, double d, double e, double f, double g, double h);
long variadic(int count, ...);
long leaves_a_hole(void);
long rarely_deep(int deep);
long shallow(long a);
long sorts(int count);

/* Each calls `pause` with its frames live. The recursive ones go `after` levels deeper once it has returned. */
long pauses(pause_function *pause);
long pauses_in_recursion(long before, long after, pause_function *pause);
long pauses_in_variadic(long after, pause_function *pause, int count, ...);

/* The way of PKCS#11: one export hands out a table. */
struct function_list {
    long version;
    long (*sign)(long a);
    long (*derive)(long levels);
    long (*wrap)(long a, long b, long c, long d, long e, long f, long g, long h);
};

int get_function_list(const struct function_list **list);
void fill_function_list(struct function_list *list);

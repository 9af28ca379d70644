/* Measures what one call leaves behind, natively and with no help from the product.
 *
 *     SCENARIO(sums) { SHOW("%ld", MEASURE(add, R_WORD)(1, 2)); }
 *
 * MEASURE runs the call on a painted stack and captures every register before and after it. Behaviour goes to stdout,
 * where stock and hardened runs must agree. Measurements go to stderr, one JSON record a line.
 */
#pragma once
#include <stddef.h>
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

/* How many low bytes of each register hold the result; for x87, how many registers. */
#define RESULTS(rax, rdx, xmm0, xmm1, x87) ((rax) | (rdx) << 8 | (xmm0) << 16 | (xmm1) << 24 | (long)(x87) << 32)
#define R_VOID RESULTS(0, 0, 0, 0, 0)
#define R_INT RESULTS(4, 0, 0, 0, 0)
#define R_WORD RESULTS(8, 0, 0, 0, 0)
#define R_PAIR RESULTS(8, 8, 0, 0, 0)
#define R_UNDECLARED RESULTS(8, 8, 64, 16, 0)
#define R_FLOAT RESULTS(0, 0, 4, 0, 0)
#define R_DOUBLE RESULTS(0, 0, 8, 0, 0)

#define MEASURE_AS(name, function, results) ((__typeof__(&*(function)))prepare_call(name, (void *)(function), results))
#define MEASURE(function, results) MEASURE_AS(#function, function, results)
#define SHOW(format, ...) printf("%s: " format "\n", #__VA_ARGS__, __VA_ARGS__)
#define SCENARIO(name) \
    static void scenario_##name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_scenario(#name, scenario_##name); } \
    static void scenario_##name(void)

void *prepare_call(const char *name, void *function, long results);
void add_scenario(const char *name, void (*run)(void));

/* Reports on a measured call that an exception or a longjmp ended. */
void report_abandoned_call(void);
/* Reports how often the secret occurs in memory that a driver used as a stack. */
void report_memory(const char *name, const void *start, size_t size);
void report_figure(const char *name, long value);
void report_loaded_libraries(void);
long mapped_kib(void);

/* While it is set, measured calls run with the trap flag on. */
extern volatile int single_step;

#ifdef __cplusplus
}
#endif

/* Calls whose marks can find a frame that is not theirs, or be passed by a longjmp or an exception. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif
long calls_back_then_digs(void (*callback)(void), long is_deep);
long jumps_out_of_recursion(long levels);
long jumps_out_for_each(int count, ...);
long calls_back_below_rows(void (*callback)(void), long words);
long digs_through_three_marks(long is_deep);
#ifdef __cplusplus
}
#endif

#pragma once
#include <setjmp.h>
#include <stdio.h>
#include <ucontext.h>

long waits_after_fixed_depth(int file);
long waits_after_marks(int file, int levels, void (*between)(void));
long waits_without_frame(int file, ...);
long waits_below_alloca(int file, int size);
long waits_by_last_jump(int file, char *byte);
long waits_for_stream(FILE *stream);
void serves_for_ever(int file);
void jumps_to_caller(jmp_buf to, int levels);
void jumps_by_copy(jmp_buf to);
long catches_and_waits(int file);
long yields(jmp_buf mine, jmp_buf yours);
long carves_coroutine(int file);
long carves_coroutine_with_helper(int file);
long passes_error_on_and_waits(int file);
void switches_context(ucontext_t *mine, ucontext_t *yours);
void ends_process(void);

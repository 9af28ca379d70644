/* One function for each way in which the System V ABI passes an argument or a result. */
#pragma once
#include <stdarg.h>

typedef float vector4 __attribute__((vector_size(16)));
struct two_words { long a, b; };
struct three_ints { int a, b, c; };
struct two_doubles { double a, b; };
struct three_floats { float a, b, c; };
struct word_and_double { long a; double b; };
struct block { long words[40]; };
struct aligned_block { long words[8]; } __attribute__((aligned(64)));

#define TEN(p) \
    long p##0, long p##1, long p##2, long p##3, long p##4, long p##5, long p##6, long p##7, long p##8, long p##9
typedef long ten_longs(TEN(a));

long seven_arguments(long a, long b, long c, long d, long e, long f, long g);
long ten_arguments(TEN(a));
long forty_arguments(TEN(a), TEN(b), TEN(c), TEN(d));
long last_argument_only(TEN(a), TEN(b));
double eleven_doubles(double a, double b, double c, double d, double e, double f, double g, double h, double i,
                      double j, double k);
double mixed_arguments(char a, float b, long double c, short d, double e, int f, long g, long h, long i, char j,
                       long double k);
long realigned_frame(TEN(a));
long through_tail_call(TEN(a));
long through_export(TEN(a));
long through_table(TEN(a));
long through_switch(TEN(a));
long through_cold_path(TEN(a));
void set_hook(ten_longs *hook);
long through_hook(TEN(a));

long small_struct(struct two_words pair, struct three_floats floats);
long struct_after_registers(long a, long b, long c, long d, long e, struct two_words pair, long f);
long indexed_struct(struct block block, int index);
long escaping_struct(struct block block);
long aligned_struct(TEN(a), long odd, struct aligned_block block);

void returns_nothing(long *out);
_Bool returns_bool(long a);
signed char returns_char(long a);
unsigned short returns_short(long a);
int returns_int(long a);
const char *returns_pointer(void);
__int128 returns_int128(long a);
struct two_words returns_two_words(long a);
struct three_ints returns_three_ints(int a);
float returns_float(float a);
double returns_double(double a);
struct two_doubles returns_two_doubles(double a);
struct three_floats returns_three_floats(float a);
struct word_and_double returns_word_and_double(long a);
vector4 returns_vector4(vector4 a);
long double returns_long_double(long double a);
_Complex long double returns_complex_long_double(long double a);
struct block returns_block(long a);
double returns_from_libc(const char *text);
struct two_words quotient_from_libc(long a, long b);
void uses_x87(long double *value);

__attribute__((target("avx"))) void uses_ymm(void);
__attribute__((target("avx512f"))) void uses_zmm(void);

double same_double(double a);
struct two_doubles same_two_doubles(struct two_doubles a);
struct two_words same_third_argument(long a, long b, long c);
int constant(void);

int sets_errno(int value);
int reads_errno(void);
void set_rounding(unsigned mode);
void copies_with_libc(unsigned long size);

long calls_back(long (*callback)(long), long a);
struct two_doubles forwards_result(struct two_doubles (*callback)(double), double a);

long variadic_longs(int count, ...);
double variadic_doubles(int count, ...);
int variadic_format(char *out, unsigned long size, const char *format, ...);

__attribute__((ms_abi)) long windows_arguments(long a, long b, long c, long d, long e, long f);

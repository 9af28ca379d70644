/* The habits of assembly written by hand or by a verified compiler. */
#pragma once

long untyped(long a, long b, long c, long d, long e, long f, long g);
long rsp_in_register(long a);
long rsp_on_stack(long a);
long red_zone(long a);
long probed_frame(long a);
long stepping_frame(long steps);
long falls_through(long a);
long fallen_into(long a);
long reads_text(long index);
extern const unsigned long table_in_text[4];
signed char dirty_char(long a);
unsigned short dirty_short(long a);
int dirty_int(long a);
float dirty_float(float a);
void compares(long a, long b);

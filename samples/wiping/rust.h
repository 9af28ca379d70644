/* The exports of rust.rs. */
#pragma once

struct halves { unsigned long low, high; };

unsigned long rust_mix(unsigned long a, unsigned long b, unsigned long c, unsigned long d, unsigned long e,
                       unsigned long f, unsigned long g, unsigned long h);
struct halves rust_multiply(unsigned long a, unsigned long b);
unsigned long rust_large_frame(unsigned long a);
unsigned long rust_dynamic(unsigned long levels);
unsigned long rust_catches_panic(unsigned long index);

/* Exports of every symbol kind, and function pointers that must compare as before. */
#pragma once

typedef long unary(long);

long original(long a);
long alias(long a);
long weak_export(long a);
long protected_export(long a);
long versioned(long a);
long chosen_at_load(long a);
long calls_chosen(long a);

extern unary *exported_pointer;
unary *address_in_code(void);
unary *address_in_data(void);
unary *address_of_protected(void);
unary *address_of_chosen(void);
unary *address_of_private(void);
int is_original(unary *function);
int is_private(unary *function);

long interposable(long a);
long calls_interposable(long a);

long thread_counter(void);
long constructed(void);

// The fields that assembly uses. Each structure's own file checks them.
#pragma once

// struct routes
#define ROUTES_CACHE_KEY 32
#define ROUTES_FAST_FREE 48
#define ROUTES_FREE_RWLOCK 56
#define ROUTES_NEXT 64

// struct thread
#define THREAD_PLACE_RSP 0
#define THREAD_PLACE_RIP 8
#define THREAD_PLACES 16
#define THREAD_OWN_ROOT 32

// struct handler_frame
#define HANDLER_FUNCTION 0
#define HANDLER_SIGNAL 8
#define HANDLER_INFO 16
#define HANDLER_TOP 24
#define HANDLER_RSP 32
#define HANDLER_PLACES 40
#define HANDLER_MUST_MOVE 48
#define HANDLER_BYTES 72 // with the return address, a multiple of 16

// ucontext_t
#define CONTEXT_STACK 16
#define CONTEXT_GENERAL 40
#define CONTEXT_RDI 104
#define CONTEXT_RAX 144
#define CONTEXT_RCX 152
#define CONTEXT_RSP 160
#define CONTEXT_RIP 168
#define CONTEXT_RFLAGS 176
#define CONTEXT_CS 184
#define CONTEXT_REGISTER_AREA 224
#define CONTEXT_MASK 296

#define MOST_DESCRIPTORS (1 << 18) // more would take the module past 2 MiB, which Linux aligns for huge pages
#define NONBLOCKING_SOCKET 2
#define RED_ZONE 128
#define RESUME_DEPTH (RED_ZONE + 32) // `resume_wiping` keeps four words beyond the red zone
#define THUNKS 256
#define THUNK_BYTES 16
#define TRAP_FLAG 0x100
#define DIRECTION_FLAG 0x400

// A domain of --isolate and its cells, as x86_64/domains.py lays them out. A test compares the two.
#define DOMAIN_KEY_BITS 12292
#define DOMAIN_IS_WATCHED 12296
#define DOMAIN_CELLS 20480
#define DOMAIN_GRANULE_BITS 24
#define DOMAIN_CELL_BITS 6
#define DOMAIN_CELL_COUNT 16384
#define DOMAIN_LOW 0
#define DOMAIN_SIZE 8
#define DOMAIN_FIRST_CELL 16
#define DOMAIN_CALLER 32
#define DOMAIN_KIND 58
#define DOMAIN_STACK 1
#define DOMAIN_OUTER_FRAME 64
#define KEYS 16

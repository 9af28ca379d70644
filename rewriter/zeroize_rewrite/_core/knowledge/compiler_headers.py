"""The headers that a compiler brings along. libclang's wheel has none, and rewriting must not need a compiler.

Function bodies are never parsed, so these hold only what a declaration can use: types and constants.
"""

from pathlib import Path

# No include guard, and no __need_* protocol: C11 and C++ allow a typedef to be repeated.
_STDDEF = """
typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
#ifndef __cplusplus
typedef __WCHAR_TYPE__ wchar_t;
#endif
#ifndef ZEROIZE_MAX_ALIGN
#define ZEROIZE_MAX_ALIGN
typedef struct { long long __integer; long double __extended; } max_align_t;
#endif
#undef NULL
#ifdef __cplusplus
#define NULL __null
#else
#define NULL ((void *)0)
#endif
#define offsetof(type, member) __builtin_offsetof(type, member)
"""

_STDINT = (
    """
#if __has_include_next(<stdint.h>)
#include_next <stdint.h>
#else
"""
    + "".join(
        f"typedef __{sign}INT{name}_TYPE__ {sign.lower()}int{name.lower()}_t;\n"
        for sign in ("", "U")
        for name in ("8", "16", "32", "64", "PTR", "MAX")
    )
    + "#endif\n"
)

_LIMITS = """
#define _GCC_LIMITS_H_
#if __has_include_next(<limits.h>)
#include_next <limits.h>
#endif
#define CHAR_BIT 8
#define CHAR_MIN SCHAR_MIN
#define CHAR_MAX SCHAR_MAX
#define UCHAR_MAX 255
#define USHRT_MAX 65535
#define UINT_MAX 4294967295U
#define ULONG_MAX 18446744073709551615UL
#define ULLONG_MAX 18446744073709551615ULL
""" + "".join(
    f"#define {name}_MAX __{builtin}_MAX__\n#define {name}_MIN (-__{builtin}_MAX__ - 1)\n"
    for name, builtin in {"SCHAR": "SCHAR", "SHRT": "SHRT", "INT": "INT", "LONG": "LONG", "LLONG": "LONG_LONG"}.items()
)

_FLOAT = "#define FLT_RADIX 2\n#define FLT_EVAL_METHOD 0\n#define DECIMAL_DIG __DECIMAL_DIG__\n" + "".join(
    f"#define {real}_{limit} __{real}_{limit}__\n"
    for real in ("FLT", "DBL", "LDBL")
    for limit in ("MANT_DIG", "DIG", "MIN_EXP", "MAX_EXP", "MIN_10_EXP", "MAX_10_EXP", "MIN", "MAX", "EPSILON")
)

_STDATOMIC = """
#include <stddef.h>
#include <stdint.h>
typedef enum {
    memory_order_relaxed, memory_order_consume, memory_order_acquire,
    memory_order_release, memory_order_acq_rel, memory_order_seq_cst
} memory_order;
typedef struct { _Atomic(_Bool) __set; } atomic_flag;
typedef _Atomic(_Bool) atomic_bool;
typedef _Atomic(unsigned) atomic_uint;
typedef _Atomic(unsigned long) atomic_ulong;
typedef _Atomic(long long) atomic_llong;
typedef _Atomic(unsigned long long) atomic_ullong;
""" + "".join(f"typedef _Atomic({name}) atomic_{name};\n" for name in ("char", "int", "long", "size_t", "uintptr_t"))

_VECTORS = """
#include <stddef.h>
typedef long long __m64 __attribute__((vector_size(8)));
typedef unsigned char __mmask8;
typedef unsigned short __mmask16;
typedef unsigned __mmask32;
typedef unsigned long long __mmask64;
""" + "".join(
    f"typedef {element} __m{bits}{suffix} __attribute__((vector_size({bits // 8})));\n"
    for bits in (128, 256, 512)
    for suffix, element in {"": "float", "d": "double", "i": "long long"}.items()
)

_HEADERS = {
    "stddef.h": _STDDEF,
    "stdint.h": _STDINT,
    "limits.h": _LIMITS,
    "float.h": _FLOAT,
    "stdatomic.h": "#pragma once\n" + _STDATOMIC,
    "stdarg.h": "typedef __builtin_va_list va_list, __gnuc_va_list;\n#define __GNUC_VA_LIST\n",
    "stdbool.h": "#ifndef __cplusplus\n#define bool _Bool\n#define true 1\n#define false 0\n#endif\n",
    "stdalign.h": "#ifndef __cplusplus\n#define alignas _Alignas\n#define alignof _Alignof\n#endif\n",
    "stdnoreturn.h": "#define noreturn _Noreturn\n",
    "iso646.h": "",
    "cpuid.h": "",
    **{f"{set_}intrin.h": _VECTORS for set_ in ("mm", "xmm", "emm", "pmm", "tmm", "smm", "nmm", "wmm", "imm", "x86")},
}


def write_resource_directory(directory: Path) -> None:
    (directory / "include").mkdir()
    for name, text in _HEADERS.items():
        (directory / "include" / name).write_text(text)

/* What measured_call.S and residue.c agree on. */
#pragma once

#define PAINT 0xa5
#define ARGUMENT_BYTES 4096
#define TRAP_FLAG 0x100
#define XSAVE_COMPONENTS 0xe7 /* x87, SSE, AVX and the three of AVX-512 */
#define SNAPSHOT_GENERAL 4096 /* after the xsave area */
#define GENERAL_REGISTERS 14
#define SNAPSHOT_FLAGS (SNAPSHOT_GENERAL + 8 * GENERAL_REGISTERS)

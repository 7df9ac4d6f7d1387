/* Which dot units there are, and which of them this machine has. */
#define _GNU_SOURCE
#include "dot.h"

#if defined(X86_DOT_UNITS)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

const struct dot_unit *const DOT_UNITS[UNITS] = {
    [AMX_BF16] = &amx_bf16,       [AVX512_BF16] = &avx512_bf16, [AMX_INT8] = &amx_int8,
    [AVX512_VNNI] = &avx512_vnni, [AVX_VNNI] = &avx_vnni,       [AVX2_INT8] = &avx2_int8,
};

/* Linux saves a process's tile registers only once it has asked. */
static bool allow_tiles(void) {
#if defined(__linux__)
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}

bool can_use_unit(enum unit unit) {
    unsigned newer = 0, tiles = 0, unused;
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &tiles);
    __get_cpuid_count(7, 1, &newer, &unused, &unused, &unused);
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool vnni = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
    switch (unit) {
    case AMX_BF16: return vnni && tiles >> 22 & 1 && allow_tiles();
    case AMX_INT8: return vnni && tiles >> 25 & 1 && allow_tiles();
    case AVX512_BF16: return vnni && newer >> 5 & 1;
    case AVX512_VNNI: return vnni;
    case AVX_VNNI: return avx2 && newer >> 4 & 1;
    case AVX2_INT8: return avx2;
    default: return false;
    }
}

#elif defined(ARM_DOT_UNITS) && defined(__linux__)
#include <sys/auxv.h>

const struct dot_unit *const DOT_UNITS[UNITS] = {[NEON_BF16] = &neon_bf16, [NEON_DOT] = &neon_dot};

bool can_use_unit(enum unit unit) {
    enum { DOT_BIT = 20, BF16_BIT = 14 };
    if (unit == NEON_DOT) return getauxval(AT_HWCAP) >> DOT_BIT & 1;
    return unit == NEON_BF16 && getauxval(AT_HWCAP2) >> BF16_BIT & 1;
}

#elif defined(ARM_DOT_UNITS) && defined(__ARM_FEATURE_DOTPROD)
const struct dot_unit *const DOT_UNITS[UNITS] = {[NEON_DOT] = &neon_dot};

bool can_use_unit(enum unit unit) { return unit == NEON_DOT; }

#else
const struct dot_unit *const DOT_UNITS[UNITS];

bool can_use_unit(enum unit unit) { return DOT_UNITS[unit]; }
#endif

// What Python asks about a build of the library, and about which builds this CPU runs.
#include "vector.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

i64 abi(void) { return ABI; }

i64 panel_width(void) { return PANEL; }

INLINE bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

i64 best_build(void) {
#ifdef __x86_64__
    unsigned a, b, c, d, saved;  // the registers that the system saves
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_FMA | bit_F16C | bit_OSXSAVE)) return PORTABLE;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has(saved, 0x06) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2)) return PORTABLE;
    return has(saved, 0xe0) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) ? AVX512 : AVX2;
#else
    return PORTABLE;
#endif
}

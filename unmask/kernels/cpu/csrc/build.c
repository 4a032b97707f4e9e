// What Python asks about a build of the library, and about which builds this CPU runs.
#include "vector.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

i64 abi(void) { return ABI; }

i64 panel_width(void) { return PANEL; }

INLINE bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

i64 runnable_builds(void) {
    i64 builds = 1 << PORTABLE;
#ifdef __x86_64__
    enum { VNNI_512 = 1 << 11, VNNI_256 = 1 << 4, BF16 = 1 << 5 };  // which an older cpuid.h lacks
    unsigned a, b, c, d, saved, later = 0;                          // `saved` is the registers that the system saves
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_FMA | bit_F16C | bit_OSXSAVE)) return builds;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has(saved, 0x06) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2)) return builds;
    if (a >= 1) __get_cpuid_count(7, 1, &later, &d, &d, &d);
    bool wide = has(saved, 0xe0) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    bool vnni = wide && has(c, VNNI_512);
    builds |= 1 << AVX2 | has(later, VNNI_256) << AVX_VNNI | wide << AVX512 | vnni << AVX512_VNNI;
    builds |= (vnni && has(later, BF16)) << AVX512_BF16;
#elif defined(__aarch64__) && defined(__linux__)
    builds |= has(getauxval(AT_HWCAP), HWCAP_ASIMDDP) << NEON_DOT;
#elif defined(__ARM_FEATURE_DOTPROD)  // as on every Apple CPU
    builds |= 1 << NEON_DOT;
#endif
    return builds;
}

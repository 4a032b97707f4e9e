// What Python asks before it picks a build of the library.
#include "api.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

i64 abi(void) { return ABI; }

bool runs_avx2(void) {
#ifdef __x86_64__
    unsigned a, b, c, d;
    unsigned wanted = bit_FMA | bit_F16C | bit_OSXSAVE;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & wanted) != wanted) return false;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    bool system_saves_vectors = (a & 6) == 6;
    return system_saves_vectors && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_AVX2);
#else
    return false;
#endif
}

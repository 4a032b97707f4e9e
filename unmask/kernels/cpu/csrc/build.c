// What Python asks before it picks a build of the library.
#include "api.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

i64 abi(void) { return ABI; }

bool runs_avx2(void) {
#ifdef __x86_64__
    unsigned a, b, c, d;
    bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
    return false;
#endif
}

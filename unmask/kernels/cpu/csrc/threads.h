// OpenMP, or one thread where the compiler has none. No result depends on how work is shared out.
#pragma once

#include "api.h"

#ifdef _OPENMP
#include <omp.h>
static inline i64 thread_index(void) { return omp_get_thread_num(); }
#else
static inline i64 thread_index(void) { return 0; }
#endif

// With this many rows, each thread takes the same slice of them in every operation, so they stay in its core's cache.
static inline bool shares_by_rows(i64 rows, i64 threads) { return rows > 64 * threads; }

// All threads or one: libgomp ends its spare threads whenever a team shrinks. `cycles` is a rough cost of the job.
static inline int team(i64 threads, i64 cycles) { return cycles > 8000 ? threads : 1; }

// The application's long kernel, in the benchmarks that run beside one.

#include "common.cuh"

struct Occupy {
    // It may be null.
    volatile u32* stop;
    u64 nanoseconds;
};

INLINE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Each block computes until it is stopped, or its time is up.
KERNEL(occupy, Occupy) {
    u32 state = threadIdx.x;
    u64 give_up = nanoseconds() + a.nanoseconds;
    while (!(a.stop && *a.stop) && nanoseconds() < give_up)
        for (u32 i = 0; i < 1000; i++) state = state * state + 1;
    if (state == 0 && a.stop) a.stop[1] = state;
}

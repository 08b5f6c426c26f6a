// The application's long kernel, in the benchmarks that run beside one.

#include "common.cuh"

struct Occupy {
    volatile u32* stop;
};

INLINE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Computes until it is stopped, or for five seconds.
KERNEL(occupy, Occupy) {
    u32 state = threadIdx.x;
    for (u64 give_up = nanoseconds() + 5'000'000'000; !*a.stop && nanoseconds() < give_up;)
        for (u32 i = 0; i < 1000; i++) state = state * state + 1;
    if (state == 0) a.stop[1] = state;
}

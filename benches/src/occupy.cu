// This kernel stands in for an application's own work, in the cases that run beside a long kernel.

using u32 = unsigned int;
using u64 = unsigned long long;

struct Occupy {
    // The host stops the kernel by setting this word. The pointer may be null.
    volatile u32* stop;
    u64 nanoseconds;
};

__device__ __forceinline__ u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Each block computes until it is stopped, or its time is up.
extern "C" __global__ void __launch_bounds__(256) occupy(const __grid_constant__ Occupy a) {
    u32 state = threadIdx.x;
    u64 give_up = nanoseconds() + a.nanoseconds;
    while (!(a.stop && *a.stop) && nanoseconds() < give_up)
        for (u32 i = 0; i < 1000; i++) state = state * state + 1;
    // The compiler would remove a computation whose result had no use.
    if (state == 0 && a.stop) a.stop[1] = state;
}

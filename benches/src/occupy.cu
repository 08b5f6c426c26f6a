// These kernels stand in for an application's own work, in the cases that run beside it.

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

struct Compute {
    u32* words;
};

// Each thread does a fixed amount of work on its own word, so the kernel slows down if it loses any
// part of the GPU.
extern "C" __global__ void __launch_bounds__(256) compute(const __grid_constant__ Compute a) {
    u32* word = a.words + blockIdx.x * 256 + threadIdx.x;
    u32 state = *word;
#pragma unroll 16
    for (u32 i = 0; i < 256; i++) state = state * state + i;
    *word = state;
}

// The kernels that the tests launch as a user would.

using u64 = unsigned long long;

#define EACH_ITEM(i, len) \
    for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < len; i += u64(gridDim.x) * blockDim.x)

extern "C" __global__ void add(long long* target, const long long* source, long long addend, u64 rows) {
    EACH_ITEM(row, rows) target[row] = source[row] + addend;
}

struct Flags {
    unsigned is_open, has_ended;
};

__device__ __forceinline__ u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Holds its stream back until the host opens it, or for five seconds.
extern "C" __global__ void gate(volatile Flags* flags) {
    u64 give_up = nanoseconds() + 5'000'000'000;
    while (!flags->is_open && nanoseconds() < give_up) __nanosleep(10'000);
    flags->has_ended = 1;
    __threadfence_system();
}

// patterns.rs has its twin.
struct Pattern {
    u64 first, step, noise_mask, salt, as_one_bit, flipped;

    __device__ __forceinline__ u64 at(u64 i) const {
        u64 noise = (i + (salt << 48) + 1) * 0x9E3779B97F4A7C15;
        noise = (noise ^ noise >> 32) * 0xD6E8FEB86659FD93;
        u64 value = first + i * step + ((noise ^ noise >> 32) & noise_mask);
        return (as_one_bit ? 1ull << value % 64 : value) ^ flipped;
    }
};

extern "C" __global__ void generate(void* target, u64 width, u64 len, Pattern pattern) {
    EACH_ITEM(i, len) {
        if (width == 1) ((unsigned char*)target)[i] = pattern.at(i);
        else if (width == 4) ((unsigned*)target)[i] = pattern.at(i);
        else ((u64*)target)[i] = pattern.at(i);
    }
}

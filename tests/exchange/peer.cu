// The kernel of peer.c.

extern "C" __global__ void add(const long long* left, const long long* right, long long* sum, long long rows) {
    long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (row < rows) sum[row] = left[row] + right[row];
}

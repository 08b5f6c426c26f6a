// The kernel of out_of_core.rs.

extern "C" __global__ void add_squares(const double* values, size_t rows, double* total) {
    double sum = 0;
    size_t step = size_t(gridDim.x) * blockDim.x;
    for (size_t row = size_t(blockIdx.x) * blockDim.x + threadIdx.x; row < rows; row += step)
        sum += values[row] * values[row];
    for (int lane = 16; lane > 0; lane /= 2) sum += __shfl_down_sync(~0u, sum, lane);
    if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}

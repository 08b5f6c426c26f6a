// The kernels of kernel.rs. They ignore nulls: pinframe's glue deals with those.

__device__ size_t this_row() { return size_t(blockIdx.x) * blockDim.x + threadIdx.x; }

extern "C" __global__ void scale(const long long* values, double factor, double* scaled, size_t rows) {
    size_t row = this_row();
    if (row < rows) scaled[row] = values[row] * factor;
}

extern "C" __global__ void caught_up(const long long* left, const long long* landed, bool* mask, size_t rows) {
    size_t row = this_row();
    if (row < rows) mask[row] = left[row] > 30 && landed[row] <= 0;
}

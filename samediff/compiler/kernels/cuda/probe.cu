// The first launch of a process, which shows whether kernels can run in it at all.

extern "C" __global__ void KERNEL(const float16* x, float* y) {
  y[threadIdx.x] = widen(x[threadIdx.x]) + 1;
}

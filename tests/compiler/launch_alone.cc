// Launches one kernel on zeros, for compute-sanitizer to watch.

#include <cuda.h>

const char ptx[] = $ptx;
const size_t sizes[] = {$sizes};
constexpr int COUNT = sizeof sizes / sizeof *sizes;

int main() {
  CUcontext context;
  CUmodule module;
  CUfunction kernel;
  CUdeviceptr arrays[COUNT];
  void* parameters[COUNT];
  if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 2;
  if (cuModuleLoadData(&module, ptx) || cuModuleGetFunction(&kernel, module, "$name")) return 3;
  for (int i = 0; i < COUNT; i++) {
    if (cuMemAlloc(&arrays[i], sizes[i]) || cuMemsetD8(arrays[i], 0, sizes[i])) return 4;
    parameters[i] = &arrays[i];
  }
  return cuLaunchKernel(kernel, $blocks, 1, 1, $threads, 1, 1, 0, 0, parameters, 0) || cuCtxSynchronize();
}

// Kernels are queued and never run.
#include "stub.h"

// What code from nvcc calls around `kernel<<<grid, block, bytes, stream>>>(...)`.
typedef struct {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
} Configuration;

static _Thread_local Configuration pushed;

EXPORT unsigned __cudaPushCallConfiguration(
    dim3 grid, dim3 block, size_t bytes, cudaStream_t stream) {
  pushed = (Configuration){grid, block, bytes, stream};
  return 0;
}

EXPORT cudaError_t
__cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* bytes, cudaStream_t* stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

EXPORT cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

EXPORT cudaError_t __cudaLaunchKernel(
    const void* kernel,
    dim3 grid,
    dim3 block,
    void** arguments,
    size_t bytes,
    cudaStream_t stream) {
  return enqueue(stream);
}

cudaError_t cudaLaunchKernel(
    const void* kernel,
    dim3 grid,
    dim3 block,
    void** arguments,
    size_t bytes,
    cudaStream_t stream) {
  return enqueue(stream);
}

cudaError_t cudaLaunchKernelExC(
    const cudaLaunchConfig_t* launch, const void* kernel, void** arguments) {
  return enqueue(launch->stream);
}

// torch and CUB choose their launches by these.

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes* attributes, const void* kernel) {
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 80, .binaryVersion = 80};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, enum cudaFuncAttribute attribute, int value) {
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, const void* kernel, int block_size, size_t shared_bytes, unsigned flags) {
  *blocks = 2;
  return cudaSuccess;
}

// torch compiles some kernels as it runs, and gives them to the driver.

static char any;

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (CUmodule)&any;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = (CUfunction)&any;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(
    CUfunction function,
    unsigned grid_x, unsigned grid_y, unsigned grid_z,
    unsigned block_x, unsigned block_y, unsigned block_z,
    unsigned shared_bytes,
    CUstream stream,
    void** arguments,
    void** extra) {
  return (CUresult)enqueue(stream);
}

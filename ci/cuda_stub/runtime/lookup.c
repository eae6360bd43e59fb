// How torch finds the driver's functions.
#define _GNU_SOURCE
#include <dlfcn.h>

#include "stub.h"

// torch insists on finding some that it does not call here. 2.6 looks them up in the library.
static CUresult unsupported(void) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

#define UNSUPPORTED(name)                         \
  EXPORT CUresult no_##name(void) __asm__(#name); \
  CUresult no_##name(void) {                      \
    return unsupported();                         \
  }
UNSUPPORTED(cuMemGetAllocationGranularity)
UNSUPPORTED(cuMemExportToShareableHandle)
UNSUPPORTED(cuMemImportFromShareableHandle)
UNSUPPORTED(cuMemsetD32Async)
UNSUPPORTED(cuStreamWriteValue32)

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name,
    void** function,
    unsigned version,
    unsigned long long flags,
    enum cudaDriverEntryPointQueryResult* status) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : (void*)unsupported;
  if (status) {
    *status = cudaDriverEntryPointSuccess;
  }
  return cudaSuccess;
}

// Identical devices, as many and as large as the environment says.
#include <stdlib.h>

#include "stub.h"

static Device devices[MAX_DEVICES];
static int count;
static pthread_once_t configured = PTHREAD_ONCE_INIT;
static _Thread_local int current;

static size_t setting(const char* name) {
  const char* text = getenv(name);
  char* end = NULL;
  const size_t value = text ? strtoull(text, &end, 10) : 0;
  if (!text || end == text || *end) {
    die("CUDA_STUB_DEVICES, CUDA_STUB_CAPACITY and CUDA_STUB_CONTEXT must be whole numbers");
  }
  return value;
}

static void configure(void) {
  const size_t wanted = setting("CUDA_STUB_DEVICES"), context = setting("CUDA_STUB_CONTEXT");
  if (wanted > MAX_DEVICES) {
    die("it has at most 8 devices");
  }
  count = (int)wanted;
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible) { // all are alike, so only the length of the list matters
    int listed = *visible >= '0' && *visible <= '9';
    for (; listed && *visible; ++visible) {
      listed += *visible == ',';
    }
    count = listed < count ? listed : count;
  }
  for (int index = 0; index < count; ++index) {
    devices[index] = (Device){.total = setting("CUDA_STUB_CAPACITY") + context, .used = context};
  }
}

int device_count(void) {
  pthread_once(&configured, configure);
  return count;
}

Device* device_at(int index) {
  return index >= 0 && index < device_count() ? &devices[index] : NULL;
}

int current_device(void) {
  if (!device_at(current)) {
    die("a device was used, and none is visible");
  }
  devices[current].has_context = true;
  return current;
}

cudaError_t cudaGetDeviceCount(int* found) {
  *found = device_count();
  return *found ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* index) {
  *index = current;
  return device_count() ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int index) {
  LOCKED;
  if (!device_at(index)) {
    return fail(cudaErrorInvalidDevice);
  }
  current = index;
  devices[index].has_context = true;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return cudaDriverGetVersion(version);
}

// The limits are those of compute capability 8.0. torch sizes its launches by them.
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int index) {
  const Device* device = device_at(index);
  if (!device) {
    return fail(cudaErrorInvalidDevice);
  }
  *properties = (struct cudaDeviceProp){
      .name = "CUDA stand-in",
      .major = 8,
      .totalGlobalMem = device->total,
      .pciBusID = index,
      .multiProcessorCount = 108,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535},
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = 163 << 10,
      .sharedMemPerMultiprocessor = 164 << 10,
      .l2CacheSize = 40 << 20,
      .unifiedAddressing = 1,
  };
  return cudaSuccess;
}

// Only those that torch and CUB ask for. A zero for any other would become a divisor.
cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr attribute, int index) {
  struct cudaDeviceProp limits = {0};
  const cudaError_t error = cudaGetDeviceProperties(&limits, index);
#define ANSWER(name, field)     \
  case cudaDevAttr##name:       \
    *value = (int)limits.field; \
    return error;
  switch (attribute) {
    ANSWER(ComputeCapabilityMajor, major)
    ANSWER(ComputeCapabilityMinor, minor)
    ANSWER(MultiProcessorCount, multiProcessorCount)
    ANSWER(WarpSize, warpSize)
    ANSWER(MaxGridDimX, maxGridSize[0])
    ANSWER(MaxThreadsPerBlock, maxThreadsPerBlock)
    ANSWER(MaxThreadsPerMultiProcessor, maxThreadsPerMultiProcessor)
    ANSWER(MaxSharedMemoryPerBlock, sharedMemPerBlock)
    ANSWER(MaxSharedMemoryPerBlockOptin, sharedMemPerBlockOptin)
    default:
      return fail(cudaErrorNotSupported);
  }
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int index, int peer) {
  *can = 0;
  return cudaSuccess;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return device_at(index) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

// No optional feature is there, such as fabric handles or RDMA.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = (CUcontext)device_at(current);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned* flags, int* active) {
  LOCKED;
  if (!device_at(index)) {
    return CUDA_ERROR_INVALID_DEVICE;
  }
  *flags = 0;
  *active = devices[index].has_context;
  return CUDA_SUCCESS;
}

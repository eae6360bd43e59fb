// Device memory is bookkeeping: a count of bytes for each device, and a list of address ranges.
#include <stdlib.h>
#include <string.h>

#include "stub.h"

// No process has memory this high, so code that reads a device address faults at once. torch's
// viewer counts in JavaScript, which is exact to 2^53.
#define LOWEST ((uintptr_t)1 << 49)
#define HIGHEST ((uintptr_t)1 << 50)
#define MAX_RANGES 65536

typedef struct {
  uintptr_t address;
  size_t size;
  int device; // -1 for a reservation, which takes no capacity
} Range;

typedef struct {
  size_t size;
  int device;
  int holders; // the handle itself, and its mapping
  uintptr_t mapped_at;
} Handle;

static Range ranges[MAX_RANGES]; // highest first
static size_t range_count;
static Handle handles[MAX_RANGES];

bool is_device_address(const void* address) {
  return (uintptr_t)address >= LOWEST;
}

static size_t whole_pages(size_t size) {
  return (size + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
}

// The highest gap that fits: as a driver's do, addresses mostly fall, and freed ones come back.
static uintptr_t add_range(size_t size, int device) {
  uintptr_t top = HIGHEST;
  size_t index = 0;
  for (; index < range_count && top - ranges[index].address - ranges[index].size < size; ++index) {
    top = ranges[index].address;
  }
  if (range_count == MAX_RANGES || top - LOWEST < size) {
    die("it is out of address ranges");
  }
  memmove(&ranges[index + 1], &ranges[index], (range_count++ - index) * sizeof(Range));
  ranges[index] = (Range){top - size, size, device};
  return top - size;
}

static Range* range_around(uintptr_t address) {
  for (size_t index = 0; index < range_count; ++index) {
    if (address - ranges[index].address < ranges[index].size) {
      return &ranges[index];
    }
  }
  return NULL;
}

static void remove_range(Range* range) {
  memmove(range, range + 1, (size_t)(&ranges[--range_count] - range) * sizeof(Range));
}

static bool take(int index, size_t size) {
  Device* device = device_at(index);
  if (size > device->total - device->used) {
    return false;
  }
  device->used += size;
  return true;
}

cudaError_t cudaMalloc(void** address, size_t size) {
  if (check_unsafe_call()) {
    return cudaPeekAtLastError();
  }
  LOCKED;
  const int device = current_device();
  if (size > HIGHEST || !take(device, whole_pages(size))) {
    return fail(cudaErrorMemoryAllocation);
  }
  *address = size ? (void*)add_range(whole_pages(size), device) : NULL;
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  if (address && check_unsafe_call()) {
    return cudaPeekAtLastError();
  }
  LOCKED;
  if (!address) {
    current_device(); // the usual way to ask for a context
    return cudaSuccess;
  }
  Range* range = range_around((uintptr_t)address);
  if (!range || range->address != (uintptr_t)address || range->device < 0) {
    return fail(cudaErrorInvalidValue);
  }
  device_at(range->device)->used -= range->size;
  remove_range(range);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  LOCKED;
  const Device* device = device_at(current_device());
  *available = device->total - device->used;
  *total = device->total;
  return cudaSuccess;
}

// The driver's virtual memory calls, which expandable segments use.

CUresult cuMemAddressReserve(
    CUdeviceptr* address,
    size_t size,
    size_t alignment,
    CUdeviceptr hint,
    unsigned long long flags) {
  LOCKED;
  if (!size || size % PAGE_BYTES) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *address = add_range(size, -1);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  LOCKED;
  Range* range = range_around(address);
  if (!range || range->address != address || range->size != size || range->device >= 0) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  remove_range(range);
  return CUDA_SUCCESS;
}

static size_t handles_used; // none from here on has been given out

CUresult cuMemCreate(
    CUmemGenericAllocationHandle* handle,
    size_t size,
    const CUmemAllocationProp* properties,
    unsigned long long flags) {
  LOCKED;
  const int device = properties->location.id;
  if (!size || size % PAGE_BYTES || !device_at(device)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (!take(device, size)) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  size_t index = 0;
  while (index < handles_used && handles[index].holders) {
    ++index;
  }
  if (index == MAX_RANGES) {
    die("it is out of memory handles");
  }
  handles_used += index == handles_used;
  handles[index] = (Handle){.size = size, .device = device, .holders = 1};
  *handle = index + 1;
  return CUDA_SUCCESS;
}

static Handle* find_handle(CUmemGenericAllocationHandle handle) {
  return handle - 1 < handles_used && handles[handle - 1].holders ? &handles[handle - 1] : NULL;
}

static void let_go(Handle* handle) {
  if (!--handle->holders) {
    device_at(handle->device)->used -= handle->size;
  }
}

CUresult cuMemRelease(CUmemGenericAllocationHandle number) {
  LOCKED;
  Handle* handle = find_handle(number);
  if (!handle) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  let_go(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(
    CUdeviceptr address,
    size_t size,
    size_t offset,
    CUmemGenericAllocationHandle number,
    unsigned long long flags) {
  LOCKED;
  Handle* handle = find_handle(number);
  const Range* range = range_around(address);
  if (!handle || handle->mapped_at || handle->size != size || !range || range->device >= 0 ||
      range != range_around(address + size - 1)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  handle->mapped_at = address;
  ++handle->holders;
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  LOCKED;
  size_t unmapped = 0;
  for (Handle* handle = handles; handle < handles + handles_used; ++handle) {
    if (handle->mapped_at - address < size) {
      unmapped += handle->size;
      handle->mapped_at = 0;
      let_go(handle);
    }
  }
  return unmapped == size ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemSetAccess(
    CUdeviceptr address, size_t size, const CUmemAccessDesc* access, size_t count) {
  LOCKED;
  return range_around(address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

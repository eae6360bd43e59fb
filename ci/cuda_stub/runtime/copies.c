// Copies move nothing, but the host reads zeros: torch sizes results by what it reads, and stale
// bytes could ask for any amount of memory.
#include <stdlib.h>
#include <string.h>

#include "stub.h"

typedef struct Pinned {
  char* start;
  size_t size;
  struct Pinned* next;
} Pinned;

static Pinned* pinned;

cudaError_t cudaMemsetAsync(void* address, int value, size_t size, cudaStream_t stream) {
  return enqueue(stream);
}

cudaError_t cudaMemcpyAsync(
    void* target, const void* source, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (size && !is_device_address(target)) {
    memset(target, 0, size);
  }
  return enqueue(stream);
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned flags) {
  if (check_unsafe_call()) {
    return cudaPeekAtLastError();
  }
  LOCKED;
  Pinned* block = malloc(sizeof(*block));
  if (!block || posix_memalign(address, 4096, size)) {
    free(block);
    return fail(cudaErrorMemoryAllocation);
  }
  *block = (Pinned){*address, size, pinned};
  pinned = block;
  return cudaSuccess;
}

static Pinned** find_pinned(const void* address) {
  Pinned** link = &pinned;
  while (*link && (uintptr_t)address - (uintptr_t)(*link)->start >= (*link)->size) {
    link = &(*link)->next;
  }
  return link;
}

cudaError_t cudaFreeHost(void* address) {
  LOCKED;
  Pinned **link = find_pinned(address), *block = *link;
  if (!block || block->start != address) {
    return fail(cudaErrorInvalidValue);
  }
  *link = block->next;
  free(address);
  free(block);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(
    struct cudaPointerAttributes* attributes, const void* address) {
  LOCKED;
  *attributes = (struct cudaPointerAttributes){.device = current_device()};
  if (is_device_address(address) || *find_pinned(address)) {
    attributes->type = is_device_address(address) ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
    attributes->devicePointer = (void*)address;
  }
  return cudaSuccess;
}

// What the stand-in's files share. docs/cuda-stand-in.md says what it is for.
#pragma once

// Only NVIDIA's own names are exported, and the compiler checks them against these headers.
#pragma GCC visibility push(default)
#include <cuda.h>
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define MAX_DEVICES 8
#define PAGE_BYTES ((size_t)2 << 20)

// One lock guards everything. It is held until the end of the enclosing block.
#define LOCKED __attribute__((cleanup(unlock))) pthread_mutex_t* held_ = lock()
pthread_mutex_t* lock(void);
void unlock(pthread_mutex_t** held);

// Keeps an error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);
// For a call that a real driver would not survive either.
_Noreturn void die(const char* reason);

typedef struct {
  size_t total, used; // `used` includes the context
  bool has_context;
} Device;

int device_count(void);
Device* device_at(int index);
int current_device(void);

bool is_device_address(const void* address);
// Adds one piece of work to a stream.
cudaError_t enqueue(cudaStream_t stream);
// For calls such as cudaMalloc, which a capture forbids on any stream unless it is relaxed.
cudaError_t check_unsafe_call(void);

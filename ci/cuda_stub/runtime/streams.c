// Streams and events. Work finishes only when the host waits for it, which is the latest that a
// device could finish it, and the same in every run.
#include <stdlib.h>

#include "stub.h"

struct CUstream_st {
  uint64_t issued, finished; // counts of work
};

struct CUevent_st {
  cudaStream_t stream; // null until it is recorded
  uint64_t position;
};

#define MAX_STREAMS 4096
static struct CUstream_st streams[MAX_STREAMS];
static size_t stream_count = MAX_DEVICES; // the default streams come first

static cudaStream_t resolve(cudaStream_t stream) {
  const bool is_default = !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return is_default ? &streams[current_device()] : stream;
}

cudaError_t enqueue(cudaStream_t stream) {
  LOCKED;
  ++resolve(stream)->issued;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  LOCKED;
  if (stream_count == MAX_STREAMS) {
    die("it is out of streams");
  }
  *stream = &streams[stream_count++];
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  LOCKED;
  stream = resolve(stream);
  stream->finished = stream->issued;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
  LOCKED;
  for (size_t index = 0; index < stream_count; ++index) {
    streams[index].finished = streams[index].issued;
  }
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = calloc(1, sizeof(**event));
  return *event ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  free(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  LOCKED;
  event->stream = resolve(stream);
  event->position = event->stream->issued;
  return cudaSuccess;
}

static bool is_pending(cudaEvent_t event) {
  return event->stream && event->stream->finished < event->position;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  LOCKED;
  return is_pending(event) ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  LOCKED;
  if (is_pending(event)) {
    event->stream->finished = event->position;
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t size, cudaStream_t stream) {
  return enqueue(stream);
}

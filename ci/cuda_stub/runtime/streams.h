// What streams.c and capture.c share.
#pragma once

#include "stub.h"

typedef struct Capture {
  unsigned long long id;
  enum cudaStreamCaptureMode mode;
  pthread_t thread;
  cudaStream_t origin;
  cudaGraph_t graph;
  bool is_broken;
} Capture;

struct CUstream_st {
  uint64_t issued, finished; // counts of work
  Capture* capture;
  int device; // not set in a default stream, whose index it is
};

struct CUgraph_st {
  size_t nodes;
};

#define MAX_STREAMS 4096
extern struct CUstream_st streams[MAX_STREAMS];
extern size_t stream_count;

// These three need the lock.
cudaStream_t resolve(cudaStream_t stream);
// The capture with this id, if it is still under way.
Capture* find_capture(unsigned long long id);
// For a call that a capture does not allow, and does not survive.
cudaError_t break_capture(Capture* capture, cudaError_t error);

// Stream capture as a state, under the rules in NVIDIA's programming guide. A graph is a count.
#include <stdlib.h>

#include "streams.h"

static unsigned long long last_id;
static _Thread_local enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

Capture* find_capture(unsigned long long id) {
  for (size_t index = 0; id && index < stream_count; ++index) {
    if (streams[index].capture && streams[index].capture->id == id) {
      return streams[index].capture;
    }
  }
  return NULL;
}

cudaError_t break_capture(Capture* capture, cudaError_t error) {
  capture->is_broken = true;
  return fail(error);
}

cudaError_t check_unsafe_call(void) {
  LOCKED;
  for (size_t index = 0; thread_mode != cudaStreamCaptureModeRelaxed && index < stream_count;
       ++index) {
    Capture* capture = streams[index].capture;
    if (capture && capture->mode != cudaStreamCaptureModeRelaxed &&
        (pthread_equal(capture->thread, pthread_self()) ||
         (capture->mode == cudaStreamCaptureModeGlobal && thread_mode == capture->mode))) {
      return break_capture(capture, cudaErrorStreamCaptureUnsupported);
    }
  }
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode* mode) {
  const enum cudaStreamCaptureMode former = thread_mode;
  thread_mode = *mode;
  *mode = former;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  LOCKED;
  stream = resolve(stream);
  if (stream < &streams[MAX_DEVICES] || stream->capture) {
    return fail(stream->capture ? cudaErrorIllegalState : cudaErrorStreamCaptureUnsupported);
  }
  Capture* capture = malloc(sizeof(*capture));
  cudaGraph_t graph = calloc(1, sizeof(*graph));
  if (!capture || !graph) {
    die("it is out of host memory");
  }
  *capture = (Capture){++last_id, mode, pthread_self(), stream, graph, false};
  stream->capture = capture;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  LOCKED;
  stream = resolve(stream);
  Capture* capture = stream->capture;
  if (!capture || capture->origin != stream) {
    return fail(capture ? cudaErrorStreamCaptureUnmatched : cudaErrorIllegalState);
  }
  for (size_t index = 0; index < stream_count; ++index) {
    streams[index].capture = streams[index].capture == capture ? NULL : streams[index].capture;
  }
  *graph = capture->is_broken ? NULL : capture->graph;
  if (!*graph) {
    free(capture->graph);
  }
  free(capture);
  return *graph ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
}

static enum cudaStreamCaptureStatus status_of(const Capture* capture) {
  if (!capture) {
    return cudaStreamCaptureStatusNone;
  }
  return capture->is_broken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream,
    enum cudaStreamCaptureStatus* status,
    unsigned long long* id,
    cudaGraph_t* graph,
    const cudaGraphNode_t** dependencies,
#if CUDART_VERSION >= 13000
    const cudaGraphEdgeData** edges,
#endif
    size_t* dependency_count) {
  LOCKED;
  const Capture* capture = resolve(stream)->capture;
  *status = status_of(capture);
  if (capture && id) {
    *id = capture->id;
  }
  if (capture && graph) {
    *graph = capture->graph;
  }
  if (dependency_count) {
    *dependency_count = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) {
  LOCKED;
  *status = status_of(resolve(stream)->capture);
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  *count = graph->nodes;
  return nodes ? fail(cudaErrorNotSupported) : cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(
    cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  static char any;
  *executable = (cudaGraphExec_t)&any;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return enqueue(stream);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  free(graph);
  return cudaSuccess;
}

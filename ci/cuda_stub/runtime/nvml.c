// The management library, which torch asks for the number of devices and, in its out-of-memory
// message, for each process's memory. NVIDIA's wheels do not have its header.
#include <stdio.h>
#include <unistd.h>

#include "stub.h"

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7 };

typedef struct {
  unsigned pid;
  unsigned long long used_bytes;
} Process;

EXPORT int nvmlInit(void) {
  return SUCCESS;
}

EXPORT int nvmlInit_v2(void) {
  return SUCCESS;
}

EXPORT int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = (unsigned)device_count();
  return SUCCESS;
}

EXPORT int nvmlDeviceGetHandleByPciBusId_v2(const char* id, Device** device) {
  unsigned bus = 0;
  *device = sscanf(id, "%*x:%x", &bus) == 1 ? device_at((int)bus) : NULL;
  return *device ? SUCCESS : INVALID_ARGUMENT;
}

EXPORT int nvmlDeviceGetComputeRunningProcesses(Device* device, unsigned* count, Process* found) {
  LOCKED;
  const bool has_room = *count > 0;
  *count = 1;
  if (has_room) {
    *found = (Process){(unsigned)getpid(), device->used};
  }
  return has_room ? SUCCESS : INSUFFICIENT_SIZE;
}

// torch insists on finding these.
#define UNSUPPORTED(name) \
  EXPORT int name(void) { \
    return NOT_SUPPORTED; \
  }
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
UNSUPPORTED(nvmlSystemGetCudaDriverVersion_v2)

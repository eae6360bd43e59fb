// What ATen does when CUDA starts, for programs that link only libc10_cuda.
#pragma once

#include <allocator_compat.h>
#include <c10/cuda/CUDAGuard.h>
#if __has_include(<c10/cuda/PeerToPeerAccess.h>)
#include <c10/cuda/PeerToPeerAccess.h>
#endif

namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*function)(DeviceIndex)); // exported, but in no header
}

namespace ac = allocator_compat;
namespace real = c10::cuda::CUDACachingAllocator;

inline void start_cuda() {
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
  real::init(c10::cuda::device_count());
#if __has_include(<c10/cuda/PeerToPeerAccess.h>)
  c10::cuda::detail::init_p2p_access_cache(c10::cuda::device_count());
#endif
}

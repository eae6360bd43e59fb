// One API for torch's CUDA caching allocator, on torch 2.6 and later, with no build macro.
// Part of allocator-compat. SPDX-License-Identifier: BSD-3-Clause
//
//   auto info = allocator_compat::snapshot(/*device=*/1);
//   allocator_compat::record_history(true);
//   auto watch = allocator_compat::watch_segments(1, register_range, deregister_range);
//
// Each function also takes an allocator first. On ROCm, where torch's namespace differs from
// release to release, include its allocator header yourself and use that form.
#pragma once

#include <c10/core/Allocator.h>
#if __has_include(<c10/core/AllocatorConfig.h>)
#include <c10/core/AllocatorConfig.h>
#endif

#ifndef USE_ROCM
// CPU wheels ship the CUDA headers without the one that CMake generates.
#if !__has_include(<c10/cuda/impl/cuda_cmake_macros.h>) && \
    !defined(C10_CUDA_NO_CMAKE_CONFIGURE_FILE)
#define C10_CUDA_NO_CMAKE_CONFIGURE_FILE
#endif
#include <c10/cuda/CUDACachingAllocator.h>
#endif

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <deque>
#include <exception>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

namespace allocator_compat {

// torch's MempoolId_t. It holds no device. Here {0, 0} is the default pool.
using PoolId = std::pair<unsigned long long, unsigned long long>;

// An ordinary segment, or one page of an expandable segment.
struct Range {
  std::uintptr_t address;
  std::size_t size_bytes;
};
using RangeCallback = std::function<void(const Range&)>;

// Which events keep a stack. The values are those of torch's RecordContext.
enum class Context { never = 0, state = 1, alloc = 2, all = 3 };

struct HistoryOptions {
  std::size_t max_entries = std::numeric_limits<std::size_t>::max();
  Context context = Context::never;
  // Gathers a stack. torch needs one unless the context is `never`.
  std::shared_ptr<c10::GatheredContext> (*context_recorder)() = nullptr;
  bool clear_history = false;
};

namespace detail {

constexpr std::size_t kSmallPage = 2 << 20;
constexpr std::size_t kDefaultLargePage = 20 << 20;
// How long the allocator waits for a callback on another thread, which may be waiting for it.
constexpr std::chrono::seconds kPatience{2};

template <class Allocator>
using SnapshotOf = decltype(std::declval<Allocator&>().snapshot());

// From 2.11 the history, which can be millions of entries, need not be copied.
template <class Allocator>
auto segments(Allocator& allocator, int) -> decltype(allocator.snapshot({0, 0}, false).segments) {
  return allocator.snapshot({0, 0}, false).segments;
}
template <class Allocator>
auto segments(Allocator& allocator, long) {
  return allocator.snapshot().segments;
}

// A setting from 2.11.
template <class Config>
auto large_page_of(int) -> decltype(std::size_t{Config::large_segment_size()}) {
  return Config::large_segment_size();
}
template <class Config>
std::size_t large_page_of(long) {
  return kDefaultLargePage;
}
inline std::size_t large_page() {
#if __has_include(<c10/core/AllocatorConfig.h>)
  return large_page_of<c10::CachingAllocator::AcceleratorAllocatorConfig>(0);
#else
  return kDefaultLargePage;
#endif
}

// recordHistory has gained required arguments twice. Their defaults are all `{}`.
template <class Allocator, class Owner, class Recorder, class When, class... Later>
void record(
    Allocator& allocator,
    void (Owner::*method)(bool, Recorder, std::size_t, When, Later...),
    bool enabled,
    const HistoryOptions& options) {
  const auto when = static_cast<When>(options.context);
  (allocator.*method)(
      enabled, options.context_recorder, options.max_entries, when, std::decay_t<Later>{}...);
}

// The allocator calls `observe` under its own lock. `mutex_` is never held across a call to the
// allocator or to a callback, so the two locks cannot be taken in opposite orders.
class Watcher {
 public:
  Watcher(RangeCallback on_add, RangeCallback on_remove)
      : on_add_(std::move(on_add)), on_remove_(std::move(on_remove)) {}

  struct Change {
    bool adds;
    Range range;
    std::size_t page_bytes; // 0 for an ordinary segment
  };

  void observe(const Change& change) {
    std::unique_lock<std::mutex> lock(mutex_);
    if (closed_) {
      return;
    }
    if (!started_) {
      early_.push_back(change);
      return;
    }
    apply(change);
    // The allocator is about to free this memory or hand it out, so the callback must have run.
    // If another thread is delivering, wait for it while it makes progress.
    while (deliverer_ != std::thread::id()) {
      const auto seen = deliveries_;
      if (deliverer_ == std::this_thread::get_id() || stalled_) {
        return;
      }
      stalled_ = !progress_.wait_for(
          lock, kPatience, [&] { return deliveries_ != seen || deliverer_ == std::thread::id(); });
    }
    deliver(lock);
  }

  // The snapshot may or may not include each early change. Applying them all after it gives the
  // right ranges either way, because the last change to an address decides.
  void start(const std::vector<Change>& existing) {
    std::unique_lock<std::mutex> lock(mutex_);
    for (const auto* changes : {&existing, &std::as_const(early_)}) {
      for (const auto& change : *changes) {
        apply(change);
      }
    }
    early_ = {};
    queue_.clear();
    for (const auto& [address, size] : held_) {
      queue_.push_back({true, {address, size}, 0});
    }
    started_ = true;
    deliver(lock);
  }

  std::vector<Range> close() {
    std::unique_lock<std::mutex> lock(mutex_);
    closed_ = true;
    if (deliverer_ != std::this_thread::get_id()) {
      progress_.wait(lock, [&] { return deliverer_ == std::thread::id(); });
    }
    std::vector<Range> remaining;
    for (const auto& [address, size] : reported_) {
      remaining.push_back({address, size});
    }
    return remaining;
  }

  std::exception_ptr error() {
    std::lock_guard<std::mutex> lock(mutex_);
    return error_;
  }

 private:
  void apply(const Change& change) {
    const auto start = change.range.address, end = start + change.range.size_bytes;
    if (change.adds) {
      const auto step = change.page_bytes ? change.page_bytes : change.range.size_bytes;
      for (auto address = start; address < end; address += step) {
        held_[address] = step;
        queue_.push_back({true, {address, step}, 0});
      }
      return;
    }
    for (auto it = held_.lower_bound(start); it != held_.end() && it->first < end;) {
      queue_.push_back({false, {it->first, it->second}, 0});
      it = held_.erase(it);
    }
  }

  void deliver(std::unique_lock<std::mutex>& lock) {
    deliverer_ = std::this_thread::get_id();
    while (!queue_.empty() && !closed_) {
      const Change next = queue_.front();
      queue_.pop_front();
      if (next.adds) {
        reported_[next.range.address] = next.range.size_bytes;
      } else if (!reported_.erase(next.range.address)) {
        continue; // its addition threw
      }
      lock.unlock();
      std::exception_ptr error;
      try {
        (next.adds ? on_add_ : on_remove_)(next.range);
      } catch (...) { // unwinding through the allocator would leave it half changed
        error = std::current_exception();
      }
      lock.lock();
      if (error && next.adds) {
        reported_.erase(next.range.address);
      }
      if (error && !error_) {
        error_ = error;
        std::fputs("allocator-compat: a watch_segments callback threw; see error()\n", stderr);
      }
      ++deliveries_;
      progress_.notify_all();
    }
    deliverer_ = std::thread::id();
    stalled_ = false;
    progress_.notify_all();
  }

  const RangeCallback on_add_, on_remove_;
  std::mutex mutex_;
  std::condition_variable progress_;
  std::vector<Change> early_;
  std::deque<Change> queue_;
  // What the allocator holds, and what the callbacks have been told. They differ by the queue.
  std::map<std::uintptr_t, std::size_t> held_, reported_;
  std::thread::id deliverer_;
  std::size_t deliveries_ = 0;
  std::exception_ptr error_;
  bool started_ = false, stalled_ = false, closed_ = false;
};

} // namespace detail

// No callback runs once this is destroyed or stopped. Both wait for one that is running.
class [[nodiscard]] SegmentWatch {
 public:
  SegmentWatch() = default;
  explicit SegmentWatch(std::shared_ptr<detail::Watcher> watcher) : watcher_(std::move(watcher)) {}
  SegmentWatch(SegmentWatch&&) noexcept = default;
  SegmentWatch& operator=(SegmentWatch other) noexcept {
    std::swap(watcher_, other.watcher_);
    return *this;
  }
  ~SegmentWatch() {
    stop();
  }

  // Returns the ranges that were added and not removed, for the caller to deregister.
  std::vector<Range> stop() {
    const auto watcher = std::exchange(watcher_, nullptr);
    return watcher ? watcher->close() : std::vector<Range>();
  }

  // The first exception that a callback threw. A range whose addition threw is not removed.
  std::exception_ptr error() const {
    return watcher_ ? watcher_->error() : nullptr;
  }

 private:
  std::shared_ptr<detail::Watcher> watcher_;
};

// torch's SnapshotInfo, with the segments of one device and one pool or of all. The histories
// of other devices are emptied; they are not filtered by pool.
template <class Allocator>
detail::SnapshotOf<Allocator> snapshot(
    Allocator& allocator,
    std::optional<int> device = std::nullopt,
    std::optional<PoolId> pool = std::nullopt) {
  auto info = allocator.snapshot();
  const auto unwanted = [&](const auto& segment) {
    return (device && segment.device != *device) ||
        (pool && PoolId(segment.owner_private_pool_id) != *pool);
  };
  auto& segments = info.segments;
  segments.erase(std::remove_if(segments.begin(), segments.end(), unwanted), segments.end());
  for (std::size_t index = 0; device && index < info.device_traces.size(); ++index) {
    if (static_cast<int>(index) != *device) {
      info.device_traces[index].clear();
    }
  }
  return info;
}

// Starts or stops the history of every device. Stopping erases it.
template <class Allocator, class = detail::SnapshotOf<Allocator>>
void record_history(Allocator& allocator, bool enabled, const HistoryOptions& options = {}) {
  if (enabled && options.clear_history) {
    detail::record(allocator, &Allocator::recordHistory, false, options);
  }
  detail::record(allocator, &Allocator::recordHistory, enabled, options);
}

// Reports every range that the device's allocator holds now or gets later, once, and each
// removal with the same Range, before the memory is freed. Callbacks run one at a time, in order.
// Later ones run under the allocator's lock: they must not take the GIL or allocate tensors.
// Throws std::logic_error before CUDA is initialised, when torch would drop the tracker.
template <class Allocator>
SegmentWatch watch_segments(
    Allocator& allocator, int device, RangeCallback on_add, RangeCallback on_remove) {
  using Change = detail::Watcher::Change;
  if (!allocator.initialized()) {
    throw std::logic_error("allocator_compat::watch_segments: initialise CUDA first");
  }
  if (device < 0 || !on_add || !on_remove) {
    throw std::invalid_argument("allocator_compat::watch_segments needs a device and callbacks");
  }
  const auto watcher = std::make_shared<detail::Watcher>(std::move(on_add), std::move(on_remove));
  SegmentWatch watch(watcher);
  // A tracker cannot be detached, so it must not keep the callbacks alive.
  allocator.attachAllocatorTraceTracker([weak = std::weak_ptr(watcher), device](const auto& entry) {
    using Entry = std::decay_t<decltype(entry)>;
    const auto action = entry.action_;
    const bool maps = action == Entry::SEGMENT_MAP, adds = maps || action == Entry::SEGMENT_ALLOC;
    if (entry.device_ != device ||
        !(adds || action == Entry::SEGMENT_FREE || action == Entry::SEGMENT_UNMAP)) {
      return;
    }
    // An entry does not name its pool, but a small request maps exactly one small page.
    const auto page = entry.size_ == detail::kSmallPage ? entry.size_ : detail::large_page();
    if (const auto alive = weak.lock()) {
      alive->observe({adds, {entry.addr_, entry.size_}, maps ? page : 0});
    }
  });
  std::vector<Change> existing;
  for (const auto& segment : detail::segments(allocator, 0)) {
    if (segment.device == device) {
      const auto page = segment.is_large ? detail::large_page() : detail::kSmallPage;
      existing.push_back(
          {true, {segment.address, segment.total_size}, segment.is_expandable ? page : 0});
    }
  }
  watcher->start(existing);
  return watch;
}

#ifndef USE_ROCM
inline auto snapshot(
    std::optional<int> device = std::nullopt, std::optional<PoolId> pool = std::nullopt) {
  return snapshot(*c10::cuda::CUDACachingAllocator::get(), device, pool);
}

inline void record_history(bool enabled, const HistoryOptions& options = {}) {
  record_history(*c10::cuda::CUDACachingAllocator::get(), enabled, options);
}

inline SegmentWatch watch_segments(int device, RangeCallback on_add, RangeCallback on_remove) {
  return watch_segments(
      *c10::cuda::CUDACachingAllocator::get(), device, std::move(on_add), std::move(on_remove));
}
#endif

} // namespace allocator_compat

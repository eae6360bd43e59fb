// Runs allocator_compat.h on torch's own allocator. The argument names a case.
#include <atomic>
#include <cstdlib>
#include <random>
#include <shared_mutex>
#include <string>

#include "start.h"

#define REQUIRE(condition) \
  ((condition) ? void()    \
               : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::_Exit(1)))

using Entry = real::TraceEntry;
using Sizes = std::vector<std::size_t>;
constexpr std::size_t MiB = 1 << 20;

c10::DataPtr allocate(int device, std::size_t size, ac::PoolId pool = {0, 0}) {
  const c10::cuda::CUDAGuard guard(device);
  if (pool == ac::PoolId{0, 0}) {
    return real::get()->allocate(size);
  }
  real::beginAllocateToPool(device, pool, [](cudaStream_t) { return true; });
  auto block = real::get()->allocate(size);
  real::endAllocateToPool(device, pool);
  return block;
}

Sizes megabytes(const real::SnapshotInfo& info) {
  Sizes sizes;
  for (const auto& segment : info.segments) {
    sizes.push_back(segment.total_size / MiB);
  }
  std::sort(sizes.begin(), sizes.end());
  return sizes;
}

Sizes requests(const real::SnapshotInfo& info, int device) {
  Sizes sizes;
  for (const auto& entry : info.device_traces.at(device)) {
    if (entry.action_ == Entry::ALLOC) {
      sizes.push_back(entry.size_);
    }
  }
  return sizes;
}

void snapshots() {
  const ac::PoolId graph{1, 0}, shared{0, 7};
  const c10::DataPtr kept[] = {
      allocate(0, 30 * MiB),
      allocate(0, 32 * MiB, graph),
      allocate(0, 34 * MiB, shared),
      allocate(1, 40 * MiB),
      allocate(1, 44 * MiB, shared)};
  REQUIRE(megabytes(ac::snapshot()) == (Sizes{30, 32, 34, 40, 44}));
  REQUIRE(megabytes(ac::snapshot(0)) == (Sizes{30, 32, 34}));
  REQUIRE(megabytes(ac::snapshot(1)) == (Sizes{40, 44}));
  REQUIRE(megabytes(ac::snapshot(1, ac::PoolId{0, 0})) == Sizes{40});
  REQUIRE(megabytes(ac::snapshot(1, shared)) == Sizes{44});
  REQUIRE(megabytes(ac::snapshot(std::nullopt, shared)) == (Sizes{34, 44}));
  REQUIRE(megabytes(ac::snapshot(1, graph)).empty());
  // The mistake that the header prevents: {device, 0} gives everything, or a graph's pool.
  [](auto& allocator) {
    if constexpr (requires { allocator.snapshot({0, 0}); }) { // from torch 2.8
      REQUIRE(megabytes(allocator.snapshot({0, 0})) == (Sizes{30, 32, 34, 40, 44}));
      REQUIRE(megabytes(allocator.snapshot({1, 0})) == Sizes{32});
    }
  }(*real::get());
}

void history() {
  allocate(1, 100);
  ac::record_history(true);
  allocate(0, 200);
  allocate(1, 300);
  REQUIRE(requests(ac::snapshot(), 0) == Sizes{200} && requests(ac::snapshot(), 1) == Sizes{300});
  REQUIRE(requests(ac::snapshot(1), 0).empty() && requests(ac::snapshot(1), 1) == Sizes{300});
  REQUIRE(!ac::snapshot().device_traces[1][0].context_);

  ac::record_history(true);
  REQUIRE(requests(ac::snapshot(), 1) == Sizes{300});

  ac::HistoryOptions options;
  options.max_entries = 6; // a request and its free make three
  options.context = ac::Context::alloc;
  options.context_recorder = [] { return std::make_shared<c10::GatheredContext>(); };
  options.clear_history = true;
  ac::record_history(true, options);
  REQUIRE(requests(ac::snapshot(), 1).empty());
  for (const std::size_t size : {400, 500, 600}) {
    allocate(1, size);
  }
  const auto info = ac::snapshot(1);
  REQUIRE(info.device_traces[1].size() == 6 && requests(info, 1).back() == 600);
  REQUIRE(info.device_traces[1][3].context_);

  ac::record_history(false);
  allocate(1, 700);
  REQUIRE(ac::snapshot().device_traces[1].empty() && !real::isHistoryEnabled());
}

// What a communicator would keep. A range that comes twice, or never came, ends the program.
struct Registry {
  std::mutex mutex;
  std::map<std::uintptr_t, std::size_t> ranges;
  std::atomic<std::size_t> removals{0};

  ac::SegmentWatch watch(int device) {
    const auto add = [this](const ac::Range& range) {
      const std::lock_guard lock(mutex);
      const auto above = ranges.lower_bound(range.address + range.size_bytes);
      REQUIRE(
          above == ranges.begin() ||
          std::prev(above)->first + std::prev(above)->second <= range.address);
      ranges[range.address] = range.size_bytes;
    };
    const auto remove = [this](const ac::Range& range) {
      const std::lock_guard lock(mutex);
      REQUIRE(ranges.count(range.address) && ranges[range.address] == range.size_bytes);
      ranges.erase(range.address);
      ++removals;
    };
    return ac::watch_segments(device, add, remove);
  }

  bool covers(std::uintptr_t address, std::size_t size) {
    const std::lock_guard lock(mutex);
    auto edge = address;
    for (const auto& [start, length] : ranges) {
      edge = start <= edge && edge < start + length ? start + length : edge;
    }
    return edge >= address + size;
  }

  bool matches(const real::SnapshotInfo& info) {
    std::size_t surplus = 0;
    for (const auto& [address, size] : ranges) {
      surplus += size;
    }
    for (const auto& segment : info.segments) {
      if (!covers(segment.address, segment.total_size)) {
        return false;
      }
      surplus -= segment.total_size;
    }
    return surplus == 0;
  }
};

// Watches of device 1 begin and end while threads fill both devices to the brim and empty them.
void threads() {
  std::shared_mutex pause; // held alone only to compare, never to begin a watch
  std::atomic<bool> is_pausing{false}, is_done{false};
  std::atomic<Registry*> watching{nullptr};
  std::atomic<std::size_t> checked{0};
  const auto work = [&](int seed) {
    std::mt19937 random(seed);
    std::vector<c10::DataPtr> kept(12);
    while (!is_done) {
      if (is_pausing) {
        std::this_thread::yield();
        continue;
      }
      const std::shared_lock working(pause);
      const int device = random() % 4 != 0;
      const std::size_t size = 1 + random() % (random() % 2 ? MiB : 90 * MiB);
      Registry* const registry = watching;
      auto& block = kept[random() % kept.size()];
      try {
        block = allocate(device, size);
        if (registry && device == 1) {
          REQUIRE(registry->covers(reinterpret_cast<std::uintptr_t>(block.get()), size));
          ++checked;
        }
      } catch (const c10::OutOfMemoryError&) {
        block.clear();
      }
      if (random() % 4 == 0) {
        real::emptyCache();
      }
    }
  };
  std::vector<std::thread> workers;
  for (int seed = 0; seed < 4; ++seed) {
    workers.emplace_back(work, seed);
  }
  for (int round = 0; round < 1000; ++round) {
    Registry registry;
    auto watch = registry.watch(1);
    watching = &registry;
    for (const auto goal = checked + 20; checked < goal || registry.removals < 5;) {
      std::this_thread::yield();
    }
    is_pausing = true;
    const std::lock_guard alone(pause);
    REQUIRE(registry.matches(ac::snapshot(1)) && !watch.error());
    REQUIRE(watch.stop().size() == registry.ranges.size());
    watching = nullptr;
    is_pausing = false;
  }
  is_done = true;
  for (auto& worker : workers) {
    worker.join();
  }
  REQUIRE(real::getDeviceStats(1).num_alloc_retries > 0);
}

std::size_t free_bytes() {
  std::size_t available = 0, total = 0;
  REQUIRE(cudaMemGetInfo(&available, &total) == cudaSuccess);
  return available;
}

// The manual says when a removal is reported: before cudaFree, but after a page is unmapped.
void removal_order() {
  const std::size_t at_first = free_bytes();
  std::vector<std::size_t> held;
  const auto watch = ac::watch_segments(
      0, [](const auto&) {}, [&](const auto&) { held.push_back(at_first - free_bytes()); });
  allocate(0, 20 * MiB);
  const bool is_expandable = ac::snapshot(0).segments.at(0).is_expandable;
  real::emptyCache();
  REQUIRE(held == Sizes{is_expandable ? 0 : 20 * MiB});
}

void throwing_callback() {
  const auto refuse = [](const ac::Range&) { throw std::runtime_error("refused"); };
  const auto watch = ac::watch_segments(0, refuse, [](const auto&) { REQUIRE(false); });
  REQUIRE(allocate(0, 30 * MiB).get() && watch.error());
  real::emptyCache();
  REQUIRE(ac::snapshot(0).segments.empty());
}

void before_init() {
  try {
    (void)Registry().watch(0);
    REQUIRE(false);
  } catch (const std::logic_error& error) {
    REQUIRE(std::string(error.what()).find("initialise CUDA first") != std::string::npos);
  }
}

int main(int, char** arguments) {
  const std::map<std::string, void (*)()> cases = {
      {"snapshots", snapshots},
      {"history", history},
      {"threads", threads},
      {"removal_order", removal_order},
      {"throwing_callback", throwing_callback},
      {"before_init", before_init}};
  const auto chosen = cases.at(arguments[1]);
  if (chosen != before_init) {
    start_cuda();
  }
  chosen();
  std::puts("passed");
}

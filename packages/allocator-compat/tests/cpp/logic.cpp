// Runs the header's logic on a fake allocator, which locks and notifies as torch's does.
// USE_ROCM leaves out the overloads that would need libc10_cuda.
#define USE_ROCM
#include <allocator_compat.h>

#include <atomic>
#include <cstdlib>
#include <future>
#include <random>
#include <string>

#define REQUIRE(condition) \
  ((condition) ? void() : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::abort()))

namespace ac = allocator_compat;
constexpr std::size_t MiB = 1 << 20;
using Ranges = std::map<std::uintptr_t, std::size_t>;
using Recorder = std::shared_ptr<c10::GatheredContext> (*)();
enum struct When { NEVER, STATE, ALLOC, ALL };

struct Entry {
  enum Action { ALLOC, SEGMENT_ALLOC, SEGMENT_FREE, SEGMENT_MAP, SEGMENT_UNMAP } action_;
  std::int8_t device_;
  std::size_t addr_, size_;
};
struct Segment {
  std::int8_t device;
  std::size_t address, total_size;
  bool is_large = true, is_expandable = false;
  ac::PoolId owner_private_pool_id = {0, 0};
};
struct Info {
  std::vector<Segment> segments;
  std::vector<std::vector<Entry>> device_traces;
};

struct Fake {
  std::recursive_mutex mutex;
  std::vector<Segment> segments;
  std::vector<std::function<void(const Entry&)>> trackers;
  std::function<void()> before_snapshot, after_snapshot;
  std::vector<std::string> history_calls;
  bool is_initialized = true;

  bool initialized() {
    return is_initialized;
  }
  void attachAllocatorTraceTracker(std::function<void(const Entry&)> tracker) {
    std::lock_guard lock(mutex);
    trackers.push_back(std::move(tracker));
  }
  void notify(Entry entry) {
    std::lock_guard lock(mutex);
    for (auto& tracker : trackers) {
      tracker(entry);
    }
  }
  void add(Segment segment) {
    std::lock_guard lock(mutex);
    segments.push_back(segment);
    const auto action = segment.is_expandable ? Entry::SEGMENT_MAP : Entry::SEGMENT_ALLOC;
    notify({action, segment.device, segment.address, segment.total_size});
  }
  void release(std::size_t index) {
    std::lock_guard lock(mutex);
    const auto segment = segments.at(index);
    notify({Entry::SEGMENT_FREE, segment.device, segment.address, segment.total_size});
    segments.erase(segments.begin() + index);
  }
  Info take() {
    if (auto hook = std::exchange(before_snapshot, nullptr)) {
      hook();
    }
    std::unique_lock lock(mutex);
    Info info{segments, {{Entry{}}, {Entry{}}}};
    lock.unlock();
    if (auto hook = std::exchange(after_snapshot, nullptr)) {
      hook();
    }
    return info;
  }
  void note(bool enabled, std::size_t entries, When when) {
    history_calls.push_back(
        enabled ? std::to_string(entries) + "/" + std::to_string(static_cast<int>(when)) : "off");
  }
};

struct Torch26 : Fake {
  Info snapshot() {
    return take();
  }
  void recordHistory(bool enabled, Recorder, std::size_t entries, When when) {
    note(enabled, entries, when);
  }
};
struct Torch28 : Fake {
  Info snapshot(ac::PoolId pool = {0, 0}) {
    REQUIRE(pool == ac::PoolId(0, 0));
    return take();
  }
  void recordHistory(bool enabled, Recorder, std::size_t entries, When when, bool) {
    note(enabled, entries, when);
  }
};
struct Torch211 : Fake {
  bool copied_traces = false;
  Info snapshot(ac::PoolId pool = {0, 0}, bool include_traces = true) {
    REQUIRE(pool == ac::PoolId(0, 0));
    copied_traces = include_traces;
    return take();
  }
  void recordHistory(
      bool enabled, Recorder, std::size_t entries, When when, bool, const std::vector<std::string>&) {
    note(enabled, entries, when);
  }
};

// A communication library's table, which refuses a second addition and an unmatched removal.
struct Registry {
  Ranges ranges;
  int calls = 0;
  std::function<void()> during_add;

  template <class Allocator>
  ac::SegmentWatch watch(Allocator& allocator, int device = 0) {
    return ac::watch_segments(
        allocator,
        device,
        [this](const ac::Range& range) {
          if (during_add) {
            during_add();
          }
          ++calls;
          REQUIRE(ranges.emplace(range.address, range.size_bytes).second);
        },
        [this](const ac::Range& range) {
          ++calls;
          REQUIRE(ranges.count(range.address) && ranges[range.address] == range.size_bytes);
          ranges.erase(range.address);
        });
  }
};

template <class Allocator>
void one_era() {
  Allocator torch;
  torch.segments = {{0, 100, 10}, {1, 200, 10}, {1, 300, 10, true, false, {1, 0}}};
  REQUIRE(ac::snapshot(torch).segments.size() == 3);
  const auto second = ac::snapshot(torch, 1);
  REQUIRE(second.segments.size() == 2 && second.segments[0].address == 200);
  REQUIRE(second.device_traces[0].empty() && second.device_traces[1].size() == 1);
  const auto pooled = ac::snapshot(torch, std::nullopt, ac::PoolId{1, 0}).segments;
  REQUIRE(pooled.size() == 1 && pooled[0].address == 300);
  ac::record_history(torch, true, {5, ac::Context::alloc, nullptr, true});
  ac::record_history(torch, false);
  REQUIRE((torch.history_calls == std::vector<std::string>{"off", "5/2", "off"}));
  Registry registry;
  const auto watch = registry.watch(torch, 1);
  REQUIRE((registry.ranges == Ranges{{200, 10}, {300, 10}}));
}

void eras() {
  one_era<Torch26>();
  one_era<Torch28>();
  one_era<Torch211>();
}

void pages() {
  Torch211 torch;
  torch.add({0, 1000 * MiB, 40 * MiB, true, true});
  torch.add({0, 10 * MiB, 20 * MiB, false, true});
  Registry registry;
  const auto watch = registry.watch(torch);
  REQUIRE(registry.ranges.size() == 2 + 10 && !torch.copied_traces);
  torch.add({0, 1040 * MiB, 40 * MiB, true, true});
  torch.add({0, 30 * MiB, 2 * MiB, false, true});
  torch.notify({Entry::SEGMENT_UNMAP, 0, 1020 * MiB, 40 * MiB}); // across two mappings
  torch.notify({Entry::SEGMENT_UNMAP, 0, 10 * MiB, 20 * MiB});
  torch.notify({Entry::ALLOC, 0, 1000 * MiB, MiB});
  torch.notify({Entry::SEGMENT_UNMAP, 1, 1000 * MiB, 20 * MiB}); // another device's
  const Ranges expected{{30 * MiB, 2 * MiB}, {1000 * MiB, 20 * MiB}, {1060 * MiB, 20 * MiB}};
  REQUIRE(registry.ranges == expected);
}

void no_gap() {
  Torch26 torch;
  torch.segments = {{0, 100, 10}, {0, 200, 10}};
  torch.before_snapshot = [&] { // seen twice; and an address that is reused at another size
    torch.release(0);
    torch.add({0, 100, 30});
  };
  torch.after_snapshot = [&] { // seen by the tracker alone
    torch.release(0);
    torch.add({0, 400, 10});
  };
  Registry registry;
  const auto watch = registry.watch(torch);
  REQUIRE((registry.ranges == Ranges{{100, 30}, {400, 10}}) && registry.calls == 2);
}

void threads() {
  Torch26 torch;
  std::atomic<bool> done{false};
  std::thread churn([&] {
    std::minstd_rand random;
    while (!done) {
      std::this_thread::yield();
      const std::size_t address = 100 * (1 + random() % 8);
      std::lock_guard lock(torch.mutex);
      const auto& all = torch.segments;
      const auto found =
          std::find_if(all.begin(), all.end(), [&](auto& held) { return held.address == address; });
      found == all.end() ? torch.add({0, address, 1 + random() % 99})
                         : torch.release(found - all.begin());
    }
  });
  for (int round = 0; round < 200; ++round) {
    Registry registry; // freed after the watch, and while the other thread runs on
    registry.during_add = [] { std::this_thread::yield(); };
    const auto watch = registry.watch(torch);
    std::lock_guard lock(torch.mutex);
    Ranges held;
    for (const auto& segment : torch.segments) {
      held[segment.address] = segment.total_size;
    }
    REQUIRE(registry.ranges == held);
  }
  done = true;
  churn.join();
}

void no_deadlock() {
  Torch26 torch;
  torch.add({0, 100, 10});
  std::promise<void> locked;
  std::thread other;
  Registry registry;
  registry.during_add = [&] { // needs the allocator's lock while another thread notifies under it
    if (registry.calls == 0) {
      other = std::thread([&] {
        std::lock_guard lock(torch.mutex);
        locked.set_value();
        torch.add({0, 200, 10});
      });
      locked.get_future().wait();
      torch.snapshot();
    }
  };
  const auto watch = registry.watch(torch);
  other.join();
  REQUIRE((registry.ranges == Ranges{{100, 10}, {200, 10}}));
}

void lifetime() {
  Torch26 torch;
  torch.add({0, 100, 10});
  Registry registry;
  auto watch = registry.watch(torch);
  auto moved = std::move(watch);
  torch.add({0, 200, 10});
  REQUIRE(moved.stop().size() == 2);
  torch.release(0);
  REQUIRE(registry.calls == 2);

  Registry stopping; // from inside its own callback
  moved = stopping.watch(torch);
  stopping.during_add = [&] { moved.stop(); };
  torch.add({0, 300, 10});
  torch.add({0, 400, 10});
  REQUIRE(stopping.calls == 2);

  const auto captured = std::make_shared<int>();
  const auto callback = [captured](const ac::Range&) {};
  ac::watch_segments(torch, 0, callback, callback).stop();
  REQUIRE(captured.use_count() == 2);
}

void errors() {
  Torch26 torch;
  Registry registry;
  const auto watch = registry.watch(torch);
  registry.during_add = [] { throw std::runtime_error("cannot register"); };
  torch.add({0, 100, 10});
  torch.release(0);
  REQUIRE(watch.error() && registry.calls == 0);
  torch.is_initialized = false;
  try {
    registry.watch(torch).stop();
    REQUIRE(false);
  } catch (const std::logic_error&) {
  }
}

int main(int, char** argv) {
  const std::map<std::string, void (*)()> cases{
      {"eras", eras},
      {"pages", pages},
      {"no_gap", no_gap},
      {"threads", threads},
      {"no_deadlock", no_deadlock},
      {"lifetime", lifetime},
      {"errors", errors}};
  cases.at(argv[1])();
  std::puts("passed");
}

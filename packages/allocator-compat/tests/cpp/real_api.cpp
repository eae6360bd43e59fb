// Instantiates the whole header against torch's real allocator class.
#include <allocator_compat.h>

std::size_t use_everything(c10::DeviceIndex device) {
  std::size_t total = 0;
  allocator_compat::HistoryOptions options;
  options.max_entries = 1000;
  allocator_compat::record_history(true, options);
  allocator_compat::record_history(false);
  for (const auto& segment : allocator_compat::snapshot(device).segments) {
    total += segment.total_size;
  }
  total += allocator_compat::snapshot().segments.size();
  total += allocator_compat::snapshot(std::nullopt, allocator_compat::PoolId{0, 1}).segments.size();
  const auto count = [&](const allocator_compat::Range& range) { total += range.size_bytes; };
  auto watch = allocator_compat::watch_segments(device, count, count);
  return total + watch.stop().size();
}

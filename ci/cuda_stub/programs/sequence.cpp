// Sends a sequence of operations, from standard input, to torch's allocator, and prints what it
// did as JSON. allocator-compat's tests/sequences.py defines both formats.
#include <iostream>
#include <string>

#include "start.h"

// Stands for a Python stack.
struct Site : c10::GatheredContext {
  explicit Site(long line) : line(line) {}
  const long line;
};
long current_line = 0;

long line_of(const std::shared_ptr<c10::GatheredContext>& context) {
  return context ? static_cast<Site&>(*context).line : 0;
}

std::vector<c10::cuda::CUDAStream> streams;

long number_of(void* stream) {
  const auto is_it = [&](const auto& known) { return known.stream() == stream; };
  return std::find_if(streams.begin(), streams.end(), is_it) - streams.begin();
}

template <class First, class... Rest>
void print_row(const char*& separator, First first, Rest... rest) {
  std::cout << std::exchange(separator, ",") << '[' << first;
  ((std::cout << ',' << rest), ...) << ']';
}

// Before torch 2.13 the allocator takes any private pool for a capture.
void mark_capture(auto& allocator, bool begins) {
  if constexpr (requires { allocator.markCaptureBegin(0); }) {
    begins ? allocator.markCaptureBegin(0) : allocator.markCaptureEnd(0);
  }
}

ac::PoolId pool_of(const auto& entry) {
  if constexpr (requires { entry.mempool_; }) {
    return entry.mempool_;
  }
  return {};
}

// Every stream joins, as those that a model uses would. The mode is relaxed because torch can call
// cudaFree during a capture, which the others forbid.
void begin_capture() {
  cudaEvent_t fork = nullptr;
  C10_CUDA_CHECK(cudaStreamBeginCapture(streams[0], cudaStreamCaptureModeRelaxed));
  mark_capture(*real::get(), true);
  C10_CUDA_CHECK(cudaEventCreateWithFlags(&fork, cudaEventDisableTiming));
  C10_CUDA_CHECK(cudaEventRecord(fork, streams[0]));
  for (const auto& stream : streams) {
    C10_CUDA_CHECK(cudaStreamWaitEvent(stream, fork));
  }
  C10_CUDA_CHECK(cudaEventDestroy(fork));
}

void end_capture() {
  cudaGraph_t graph = nullptr;
  C10_CUDA_CHECK(cudaStreamEndCapture(streams[0], &graph));
  mark_capture(*real::get(), false);
  C10_CUDA_CHECK(cudaGraphDestroy(graph));
}

void follow_input(long& index) {
  std::map<long, c10::DataPtr> blocks;
  ac::PoolId pool;
  bool is_capturing = false;
  std::string verb;
  for (long first, second, third; std::cin >> verb >> first >> second >> third >> current_line;) {
    if (verb == "allocate") {
      const c10::cuda::CUDAStreamGuard guard(streams.at(third));
      try {
        blocks[first] = real::get()->allocate(second);
      } catch (const c10::OutOfMemoryError&) { // the trace has it
      }
    } else if (verb == "free") {
      blocks.erase(first);
    } else if (verb == "use") {
      C10_CUDA_CHECK(cudaMemsetAsync(nullptr, 0, 0, streams.at(second)));
      if (blocks.count(first)) {
        real::recordStream(blocks[first], streams.at(second));
      }
    } else if (verb == "wait") {
      streams.at(first).synchronize();
    } else if (verb == "empty_cache") {
      real::emptyCache();
    } else if (verb == "enter_pool") {
      pool = {first, second};
      real::beginAllocateToPool(0, pool, [](cudaStream_t) { return true; });
      if ((is_capturing = third)) {
        begin_capture();
      }
    } else if (verb == "leave_pool") {
      if (is_capturing) {
        end_capture();
      }
      real::endAllocateToPool(0, pool);
    } else if (verb == "drop_pool") {
      for (long uses = 0; uses < third; ++uses) {
        real::releasePool(0, {first, second});
      }
    } else {
      throw std::invalid_argument("no operation is called " + verb);
    }
    ++index;
  }
  for (auto& [handle, block] : blocks) {
    block.release_context(); // they are live in the last snapshot
  }
}

void print_blocks() {
  const char* separator = "";
  for (const auto& segment : ac::snapshot(0).segments) {
    auto address = segment.address;
    const auto [first, second] = segment.owner_private_pool_id;
    for (const auto& block : segment.blocks) {
      print_row(
          separator,
          segment.address,
          number_of(segment.stream),
          first,
          second,
          segment.is_large,
          segment.is_expandable,
          std::exchange(address, address + block.size),
          block.size,
          block.requested_size,
          block.allocated + block.active,
          line_of(block.context_when_allocated));
    }
  }
}

int main(int, char** arguments) {
  start_cuda();
  while (streams.size() < 4) {
    streams.push_back(c10::cuda::getStreamFromPool()); // the default one cannot be captured
  }
  c10::cuda::setCurrentCUDAStream(streams[0]);
  ac::HistoryOptions options;
  options.context = static_cast<ac::Context>(std::stoi(arguments[1]));
  options.context_recorder = []() -> std::shared_ptr<c10::GatheredContext> {
    return std::make_shared<Site>(current_line);
  };
  ac::record_history(true, options);

  long index = 0;
  const char* separator = "";
  real::attachAllocatorTraceTracker([&](const real::TraceEntry& entry) {
    if (entry.action_ != real::TraceEntry::SNAPSHOT) {
      print_row(
          separator,
          index,
          entry.action_,
          entry.addr_,
          entry.size_,
          number_of(entry.stream_),
          pool_of(entry).first,
          pool_of(entry).second,
          options.context >= ac::Context::alloc ? line_of(entry.context_) : 0);
    }
  });
  std::cout << "{\"events\":[";
  follow_input(index);
  std::cout << "],\"blocks\":[";
  print_blocks();
  const auto stats = real::getDeviceStats(0);
  std::cout << "],\"peak_reserved_bytes\":" << stats.reserved_bytes[0].peak
            << ",\"peak_allocated_bytes\":" << stats.allocated_bytes[0].peak
            << ",\"retries\":" << stats.num_alloc_retries << "}\n";
}

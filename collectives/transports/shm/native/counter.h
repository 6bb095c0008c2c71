// A counter in shared memory that processes can wait on. Zeroed memory is a counter at zero.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

namespace collectives {

// Whatever was written before an `add` is seen by whoever then sees its count, on any CPU: every
// access is at least a release or an acquire. Counts wrap around.
class Counter {
 public:
  using Count = std::uint32_t;

  Count load() const { return value_.load(std::memory_order_acquire); }
  bool reached(Count target) const { return at_least(load(), target); }

  // Sleepers are woken only by the step that they wait for, which is the one that gives `awaited`.
  // This and `sleep_until` each write one word and then read the other, so both are seq_cst.
  void add(Count awaited) {
    if (value_.fetch_add(1, std::memory_order_seq_cst) + 1 == awaited) wake();
  }

  // Wakes any sleepers, after steps that were not said to be awaited.
  void wake() {
    if (sleepers_.load(std::memory_order_seq_cst))
      syscall(SYS_futex, &value_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // For a counter that has one writer and that nobody sleeps on.
  void step() { value_.store(value_.load(std::memory_order_relaxed) + 1, std::memory_order_release); }

  // Whether the target was reached. It may give up early, as when a signal arrives.
  bool sleep_until(Count target, std::chrono::nanoseconds sleep) {
    const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(sleep);
    const timespec limit{static_cast<time_t>(seconds.count()),
                         static_cast<long>((sleep - seconds).count())};
    sleepers_.fetch_add(1, std::memory_order_seq_cst);
    const Count seen = value_.load(std::memory_order_seq_cst);
    if (!at_least(seen, target)) syscall(SYS_futex, &value_, FUTEX_WAIT, seen, &limit, nullptr, 0);
    sleepers_.fetch_sub(1, std::memory_order_relaxed);
    return reached(target);
  }

 private:
  static bool at_least(Count count, Count target) {
    return static_cast<std::int32_t>(count - target) >= 0;
  }

  std::atomic<Count> value_, sleepers_;
  static_assert(std::atomic<Count>::is_always_lock_free, "a lock would not be shared");
};

}  // namespace collectives

// How a rank waits for a counter: it polls, giving way to other threads, and then sleeps.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "counter.h"

namespace collectives {

// Waking a sleeper takes some 100 µs, so polling is worth it. Giving way between polls lets a peer
// run that has no core of its own, but may lose a whole time slice to a busy stranger.
class Waiter {
 public:
  // Whether the target was reached. It may give up before `sleep` is over, as on a signal.
  bool wait(Counter& counter, Counter::Count target, std::chrono::nanoseconds sleep) {
    return poll(counter, target) || counter.sleep_until(target, sleep);
  }

  // As `wait`, for two ranks that meet every few microseconds.
  bool wait_in_lockstep(Counter& counter, Counter::Count target, std::chrono::nanoseconds sleep) {
    const bool selfish = Clock::now() < selfish_until_.load(std::memory_order_relaxed);
    return (selfish && outlasts_a_wake_up(counter, target)) || wait(counter, target, sleep);
  }

  // Whether the target is reached within a short time, for which the thread keeps its core.
  static bool spin(const Counter& counter, Counter::Count target, std::chrono::duration<double> time) {
    if (counter.reached(target)) return true;
    const auto stop = Clock::now() + time;
    do {
      for (int i = 0; i < 8; ++i, relax())
        if (counter.reached(target)) return true;
    } while (Clock::now() < stop);
    return false;
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Microseconds = std::chrono::microseconds;
  static constexpr Microseconds kPolling{500}, kSelfishPolling{5}, kWakeUp{200};
  static constexpr int kSkips = 8;
  // After a yield this long, another thread has run; and after this long, a whole slice is lost.
  static constexpr Microseconds kTurn{4}, kSlice{1000};
  static constexpr int kTurns = 2;  // with more, ranks that all poll only get in each other's way
  static constexpr int kRest = 10;  // times a lost slice, before giving way again

  bool poll(const Counter& counter, Counter::Count target) {
    auto now = Clock::now();
    const bool gives_way = now >= selfish_until_.load(std::memory_order_relaxed);
    const auto stop = now + (gives_way ? kPolling : kSelfishPolling);
    for (int turns = 0; now < stop && turns < kTurns;) {
      for (int i = 0; i < 16; ++i, relax())
        if (counter.reached(target)) return true;
      if (gives_way) sched_yield();
      const auto away = Clock::now() - now;
      now += away;
      turns += away > kTurn;
      if (gives_way && away > kSlice) {
        const auto rest = kRest * std::min<Clock::duration>(away, 10 * kSlice);
        selfish_until_.store(now + rest, std::memory_order_relaxed);
      }
    }
    return counter.reached(target);
  }

  // Two ranks in lockstep that have cores of their own would otherwise take turns to sleep, since
  // each gives up before the other has woken. Where this fails, it is seldom tried.
  bool outlasts_a_wake_up(const Counter& counter, Counter::Count target) {
    if (const int left = skips_.load(std::memory_order_relaxed)) {
      skips_.store(left - 1, std::memory_order_relaxed);
      return false;
    }
    if (spin(counter, target, kWakeUp)) return true;
    skips_.store(kSkips, std::memory_order_relaxed);
    return false;
  }

  static void relax() {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  std::atomic<Clock::time_point> selfish_until_{Clock::time_point{}};
  std::atomic<int> skips_{0};
};

}  // namespace collectives

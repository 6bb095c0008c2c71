#include "threads.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

namespace collectives {
namespace {

#if defined(__linux__)
struct Affinity {
  cpu_set_t cpus;
  Affinity() {
    if (sched_getaffinity(0, sizeof cpus, &cpus) != 0) CPU_ZERO(&cpus);
  }
  std::size_t count() const { return CPU_COUNT(&cpus); }
  void follow(const Affinity& leader) {
    if (CPU_EQUAL(&cpus, &leader.cpus)) return;
    cpus = leader.cpus;
    sched_setaffinity(0, sizeof cpus, &cpus);
  }
};
#else
struct Affinity {
  std::size_t count() const { return 0; }
  void follow(const Affinity&) {}
};
#endif

// Long enough to span the Python between two calls, since waking a thread takes some 60 us.
constexpr std::chrono::microseconds kSpin{500};

template <class Ready>
void spin_until(Ready ready) {
  auto deadline = std::chrono::steady_clock::now() + kSpin;
  while (!ready() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

class Helpers {
 public:
  void run(std::size_t wanted, const std::function<void()>& work) {
    // The helpers serve one caller. Any other would only compete with them for memory bandwidth.
    std::unique_lock<std::mutex> turn(turn_, std::try_to_lock);
    if (!turn) return work();

    std::unique_lock<std::mutex> lock(state_);
    hire(wanted);
    work_ = &work;
    affinity_ = Affinity();
    vacancies_ = wanted;
    lock.unlock();
    for (std::size_t i = 0; i < wanted; ++i) wake_.notify_one();

    attempt(work);

    lock.lock();
    vacancies_ = 0;
    lock.unlock();
    spin_until([&] { return busy_ == 0; });
    lock.lock();
    done_.wait(lock, [&] { return busy_ == 0; });
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  void hire(std::size_t wanted) {
    try {
      for (; hired_ < wanted; ++hired_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // The system has no more threads to give. The work gets done with fewer.
    }
  }

  void attempt(const std::function<void()>& work) {
    try {
      work();
    } catch (...) {
      std::lock_guard<std::mutex> lock(state_);
      failure_ = std::current_exception();
    }
  }

  void serve() {
    Affinity affinity;
    for (;;) {
      spin_until([&] { return vacancies_ > 0; });
      std::unique_lock<std::mutex> lock(state_);
      wake_.wait(lock, [&] { return vacancies_ > 0; });
      --vacancies_;
      ++busy_;
      affinity.follow(affinity_);
      const auto& work = *work_;
      lock.unlock();
      attempt(work);
      lock.lock();
      if (--busy_ == 0) done_.notify_one();
    }
  }

  std::mutex turn_, state_;
  std::condition_variable wake_, done_;
  std::atomic<std::size_t> vacancies_{0}, busy_{0};  // written under state_, spun on without it
  std::size_t hired_ = 0;
  const std::function<void()>* work_ = nullptr;
  Affinity affinity_;
  std::exception_ptr failure_;
};

// Never destroyed: helpers outlive main, and a forked child inherits their locks but not them.
Helpers* helpers = [] {
  pthread_atfork(nullptr, nullptr, [] { helpers = new Helpers; });
  return new Helpers;
}();

std::size_t cpu_quota = SIZE_MAX;

}  // namespace

void set_cpu_quota(std::size_t cpus) { cpu_quota = cpus; }

std::size_t thread_limit() {
  std::size_t limit = Affinity().count();
  if (limit == 0) limit = std::max(1u, std::thread::hardware_concurrency());
  limit = std::min(limit, cpu_quota);
  const char* setting = std::getenv("OMP_NUM_THREADS");
  long asked = setting ? std::strtol(setting, nullptr, 10) : 0;
  return asked > 0 ? std::min<std::size_t>(limit, asked) : limit;
}

void run_on_threads(std::size_t threads, const std::function<void()>& work) {
  if (threads <= 1) return work();
  helpers->run(threads - 1, work);
}

}  // namespace collectives

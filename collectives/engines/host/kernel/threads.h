// The kernel's helper threads.
#pragma once

#include <cstddef>
#include <functional>

namespace collectives {

// The least of the CPUs that the calling thread may use, the quota, and OMP_NUM_THREADS.
// It reads the environment, so call it with the GIL held.
std::size_t thread_limit();

// The CPUs' worth of time that the process is allowed. Call it with the GIL held.
void set_cpu_quota(std::size_t cpus);

// Runs `work` on the caller and on up to `threads - 1` helpers, and returns when all that started
// are done. A helper may never start, so the copies of `work` must share out what there is to do.
void run_on_threads(std::size_t threads, const std::function<void()>& work);

}  // namespace collectives

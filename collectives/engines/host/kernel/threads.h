// The kernel's helper threads.
#pragma once

#include <cstddef>
#include <functional>

namespace collectives {

// The CPUs that the calling thread may use, or OMP_NUM_THREADS if that is fewer.
// It reads the environment, so call it with the GIL held.
std::size_t thread_limit();

// Runs `work` on the caller and on up to `threads - 1` helpers, and returns when all that started
// are done. A helper may never start, so the copies of `work` must share out what there is to do.
void run_on_threads(std::size_t threads, const std::function<void()>& work);

}  // namespace collectives

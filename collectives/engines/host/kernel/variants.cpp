#include "variants.h"

#include <atomic>
#include <cstdint>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace collectives {

extern const Loops baseline, avx2, avx512;

namespace {

std::vector<const Loops*> detect() {
  std::vector<const Loops*> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    found.push_back(&avx512);
  unsigned eax, ebx, ecx, edx;
  if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C))
    found.push_back(&avx2);
#endif
  found.push_back(&baseline);
  return found;
}

std::atomic<const Loops*> current{runnable_variants().front()};

// Large results leave the cache before anyone reads them. But on Skylake's server cores and their
// like, streaming stores measured a quarter slower than prefetched plain ones at every size.
std::size_t default_streaming_traffic() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_is("skylake-avx512") && !__builtin_cpu_is("cascadelake") &&
      !__builtin_cpu_is("cooperlake"))
    return std::size_t{96} << 20;
#endif
  return SIZE_MAX;
}

std::atomic<std::size_t> streaming{default_streaming_traffic()};

}  // namespace

std::size_t streaming_traffic() { return streaming.load(std::memory_order_relaxed); }

void stream_from(std::size_t traffic) { streaming.store(traffic, std::memory_order_relaxed); }

const std::vector<const Loops*>& runnable_variants() {
  static const auto* variants = new std::vector<const Loops*>(detect());
  return *variants;
}

const Loops& current_variant() { return *current.load(std::memory_order_relaxed); }

void use_variant(const std::string& name) {
  for (const Loops* variant : runnable_variants())
    if (name == variant->name) return current.store(variant, std::memory_order_relaxed);
  throw std::invalid_argument("this CPU cannot run the variant " + name);
}

}  // namespace collectives

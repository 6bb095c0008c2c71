// Chooses among the instruction sets that the loops were compiled for.
#pragma once

#include <string>
#include <vector>

#include "loops.h"

namespace collectives {

// Those that this CPU can run, the fastest first.
const std::vector<const Loops*>& runnable_variants();

const Loops& current_variant();

// For tests and benchmarks. Throws std::invalid_argument unless the variant is runnable.
void use_variant(const std::string& name);

// The traffic, in bytes read and written by one call, from which results bypass the cache.
std::size_t streaming_traffic();

// For tests and benchmarks.
void stream_from(std::size_t traffic);

}  // namespace collectives

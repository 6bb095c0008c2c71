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

}  // namespace collectives

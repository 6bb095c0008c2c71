// The inner loops, which exist once for each instruction set.
#pragma once

#include <cstddef>

namespace collectives {

enum class Element { boolean, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64 };
enum class Op { sum, prod, mean, min, max, bit_and, bit_or, bit_xor };

// Read by float means alone. Without weights, every source counts once.
struct Scaling {
  const double* weights = nullptr;
  double divisor = 1;
};

// Dense memory, and how far on from it the memory lies that will be wanted soon.
struct Run {
  char* at;
  std::ptrdiff_t ahead;
};

struct Runs {
  const Run* sources;
  std::size_t source_count;
  const Run* targets;
  std::size_t target_count;
  std::size_t bytes;  // of each
};

// Folds the sources, left to right, into every target. Any alignment goes.
using Fold = void (*)(const Runs& runs, const Scaling& scaling);

struct Loops {
  const char* name;
  // Null where the reduction is not defined for the element type.
  Fold (*fold)(Element, Op, bool weighted);
  Fold copy;  // of one source
  // A copy that bypasses the cache. Other threads see it after `fence`.
  void (*stream)(char* to, const char* from, std::size_t bytes);
  void (*fence)();
};

}  // namespace collectives

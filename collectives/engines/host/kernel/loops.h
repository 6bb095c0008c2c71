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

// Folds `bytes` bytes of each source, left to right, into `result`. Any alignment goes.
using Fold = void (*)(const char* const* sources, std::size_t count, char* result,
                      std::size_t bytes, const Scaling& scaling);

struct Loops {
  const char* name;
  // Null where the reduction is not defined for the element type.
  Fold (*fold)(Element, Op, bool weighted);
  // A copy that bypasses the cache. Other threads see it after `fence`.
  void (*stream)(char* to, const char* from, std::size_t bytes);
  void (*fence)();
};

}  // namespace collectives

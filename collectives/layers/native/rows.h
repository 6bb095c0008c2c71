// The fused sum, residual and RMSNorm of some rows, which exists once for each instruction set.
#pragma once

#include <cstddef>

#include "loops.h"

namespace collectives {

// Dense rows of floats. Any alignment goes.
struct Matrix {
  char* at;
  Element element;
};

// What one receiver adds to the sum and scales it by, and where its results go.
struct Receiver {
  Matrix residual;  // `at` is null if there is none
  Matrix scale;     // one row
  Matrix normed, new_residual;
};

// All elements are f64, or none is.
struct Norm {
  const Matrix* terms;
  std::size_t term_count;
  const Receiver* receivers;
  std::size_t receiver_count;
  std::size_t width;
  double eps;
};

// The squares of a row are summed in this many lanes, and the lanes by halves. That order is the
// same for every instruction set, and in NumPy, so all give the same bits.
constexpr std::size_t kLanes = 32;

// `scratch` is 64-byte aligned, with room for two rows of doubles padded to whole lanes.
using NormRows = void(const Norm& norm, std::size_t begin, std::size_t end, char* scratch);

}  // namespace collectives

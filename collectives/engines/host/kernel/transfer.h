// Runs transfers: equal boxes of strided sources, folded if there are several, into targets.
#pragma once

#include <cstddef>
#include <vector>

#include "loops.h"

namespace collectives {

constexpr std::size_t kMaxDims = 64;  // NumPy's limit

class Batch {
 public:
  struct Shape {
    std::size_t itemsize, sources, targets;
    Fold fold;  // null for a copy of the one source
    Scaling scaling;
  };

  // Adds a transfer. `origins` has the first element of each source's box, then each target's;
  // `strides` has, in the same order, one stride in bytes for each of the `extents`.
  void add(const Shape& shape, const std::vector<std::size_t>& extents,
           const std::vector<char*>& origins, const std::vector<std::ptrdiff_t>& strides);

  // Ends a group of transfers: those added since the last call, which cut the same arrays.
  void end_group();

  // The bytes read plus the bytes written.
  std::size_t traffic() const { return traffic_; }

  // A target may be the very memory of a source of its own transfer, and may overlap nothing else.
  void run(const Loops& loops, std::size_t threads) const;

 private:
  struct Transfer : Shape {
    std::size_t elements, dims;
    std::size_t extents, origins, strides;  // positions in the lists below
  };
  struct Task {
    std::size_t first, last;  // transfers
    std::size_t part, parts;  // of each, in row-major order
  };
  class Worker;

  std::vector<Transfer> transfers_;
  std::vector<Task> tasks_;
  std::vector<std::size_t> extents_;
  std::vector<char*> origins_;
  std::vector<std::ptrdiff_t> strides_;  // for each transfer: by dim, then by operand
  std::size_t traffic_ = 0, grouped_ = 0;
};

}  // namespace collectives

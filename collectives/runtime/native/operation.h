// One leaf of a collective on dense arrays, fitted to their shapes. It knows nothing of Python.
//
// The rules are those of core/rules.py, or stricter. What does not fit is left to Python, which
// says why.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "loops.h"

namespace collectives {

using Length = std::int64_t;

struct Shape {
  static constexpr std::size_t kMostDims = 8;
  std::size_t dims = 0;
  Length lengths[kMostDims];

  // Whether no length is negative, and no product of them can overflow. A peer's may be anything.
  bool sane() const;
  // The product of the lengths from dim `first` on.
  std::size_t elements(std::size_t first = 0) const;
  bool operator==(const Shape& other) const;
};

// A row-major array.
struct Dense {
  char* at = nullptr;
  Shape shape;
};

// The sources that one result is made of.
struct Senders {
  std::size_t first, count;
};

// What a plan fixes about a leaf, whatever its shapes. A dim is -1 where there is none.
struct Rule {
  std::size_t itemsize;
  int split_dim, concat_dim;
  bool stack;
  Fold fold;  // null for a move
};

class Operation {
 public:
  // `sizes` has a row of `members` shares for each source, or is null for the default shares.
  Operation(const Rule& rule, std::size_t members, const Dense* sources, std::size_t count,
            const Length* sizes)
      : rule_(rule), members_(members), count_(count), sources_(sources), sizes_(sizes) {}

  // Whether the shapes and sizes fit together. The other methods count on it.
  bool fits() const;
  Shape result(Senders senders, std::size_t receiver) const;
  // The length along `concat_dim` of what a source gives a receiver.
  Length joined_length(std::size_t source, std::size_t receiver) const;
  // Writes the receiver's result to each target. A target may be a source of the same reduction.
  void run(Senders senders, std::size_t receiver, const Dense* targets, std::size_t count) const;

 private:
  Length share(std::size_t source, std::size_t receiver) const;
  Length share_start(std::size_t source, std::size_t receiver) const;
  Shape piece(std::size_t source, std::size_t receiver) const;
  void transfer(Senders senders, std::size_t receiver, const Dense* targets, std::size_t count,
                Length start) const;

  const Rule& rule_;
  std::size_t members_, count_;
  const Dense* sources_;
  const Length* sizes_;
};

}  // namespace collectives

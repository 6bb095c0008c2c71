// The rounds of a fold between two ranks, in chunks too small for Python to drive.
#pragma once

#include <algorithm>
#include <cfenv>
#include <cstddef>
#include <cstdint>

#include "loops.h"

namespace collectives {

// Rounds to nearest and keeps subnormals for a scope, whatever a framework has set on the thread.
class DefaultFloats {
 public:
  DefaultFloats() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloats() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

// Each rank sends `sent`, and folds what comes with `term` into `result`. Either may be empty.
struct PairFold {
  static constexpr std::size_t kChunk = 64 << 10;  // of a slot: all in flight stays in the L2 cache

  struct Span {
    char* at;
    std::size_t bytes;

    std::size_t within(std::size_t start, std::size_t most) const {
      return start < bytes ? std::min(most, bytes - start) : 0;
    }
  };

  const Loops& loops;
  Fold fold;
  std::size_t rank;
  char* slots[2][2];  // by the parity of the round, then by rank
  Span sent, term;
  char* result;

  // Before the barrier of the first round.
  void begin(std::uint64_t round) const { send(0, kChunk, slots[round & 1][rank]); }

  // After the barrier of the round that carried the chunk at `start`: folds it, and meanwhile
  // fills the next round's slot, so that the loads of the one hide behind those of the other.
  void advance(std::uint64_t round, std::size_t start) const {
    for (std::size_t offset = 0; offset < kChunk; offset += kBlock) {
      if (const std::size_t bytes = term.within(start + offset, kBlock)) {
        Run sources[2];
        sources[rank] = {term.at + start + offset, kAhead};
        sources[1 - rank] = {slots[round & 1][1 - rank] + offset, kAhead};
        const Run target{result + start + offset, kAhead};
        fold({sources, 2, &target, 1, bytes}, {nullptr, 2});
      }
      send(start + kChunk + offset, kBlock, slots[~round & 1][rank] + offset);
    }
  }

 private:
  static constexpr std::size_t kBlock = 1024;
  static constexpr std::ptrdiff_t kAhead = 2048;

  void send(std::size_t start, std::size_t most, char* to) const {
    if (const std::size_t bytes = sent.within(start, most)) {
      const Run source{sent.at + start, kAhead}, target{to, 0};
      loops.copy({&source, 1, &target, 1, bytes}, {});
    }
  }
};

}  // namespace collectives

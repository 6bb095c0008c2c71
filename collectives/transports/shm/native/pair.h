// The rounds of a fold between two ranks, in chunks too small for Python to drive.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "arithmetic.h"
#include "loops.h"

namespace collectives {

// Each rank sends `sent`, and folds what comes with `term` into `result`. Either may be empty.
//
// The ranks swap two slots at every barrier, and a rank writes its next chunk over the one that it
// has just folded. A cache line then changes owner once a round and is never shared, which between
// cores with no cache in common is four times as fast as a slot for each writer.
struct PairFold {
  static constexpr std::size_t kChunk = 128 << 10;  // all in flight stays in the L2 cache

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
  char* slots[2];  // by rank, of the first round
  Span sent, term;
  char* result;

  // Runs the rounds from `round` on that `longest` bytes take, and returns the next one.
  // `meet(round)` returns when both ranks have come to it.
  //
  // The next round may fill its slot at once. If that is one of these two, the number of rounds
  // was even, so each rank has ended up with its own.
  template <class Meet>
  std::uint64_t run(std::uint64_t round, std::size_t longest, Meet meet) const {
    const StandardArithmetic arithmetic;
    std::size_t held = rank;
    send(0, kChunk, slots[held]);
    for (std::size_t start = 0; start < longest; start += kChunk) {
      meet(round++);
      held = 1 - held;
      for (std::size_t offset = 0; offset < kChunk; offset += kBlock) {
        take(start + offset, slots[held] + offset);
        send(start + kChunk + offset, kBlock, slots[held] + offset);
      }
    }
    return round;
  }

 private:
  static constexpr std::size_t kBlock = 2048;
  static constexpr std::ptrdiff_t kAhead = 1024;

  void take(std::size_t start, char* from) const {
    if (const std::size_t bytes = term.within(start, kBlock)) {
      Run sources[2];
      sources[rank] = {term.at + start, kAhead};
      sources[1 - rank] = {from, kAhead};
      const Run target{result + start, kAhead};
      fold({sources, 2, &target, 1, bytes}, {nullptr, 2});
    }
  }

  void send(std::size_t start, std::size_t most, char* to) const {
    if (const std::size_t bytes = sent.within(start, most)) {
      const Run source{sent.at + start, kAhead}, target{to, 0};
      loops.copy({&source, 1, &target, 1, bytes}, {});
    }
  }
};

}  // namespace collectives

// Where the ranks of a group meet, once in each round.
#pragma once

#include <cstdint>

#include "counter.h"

namespace collectives {

// One rank's view. Rounds count from 0.
struct Barrier {
  Counter& alarm;     // the ranks that have failed
  Counter& arrivals;  // of all ranks, in all rounds
  Counter& rounds;    // that this rank has come to, so that the absent can be named
  std::uint64_t size;

  // What `arrivals` reads when all have come to this round.
  Counter::Count full(std::uint64_t round) const { return (round + 1) * size; }

  // A rank stays away once the alarm has been raised.
  bool arrive(std::uint64_t round) const {
    if (alarm.load()) return false;
    arrivals.add(full(round));
    rounds.step();
    return true;
  }
};

}  // namespace collectives

// One direction of the messages between two ranks: a ring of boxes, with a counter at each end.
#pragma once

#include <cstdint>

#include "counter.h"

namespace collectives {

// One end's view. The sender fills boxes in turn, and the receiver empties them in that order.
struct Ring {
  Counter& ours;    // the boxes that this end is done with
  Counter& theirs;  // and the other end
  std::uint64_t head_start;  // how far this end may be ahead: all the boxes if it sends, else none
  std::uint64_t turn = 0;

  // What `theirs` must reach before the box `ahead` of the next is this end's to use.
  Counter::Count needed(std::uint64_t ahead) const { return turn + ahead + 1 - head_start; }

  void advance() { ours.add(++turn); }

  // Leaves a sleeping peer asleep, until `ours.wake()`. With more ranks than cores, waking it for
  // every box would have the two take turns box by box.
  void advance_quietly() { ours.add(turn++); }
};

}  // namespace collectives

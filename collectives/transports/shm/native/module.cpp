// The counters of a shared segment, for Python. Deadlines, signals and dead peers are its business.
#include <nanobind/nanobind.h>

#include <poll.h>

#include <cstring>
#include <memory>
#include <optional>
#include <stdexcept>

#include "barrier.h"
#include "counter.h"
#include "interpreter.h"
#include "mailboxes.h"
#include "pair.h"
#include "variants.h"
#include "waiter.h"

namespace nb = nanobind;

namespace collectives {
namespace {

using std::size_t;
using std::uint64_t;

constexpr size_t kStride = 128;  // a pair of cache lines, which are fetched together
constexpr std::chrono::milliseconds kSleep{20};
constexpr std::chrono::microseconds kWithGil{3};
// The first counters: of ranks that have failed, of arrivals at barriers, and each rank's rounds.
constexpr size_t kAlarm = 0, kArrivals = 1, kRounds = 2;

Waiter waiter;  // what it learns of the machine holds for all groups

void require(bool holds, const char* complaint) {
  if (!holds) throw std::invalid_argument(complaint);
}

PairFold::Span span(const Py_buffer& view) {
  require(PyBuffer_IsContiguous(&view, 'C'), "an array is not dense");
  return {static_cast<char*>(view.buf), static_cast<size_t>(view.len)};
}

nb::list list_of(nb::handle memory) {
  nb::list list;
  list.append(memory);
  return list;
}

// Python counts without a limit, so targets are cut down to the width of a counter here.
class Counters {
 public:
  Counters(nb::handle memory, size_t count, size_t rank, size_t size)
      : memory_(list_of(memory), true), count_(count), rank_(rank), size_(size) {
    const auto [start, bytes] = span(memory_[0]);
    require(rank < size && kRounds + size <= count && count <= bytes / kStride &&
                reinterpret_cast<std::uintptr_t>(start) % alignof(Counter) == 0,
            "the memory cannot hold these counters");
  }

  Counter::Count load(size_t index) const { return at(index).load(); }
  bool reached(size_t index, uint64_t target) const { return at(index).reached(target); }
  void add(size_t index, uint64_t awaited) const { at(index).add(awaited); }

  bool wait(size_t index, uint64_t target) const {
    Counter& counter = at(index);
    if (counter.reached(target)) return true;
    WithoutGil released;
    return waiter.wait(counter, target, kSleep);
  }

  // As `PairFold::run`. `wait_for(round)` is called when a barrier takes over a moment.
  uint64_t swap_and_fold(uint64_t round, size_t longest, unsigned element, unsigned op,
                         const nb::list& slots, const nb::list& sent_and_term, nb::handle result,
                         nb::handle wait_for) const {
    const Buffers shared(slots, true), given(sent_and_term, false), taken(list_of(result), true);
    require(size_ == 2 && shared.size() == 2 && given.size() == 2, "this is for two ranks");
    require(element <= unsigned(Element::f64) && op <= unsigned(Op::bit_xor), "no such fold");
    const auto first = span(shared[0]), second = span(shared[1]), folded = span(taken[0]);
    require(std::min(first.bytes, second.bytes) >= PairFold::kChunk, "a slot is too small");
    const Loops& loops = current_variant();
    const PairFold pair{loops,
                        loops.fold(Element(element), Op(op), false),
                        rank_,
                        {first.at, second.at},
                        span(given[0]),
                        span(given[1]),
                        folded.at};
    require(pair.fold && pair.term.bytes == folded.bytes, "the arrays do not fit the fold");

    const Barrier both = barrier();
    std::optional<WithoutGil> released(std::in_place);
    return pair.run(round, longest, [&](uint64_t each) {
      if (both.arrive(each) && waiter.wait_in_lockstep(both.arrivals, both.full(each), kSleep))
        return;
      released.reset();
      wait_for(each);
      released.emplace();
    });
  }

  Counter& at(size_t index) const {
    if (index >= count_) throw std::out_of_range("there is no such counter");
    return *reinterpret_cast<Counter*>(static_cast<char*>(memory_[0].buf) + index * kStride);
  }

  Barrier barrier() const { return {at(kAlarm), at(kArrivals), at(kRounds + rank_), size_}; }
  size_t rank() const { return rank_; }

 private:
  Buffers memory_;
  size_t count_, rank_, size_;
};

// `Link.frame` and `Link.share`: a rank fills its slot, and meets the others at a barrier.
class Rounds {
 public:
  // `slots` has two lists, with a slot for each rank. `finish(timeout)` waits for a barrier that
  // takes over a moment, and returns that round's slots.
  Rounds(nb::object counters, const nb::list& slots, nb::object finish)
      : owner_(counters), counters_(nb::cast<const Counters&>(counters)), finish_(finish),
        slots_{nb::cast<nb::list>(slots[0]), nb::cast<nb::list>(slots[1])} {}

  nb::object frame() const { return owner_.is_none() ? owner_ : slots_[next & 1][counters_.rank()]; }

  nb::object share(size_t, nb::handle timeout) {
    const auto wait = [](Counter& arrivals, Counter::Count full) { return waiter.wait(arrivals, full, kSleep); };
    nb::object slots = meet(wait);
    return slots.is_none() ? finish_(timeout) : slots;
  }

  nb::object start_share(size_t, double seconds) {
    return meet([&](Counter& arrivals, Counter::Count full) {
      return Waiter::spin(arrivals, full, std::chrono::duration<double>(seconds));
    });
  }

  void close() { owner_ = slots_[0] = slots_[1] = nb::none(); }

  uint64_t next = 0;  // the number of the next round

 private:
  template <class Wait>
  nb::object meet(Wait wait) {
    // Copies, since another thread may close this while the GIL is released.
    const nb::object mapped = owner_, slots = slots_[next & 1];
    const uint64_t round = next++;
    if (mapped.is_none()) return nb::none();
    const Barrier barrier = counters_.barrier();
    if (!barrier.arrive(round)) return nb::none();
    // Letting go of the GIL costs more than the wait for a peer that is in step.
    if (Waiter::spin(barrier.arrivals, barrier.full(round), kWithGil)) return slots;
    bool met;
    {
      WithoutGil released;
      met = wait(barrier.arrivals, barrier.full(round));
    }
    return met ? slots : nb::none();
  }

  nb::object owner_;
  const Counters& counters_;
  nb::object finish_, slots_[2];
};

// This rank's end of the rings to all its peers, or of those from them.
class Mailboxes {
 public:
  // For each peer, `rings` has its boxes, the indices of our counter, of its counter and of its
  // count of closes, and a socket that hangs up when it dies. For this rank it has None.
  Mailboxes(nb::object counters, const nb::list& rings, bool sending) : sending_(sending) {
    for (nb::handle ring : rings) {
      auto& peer = peers_.emplace_back();
      if (!ring.is_none()) peer = std::make_shared<Peer>(counters, ring, sending);
    }
  }

  // The box `ahead` of the next, if it is ready within microseconds, or with `wait` in a moment.
  //
  // With `wait`, a sender also gets None once the group has failed or the peer has gone, since its
  // message would seem to have been sent.
  nb::object next_box(nb::handle rank, size_t ahead, bool wait) {
    const std::shared_ptr<Peer> peer = find(rank);
    if (!peer) return nb::none();
    Ring& ring = peer->ring;
    const Counter::Count needed = ring.needed(ahead);
    if (!Waiter::spin(ring.theirs, needed, wait ? kWithGil : kMidMessage) && wait) {
      WithoutGil released;
      waiter.wait(ring.theirs, needed, kSleep);
    }
    const bool ready = !peers_.empty() && ring.theirs.reached(ring.needed(ahead));
    if (!ready || (wait && sending_ && gone(*peer))) return nb::none();
    return peer->boxes[(ring.turn + ahead) % peer->boxes.size()];
  }

  // Sends or receives an array from byte `done` on, for a moment. Returns how far it got.
  size_t transfer(nb::handle rank, nb::handle array, size_t done) {
    const std::shared_ptr<Peer> peer = find(rank);
    if (!peer || (sending_ && gone(*peer))) return done;
    const Buffers given(list_of(array), !sending_);
    const auto [at, bytes] = span(given[0]);
    Ring& ring = peer->ring;
    WithoutGil released;
    for (const size_t stop = std::min(bytes, done + kBytesAtOnce); done < stop;) {
      if (!ring.theirs.reached(ring.needed(0))) ring.ours.wake();
      if (!waiter.wait(ring.theirs, ring.needed(0), kSleep)) break;
      const auto box = span(peer->memory[ring.turn % peer->memory.size()]);
      const size_t length = std::min(box.bytes, bytes - done);
      std::memcpy(sending_ ? box.at : at + done, sending_ ? at + done : box.at, length);
      done += length;
      ring.advance_quietly();
    }
    ring.ours.wake();
    return done;
  }

  void advance(size_t rank, size_t count) {
    if (rank >= peers_.size() || !peers_[rank]) return;  // closed meanwhile
    while (count--) peers_[rank]->ring.advance();
  }

  void close() { peers_.clear(); }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr size_t kBytesAtOnce = 16 << 20;  // between which Python handles signals
  static constexpr std::chrono::microseconds kMidMessage{20}, kBetweenPolls{100};

  // Shared, since another thread may close the mailboxes while one waits without the GIL.
  struct Peer {
    Peer(nb::object counters, nb::handle fields, bool sending)
        : owner(counters),
          boxes(nb::cast<nb::list>(fields[0])),
          memory(boxes, true),
          ring{counter(fields[1]), counter(fields[2]), sending ? boxes.size() : 0},
          closes(counter(fields[3])),
          alarm(counter(nb::int_(kAlarm))),
          socket(nb::cast<int>(fields[4])) {}
    Counter& counter(nb::handle index) const {
      return nb::cast<const Counters&>(owner).at(nb::cast<size_t>(index));
    }

    nb::object owner;
    nb::list boxes;
    Buffers memory;
    Ring ring;
    Counter &closes, &alarm;
    int socket;
    Clock::time_point seen_alive;
  };

  std::shared_ptr<Peer> find(nb::handle rank) const {
    size_t index;
    return nb::try_cast(rank, index) && index < peers_.size() ? peers_[index] : nullptr;
  }

  // A system call for every small message would double its cost, and a peer may die just after one.
  static bool gone(Peer& peer) {
    if (peer.alarm.load() || peer.closes.load()) return true;
    const auto now = Clock::now();
    if (now < peer.seen_alive + kBetweenPolls) return false;
    pollfd hung_up{peer.socket, 0, 0};
    if (poll(&hung_up, 1, 0) > 0) return true;
    peer.seen_alive = now;
    return false;
  }

  bool sending_;
  std::vector<std::shared_ptr<Peer>> peers_;
};

}  // namespace
}  // namespace collectives

NB_MODULE(_collectives_shm, m) {
  using collectives::Counters;
  using collectives::Mailboxes;
  using collectives::Rounds;
  nb::set_leak_warnings(false);  // a group may be open at exit

  m.attr("STRIDE") = collectives::kStride;
  m.attr("ALARM") = collectives::kAlarm;
  m.attr("ARRIVALS") = collectives::kArrivals;
  m.attr("ROUNDS") = collectives::kRounds;
  nb::class_<Counters>(m, "Counters")
      .def(nb::init<nb::handle, size_t, size_t, size_t>())
      .def("load", &Counters::load)
      .def("reached", &Counters::reached)
      .def("add", &Counters::add)
      .def("wait", &Counters::wait)
      .def("swap_and_fold", &Counters::swap_and_fold);
  nb::class_<Rounds>(m, "Rounds")
      .def(nb::init<nb::object, nb::list, nb::object>())
      .def_rw("next", &Rounds::next)
      .def("frame", &Rounds::frame)
      .def("share", &Rounds::share, nb::arg(), nb::arg().none())
      .def("start_share", &Rounds::start_share)
      .def("close", &Rounds::close);
  nb::class_<Mailboxes>(m, "Mailboxes")
      .def(nb::init<nb::object, nb::list, bool>())
      .def("next_box", &Mailboxes::next_box)
      .def("transfer", &Mailboxes::transfer)
      .def("advance", &Mailboxes::advance)
      .def("close", &Mailboxes::close);
}

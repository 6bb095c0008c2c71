// The counters of a shared segment, for Python. Deadlines, signals and dead peers are its business.
#include <nanobind/nanobind.h>

#include <optional>
#include <stdexcept>

#include "barrier.h"
#include "counter.h"
#include "interpreter.h"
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

  // Comes to the barrier of a round, and waits there for a moment.
  bool meet(uint64_t round) const {
    return barrier().arrive(round) && wait(kArrivals, barrier().full(round));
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
      if (both.arrive(each) && waiter.wait(both.arrivals, both.full(each), kSleep)) return;
      released.reset();
      wait_for(each);
      released.emplace();
    });
  }

 private:
  Barrier barrier() const { return {at(kAlarm), at(kArrivals), at(kRounds + rank_), size_}; }

  Counter& at(size_t index) const {
    if (index >= count_) throw std::out_of_range("there is no such counter");
    return *reinterpret_cast<Counter*>(static_cast<char*>(memory_[0].buf) + index * kStride);
  }

  Buffers memory_;
  size_t count_, rank_, size_;
};

}  // namespace
}  // namespace collectives

NB_MODULE(_collectives_shm, m) {
  using collectives::Counters;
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
      .def("meet", &Counters::meet)
      .def("swap_and_fold", &Counters::swap_and_fold);
}

// The counters of a shared segment, for Python. Deadlines, signals and dead peers are its business.
#include <nanobind/nanobind.h>

#include <stdexcept>

#include "counter.h"
#include "interpreter.h"

namespace nb = nanobind;

namespace collectives {
namespace {

using std::size_t;
using std::uint64_t;

constexpr size_t kStride = 128;  // a pair of cache lines, which are fetched together
constexpr std::chrono::milliseconds kSleep{20};

nb::list list_of(nb::handle memory) {
  nb::list list;
  list.append(memory);
  return list;
}

// Python counts without a limit, so targets are cut down to the width of a counter here.
class Counters {
 public:
  Counters(nb::handle memory, size_t count, size_t spin_microseconds)
      : memory_(list_of(memory), true), count_(count), spin_(spin_microseconds) {
    const Py_buffer& view = memory_[0];
    if (!PyBuffer_IsContiguous(&view, 'C') || count > static_cast<size_t>(view.len) / kStride ||
        reinterpret_cast<std::uintptr_t>(view.buf) % alignof(Counter))
      throw std::invalid_argument("the memory cannot hold these counters");
  }

  Counter::Count load(size_t index) const { return at(index).load(); }
  bool reached(size_t index, uint64_t target) const { return at(index).reached(target); }
  void add(size_t index, uint64_t awaited) const { at(index).add(awaited); }

  bool wait(size_t index, uint64_t target) const {
    Counter& counter = at(index);
    if (counter.reached(target)) return true;
    WithoutGil released;
    return counter.wait(target, spin_, kSleep);
  }

  // Arrives at the barrier `all`, notes that in `own`, and waits; unless the alarm has been raised.
  bool meet(size_t alarm, size_t all, size_t own, uint64_t target) const {
    if (at(alarm).load()) return false;
    at(all).add(target);
    at(own).step();
    return wait(all, target);
  }

 private:
  Counter& at(size_t index) const {
    if (index >= count_) throw std::out_of_range("there is no such counter");
    return *reinterpret_cast<Counter*>(static_cast<char*>(memory_[0].buf) + index * kStride);
  }

  Buffers memory_;
  size_t count_;
  std::chrono::microseconds spin_;
};

}  // namespace
}  // namespace collectives

NB_MODULE(_collectives_shm, m) {
  using collectives::Counters;
  nb::set_leak_warnings(false);  // a group may be open at exit

  m.attr("STRIDE") = collectives::kStride;
  nb::class_<Counters>(m, "Counters")
      .def(nb::init<nb::handle, size_t, size_t>())
      .def("load", &Counters::load)
      .def("reached", &Counters::reached)
      .def("add", &Counters::add)
      .def("wait", &Counters::wait)
      .def("meet", &Counters::meet);
}

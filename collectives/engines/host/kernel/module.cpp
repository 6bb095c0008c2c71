// The Python face of the kernel. Every index and shape is checked here, before any memory is used.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <iterator>
#include <optional>
#include <stdexcept>

#include "interpreter.h"
#include "narrow.h"
#include "threads.h"
#include "transfer.h"
#include "variants.h"

namespace nb = nanobind;

namespace collectives {
namespace {

using std::size_t;
using Extents = std::vector<size_t>;
using Box = std::vector<std::pair<size_t, size_t>>;               // start and stop in each dim
using Piece = std::pair<size_t, Box>;                             // of which array
using Route = std::pair<std::vector<Piece>, std::vector<Piece>>;  // sources and targets

// Traffic, in bytes read and written, that pays for one more thread and for releasing the GIL.
constexpr size_t kTrafficPerThread = 1 << 20;
constexpr size_t kTrafficWithoutGil = 64 << 10;

void require(bool holds, const char* complaint) {
  if (!holds) throw std::invalid_argument(complaint);
}

size_t size_of(Element element) {
  constexpr size_t sizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};
  return sizes[static_cast<size_t>(element)];
}

// The extents that are not 1. Boxes that agree in these hold their elements in the same order.
Extents squeezed(const Box& box) {
  Extents extents;
  for (auto [start, stop] : box)
    if (stop - start != 1) extents.push_back(stop - start);
  return extents;
}

// Where the pieces of one leaf go. Made once for a signature, and run on many arrays.
class Exchange {
 public:
  Exchange(size_t itemsize, std::optional<std::pair<Element, Op>> fold,
           std::vector<Extents> sources, std::vector<Extents> targets, std::vector<Route> routes)
      : itemsize_(itemsize),
        fold_(fold),
        sources_(std::move(sources)),
        targets_(std::move(targets)),
        routes_(std::move(routes)) {
    require(itemsize && itemsize <= 16 && !(itemsize & (itemsize - 1)), "unsupported item size");
    require(!fold || itemsize % size_of(fold->first) == 0, "items do not hold whole elements");
    for (const auto& [from, to] : routes_) {
      require(!from.empty() && !to.empty(), "a transfer needs a source and a target");
      require(fold || from.size() == 1, "several sources need a fold");
      extents_.push_back(squeezed(from[0].second));
      for (const Piece& piece : from) check(piece, sources_);
      for (const Piece& piece : to) check(piece, targets_);
    }
  }

 private:
  friend class Binder;

  void check(const Piece& piece, const std::vector<Extents>& shapes) const {
    const auto& [array, box] = piece;
    require(array < shapes.size() && box.size() == shapes[array].size() && box.size() <= kMaxDims,
            "a piece does not match its array");
    for (size_t dim = 0; dim < box.size(); ++dim)
      require(box[dim].first < box[dim].second && box[dim].second <= shapes[array][dim],
              "a piece is empty, or lies outside its array");
    require(squeezed(box) == extents_.back(), "the pieces of a transfer differ in shape");
  }

  size_t itemsize_;
  std::optional<std::pair<Element, Op>> fold_;
  std::vector<Extents> sources_, targets_;
  std::vector<Route> routes_;
  std::vector<Extents> extents_;  // of each route
};

// Lays one exchange after another over the arrays of a call.
class Binder {
 public:
  Binder(const nb::list& sources, const nb::list& targets, const Loops& loops,
         const std::vector<double>& weights, double divisor)
      : sources_(sources, false),
        targets_(targets, true),
        loops_(loops),
        weights_(weights),
        divisor_(divisor) {
    std::copy_if(weights.begin(), weights.end(), std::back_inserter(counted_),
                 [](double weight) { return weight != 0; });
    origins_.reserve(16);
    strides_.reserve(64);
    require(weights.empty() || !counted_.empty(), "all weights are zero");
  }

  void bind(const Exchange& exchange, Batch& batch) {
    const Py_buffer* sources = take(sources_, next_source_, exchange.sources_, exchange.itemsize_);
    const Py_buffer* targets = take(targets_, next_target_, exchange.targets_, exchange.itemsize_);
    const bool weighted = !weights_.empty() && exchange.fold_ && exchange.fold_->second == Op::mean;
    Fold fold = nullptr;
    if (exchange.fold_) {
      fold = loops_.fold(exchange.fold_->first, exchange.fold_->second, weighted);
      require(fold, "the kernel has no such fold");
    }
    for (size_t k = 0; k < exchange.routes_.size(); ++k) {
      const auto& [from, to] = exchange.routes_[k];
      require(!weighted || weights_.size() == from.size(), "each source needs a weight");
      origins_.clear();
      strides_.clear();
      // A source of weight zero is not read, so that a NaN in it does no harm.
      for (size_t i = 0; i < from.size(); ++i)
        if (!weighted || weights_[i] != 0) locate(sources[from[i].first], from[i].second);
      const size_t count = origins_.size();
      for (const auto& [array, box] : to) locate(targets[array], box);
      Scaling scaling{counted_.data(), weighted ? divisor_ : static_cast<double>(count)};
      batch.add({exchange.itemsize_, count, to.size(), fold, scaling}, exchange.extents_[k],
                origins_, strides_);
    }
    batch.end_group();
  }

  bool used_all() const {
    return next_source_ == sources_.size() && next_target_ == targets_.size();
  }

 private:
  static const Py_buffer* take(const Buffers& buffers, size_t& next,
                               const std::vector<Extents>& shapes, size_t itemsize) {
    require(next + shapes.size() <= buffers.size(), "too few arrays");
    const size_t first = next;
    for (const Extents& shape : shapes) {
      const Py_buffer& view = buffers[next++];
      require(static_cast<size_t>(view.itemsize) == itemsize &&
                  static_cast<size_t>(view.ndim) == shape.size() &&
                  std::equal(shape.begin(), shape.end(), view.shape) &&
                  (shape.empty() || view.strides),
              "an array is not of the shape and dtype that its backend described");
    }
    return shapes.empty() ? nullptr : &buffers[first];
  }

  void locate(const Py_buffer& view, const Box& box) {
    char* origin = static_cast<char*>(view.buf);
    for (size_t dim = 0; dim < box.size(); ++dim) {
      origin += static_cast<std::ptrdiff_t>(box[dim].first) * view.strides[dim];
      if (box[dim].second - box[dim].first != 1) strides_.push_back(view.strides[dim]);
    }
    origins_.push_back(origin);
  }

  Buffers sources_, targets_;
  const Loops& loops_;
  const std::vector<double>& weights_;
  std::vector<double> counted_;
  double divisor_;
  size_t next_source_ = 0, next_target_ = 0;
  std::vector<char*> origins_;
  std::vector<std::ptrdiff_t> strides_;
};

void run(const nb::list& exchanges, const nb::list& sources, const nb::list& targets,
         const std::vector<double>& weights, double divisor) {
  const Loops& loops = current_variant();
  Binder binder(sources, targets, loops, weights, divisor);
  Batch batch;
  for (nb::handle exchange : exchanges) binder.bind(nb::cast<const Exchange&>(exchange), batch);
  require(binder.used_all(), "too many arrays");

  if (batch.traffic() < kTrafficWithoutGil) return batch.run(loops, 1);
  size_t threads = batch.traffic() / kTrafficPerThread;
  if (threads > 1) threads = std::min(threads, thread_limit());
  WithoutGil released;
  batch.run(loops, threads);
}

// Casts one float32 array into a dense bfloat16 one that is apart from it. Returns false, and
// writes nothing, unless the source is dense or a matrix with dense rows.
bool narrow(const nb::list& source, const nb::list& target) {
  const Buffers sources(source, false), targets(target, true);
  require(sources.size() == 1 && targets.size() == 1, "a cast takes one array a side");
  const Py_buffer &from = sources[0], &to = targets[0];
  require(from.itemsize == 4 && to.itemsize == 2 && from.len == 2 * to.len, "the arrays differ");
  const bool dense = PyBuffer_IsContiguous(&from, 'C');
  if (!PyBuffer_IsContiguous(&to, 'C') || !(dense || (from.ndim == 2 && from.strides[1] == 4)))
    return false;
  if (to.len == 0) return true;
  const std::ptrdiff_t rows = dense ? 1 : from.shape[0];
  WithoutGil released;
  narrow_rows(static_cast<char*>(to.buf), static_cast<const char*>(from.buf),
              dense ? 0 : from.strides[0], rows, to.len / 2 / rows);
  return true;
}

}  // namespace
}  // namespace collectives

NB_MODULE(_collectives_kernel, m) {
  using namespace collectives;
  using namespace nb::literals;
  nb::set_leak_warnings(false);  // cached plans may outlive the module

  nb::enum_<Element>(m, "Element")
      .value("bool", Element::boolean)
      .value("int8", Element::i8)
      .value("int16", Element::i16)
      .value("int32", Element::i32)
      .value("int64", Element::i64)
      .value("uint8", Element::u8)
      .value("uint16", Element::u16)
      .value("uint32", Element::u32)
      .value("uint64", Element::u64)
      .value("float16", Element::f16)
      .value("bfloat16", Element::bf16)
      .value("float32", Element::f32)
      .value("float64", Element::f64);
  nb::enum_<Op>(m, "Op")
      .value("sum", Op::sum)
      .value("prod", Op::prod)
      .value("mean", Op::mean)
      .value("min", Op::min)
      .value("max", Op::max)
      .value("and", Op::bit_and)
      .value("or", Op::bit_or)
      .value("xor", Op::bit_xor);

  nb::class_<Exchange>(m, "Exchange")
      .def(nb::init<size_t, std::optional<std::pair<Element, Op>>, std::vector<Extents>,
                    std::vector<Extents>, std::vector<Route>>(),
           "itemsize"_a, "fold"_a.none(), "sources"_a, "targets"_a, "transfers"_a);
  m.def("run", run);
  m.def("narrow", narrow);

  // So that the package's other modules share these helpers.
  m.attr("run_on_threads") = nb::capsule(reinterpret_cast<void*>(&run_on_threads));
  m.def("threads", thread_limit);
  m.def("set_cpu_quota", set_cpu_quota);
  m.def("variant", [] { return current_variant().name; });
  m.def("streaming_traffic", streaming_traffic);
  m.def("stream_from", stream_from);
  m.def("use_variant", use_variant);
  m.def("variants", [] {
    std::vector<std::string> names;
    for (const Loops* variant : runnable_variants()) names.push_back(variant->name);
    return names;
  });
}

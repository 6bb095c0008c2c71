// The Python face of the fused norm. Every size is checked here, before any memory is used.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <stdexcept>

#include "arithmetic.h"
#include "interpreter.h"
#include "rows.h"
#include "threads.h"

namespace nb = nanobind;

namespace collectives {

NormRows norm_baseline, norm_avx2, norm_avx512;

namespace {

using std::size_t;

// Traffic, in bytes read and written, that pays for one more thread and for releasing the GIL.
constexpr size_t kTrafficPerThread = 1 << 20;
constexpr size_t kTrafficWithoutGil = 64 << 10;

decltype(&run_on_threads) run_on_kernel_threads;

void require(bool holds, const char* complaint) {
  if (!holds) throw std::invalid_argument(complaint);
}

// The kernel has checked that this CPU can run the variant of that name.
NormRows* rows_for([[maybe_unused]] const std::string& variant) {
#if defined(__x86_64__)
  if (variant == "avx512") return norm_avx512;
  if (variant == "avx2") return norm_avx2;
#endif
  return norm_baseline;
}

// Hands out the arrays of a list in turn, as matrices.
class Matrices {
 public:
  Matrices(const nb::list& arrays, bool writable, const Element* elements, bool wide)
      : buffers_(arrays, writable), elements_(elements), wide_(wide) {}

  Matrix next(size_t length) {
    const Py_buffer& view = buffers_[next_];
    const Element element = elements_[next_++];
    require(element >= Element::f16 && (element == Element::f64) == wide_, "unsupported dtypes");
    const size_t itemsize = wide_ ? 8 : element == Element::f32 ? 4 : 2;
    require(static_cast<size_t>(view.len) == length * itemsize && PyBuffer_IsContiguous(&view, 'C'),
            "an array is not dense, or not of the size that its backend described");
    bytes_ += view.len;
    return {static_cast<char*>(view.buf), element};
  }

  size_t bytes() const { return bytes_; }

 private:
  Buffers buffers_;
  const Element* elements_;
  bool wide_;
  size_t next_ = 0, bytes_ = 0;
};

void run_rows(NormRows* rows, const Norm& norm, size_t count, size_t traffic, size_t threads) {
  struct alignas(64) WorkQueues {
    double values[kLanes];
  };
  const size_t batch =
      std::max<size_t>(1, count / std::max<size_t>(1, traffic / kTrafficPerThread));
  std::atomic<size_t> next{0};
  auto work = [&] {
    StandardArithmetic arithmetic;
    std::unique_ptr<WorkQueues[]> scratch(new WorkQueues[2 * (norm.width / kLanes + 1)]);
    for (size_t begin; (begin = next.fetch_add(batch)) < count;)
      rows(norm, begin, std::min(count, begin + batch), reinterpret_cast<char*>(scratch.get()));
  };
  if (traffic < kTrafficWithoutGil) return work();
  WithoutGil released;
  run_on_kernel_threads(std::min({threads, count, traffic / kTrafficPerThread}), work);
}

// `sources` has the terms, then each receiver's residual (if any) and scale; `targets` has each
// receiver's normed rows and new residual. `elements` is of the sources, then the targets.
void run(const nb::list& sources, const nb::list& targets, const std::vector<Element>& elements,
         size_t term_count, size_t count, size_t width, double eps, const std::string& variant,
         size_t threads) {
  const size_t receiver_count = targets.size() / 2;
  const bool residuals = sources.size() == term_count + 2 * receiver_count;
  require(term_count && term_count < sources.size() &&
              (residuals || sources.size() == term_count + receiver_count) &&
              elements.size() == sources.size() + targets.size(),
          "the wrong number of arrays");
  require(count && width && count <= SIZE_MAX / 8 / width, "no elements, or too many");

  const bool wide = elements[0] == Element::f64;
  Matrices read(sources, false, elements.data(), wide);
  Matrices written(targets, true, elements.data() + sources.size(), wide);
  std::vector<Matrix> terms(term_count);
  for (Matrix& term : terms) term = read.next(count * width);
  std::vector<Receiver> receivers(receiver_count);
  for (Receiver& receiver : receivers) {
    if (residuals) receiver.residual = read.next(count * width);
    receiver.scale = read.next(width);
    receiver.normed = written.next(count * width);
    receiver.new_residual = written.next(count * width);
  }
  const Norm norm{terms.data(), term_count, receivers.data(), receiver_count, width, eps};
  run_rows(rows_for(variant), norm, count, read.bytes() + written.bytes(), threads);
}

}  // namespace
}  // namespace collectives

NB_MODULE(_collectives_norm, m) {
  using namespace collectives;
  // The kernel binds `Element`, and lends its helper threads.
  nb::module_ kernel = nb::module_::import_("_collectives_kernel");
  auto helpers = nb::cast<nb::capsule>(kernel.attr("run_on_threads"));
  run_on_kernel_threads = reinterpret_cast<decltype(&run_on_threads)>(helpers.data());
  m.def("run", run);
}

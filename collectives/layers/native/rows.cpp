// Each row is read from memory once, and stays in the cache until its results are written.
// The build compiles this file once for each VARIANT.
#include "rows.h"

#include <type_traits>

#include "formats.h"

namespace collectives {
namespace {

using std::size_t;

// Rows of several dtypes meet here, so bfloat16 cannot be split into even and odd elements.
struct OrderedBFloat16 {
  typedef std::uint16_t Halves __attribute__((vector_size(kRegister / 2)));
  using Scalar = float;
  static constexpr size_t kBytes = kRegister;
  static void load(const char* from, Floats& a, Floats& b) {
    a = (Floats)(widen(read<Halves>(from)) << 16);
    b = (Floats)(widen(read<Halves>(from + kBytes / 2)) << 16);
  }
  static void store(char* to, Floats a, Floats b) {
    narrow(to, BFloat16::round_to_upper_half(a) >> 16, BFloat16::round_to_upper_half(b) >> 16);
  }

 private:
  // Left to itself, GCC converts a wide register in two halves.
  static Words widen(Halves x) {
#if defined(__AVX512F__)
    return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)x);
#elif defined(__AVX2__)
    return (Words)_mm256_cvtepu16_epi32((__m128i)x);
#else
    return __builtin_convertvector(x, Words);
#endif
  }
  static void narrow(char* to, Words a, Words b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    write(to, _mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)a, (__m256i)b), 0b11011000));
#else
    write(to, __builtin_convertvector(a, Halves));
    write(to + kBytes / 2, __builtin_convertvector(b, Halves));
#endif
  }
};

// Calls `use` with a value of the element's format.
template <class T, class Use>
inline void with_format(Element element, Use use) {
  if constexpr (std::is_same_v<T, float>) {
    if (element == Element::bf16) return use(OrderedBFloat16{});
    if (element == Element::f16) return use(Float16{});
  }
  use(Float<T>{});
}

// The rows of one call, computed in T. A step is two registers of T.
template <class T>
class Rows {
  using V = Vector<T>;
  static constexpr size_t kStep = 2 * kRegister / sizeof(T);
  static constexpr size_t kStepsPerLanes = kLanes / kStep;

 public:
  Rows(const Norm& norm, char* scratch)
      : norm_(norm),
        steps_((norm.width + kLanes - 1) / kLanes * kStepsPerLanes),
        sum_(reinterpret_cast<V*>(scratch)),
        added_(sum_ + 2 * steps_) {}

  void run(size_t row) {
    load(norm_.terms[0], row, sum_, [](V x, size_t) { return x; });
    for (size_t term = 1; term < norm_.term_count; ++term) add(norm_.terms[term], row, sum_);
    for (size_t index = 0; index < norm_.receiver_count; ++index) {
      const Receiver& receiver = norm_.receivers[index];
      if (receiver.residual.at) add(receiver.residual, row, added_);
      const V* added = receiver.residual.at ? added_ : sum_;
      store(receiver.new_residual, row, added);
      const T mean_square = sum_of_squares(added) / static_cast<T>(norm_.width);
      const T factor = 1 / root(mean_square + static_cast<T>(norm_.eps));
      load(receiver.scale, 0, added_, [=](V x, size_t i) { return added[i] * factor * x; });
      store(receiver.normed, row, added_);
    }
  }

 private:
  static float root(float x) { return __builtin_sqrtf(x); }
  static double root(double x) { return __builtin_sqrt(x); }

  void add(const Matrix& matrix, size_t row, V* into) const {
    load(matrix, row, into, [sum = sum_](V x, size_t i) { return sum[i] + x; });
  }

  // Sets `into[i]` to `change(the row's i-th register, i)`. Past its end, the row is zeros.
  template <class Change>
  void load(const Matrix& matrix, size_t row, V* into, Change change) const {
    with_format<T>(matrix.element, [=, width = norm_.width, steps = steps_](auto format) {
      constexpr size_t kBytes = decltype(format)::kBytes;
      auto take = [&](const char* from, size_t step) {
        V a, b;
        format.load(from, a, b);
        into[2 * step] = change(a, 2 * step);
        into[2 * step + 1] = change(b, 2 * step + 1);
      };
      const size_t bytes = width * (kBytes / kStep);
      const char* from = matrix.at + row * bytes;
      size_t step = 0;
      for (; step < width / kStep; ++step) {
        prefetch<kBytes>(from + step * kBytes + bytes);
        take(from + step * kBytes, step);
      }
      for (; step < steps; ++step) {
        char padded[kBytes] = {};
        if (step * kBytes < bytes) std::memcpy(padded, from + step * kBytes, bytes % kBytes);
        take(padded, step);
      }
    });
  }

  void store(const Matrix& matrix, size_t row, const V* from) const {
    with_format<T>(matrix.element, [=, width = norm_.width](auto format) {
      constexpr size_t kBytes = decltype(format)::kBytes;
      const size_t bytes = width * (kBytes / kStep), whole = width / kStep;
      char* to = matrix.at + row * bytes;
      for (size_t step = 0; step < whole; ++step) {
        prefetch<kBytes>(to + step * kBytes + bytes);
        format.store(to + step * kBytes, from[2 * step], from[2 * step + 1]);
      }
      if (bytes % kBytes) {
        char padded[kBytes];
        format.store(padded, from[2 * whole], from[2 * whole + 1]);
        std::memcpy(to + whole * kBytes, padded, bytes % kBytes);
      }
    });
  }

  // A row is too short for the CPU's own prefetcher to get ahead, so each asks for the next.
  template <size_t kBytes>
  static void prefetch(const char* at) {
    for (size_t line = 0; line < kBytes; line += 64) __builtin_prefetch(at + line, 0, 2);
  }

  T sum_of_squares(const V* row) const {
    V partial[2 * kStepsPerLanes] = {};
    for (const V* end = row + 2 * steps_; row < end;)
      for (V& lanes : partial) lanes += *row * *row, ++row;
    T lanes[kLanes];
    std::memcpy(lanes, partial, sizeof lanes);
    for (size_t half = kLanes / 2; half; half /= 2)
      for (size_t lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
    return lanes[0];
  }

  const Norm norm_;
  const size_t steps_;  // of a row, padded to whole lanes
  V *const sum_, *const added_;
};

template <class T>
void run_rows(const Norm& norm, size_t begin, size_t end, char* scratch) {
  Rows<T> rows(norm, scratch);
  for (size_t row = begin; row < end; ++row) rows.run(row);
}

}  // namespace

void VARIANT(const Norm& norm, size_t begin, size_t end, char* scratch) {
  const bool wide = norm.terms[0].element == Element::f64;
  (wide ? run_rows<double> : run_rows<float>)(norm, begin, end, scratch);
}

}  // namespace collectives

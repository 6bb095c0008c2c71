// The folds and the streaming copy. The build compiles this file once for each VARIANT.
#include "loops.h"

#include <type_traits>

#include "formats.h"

namespace collectives {
namespace {

using std::size_t;

template <Op op, class T>
inline Vector<T> combine(Vector<T> a, Vector<T> b) {
  if constexpr (op == Op::sum || op == Op::mean) {
    return a + b;
  } else if constexpr (op == Op::prod) {
    return a * b;
  } else if constexpr (op == Op::bit_and) {
    return a & b;
  } else if constexpr (op == Op::bit_or) {
    return a | b;
  } else if constexpr (op == Op::bit_xor) {
    return a ^ b;
  } else if constexpr (std::is_integral_v<T>) {
    return op == Op::min ? (a < b ? a : b) : (a > b ? a : b);
  } else {
    // NaN wins, and -0 is less than +0, so the order of the members does not matter.
    Vector<T> winner = op == Op::min ? (a < b ? a : b) : (a > b ? a : b);
    Words tie = op == Op::min ? (Words)a | (Words)b : (Words)a & (Words)b;
    winner = a == b ? (Vector<T>)tie : winner;
    return a == a ? winner : a;
  }
}

constexpr size_t kLine = 64;

// The CPU's own prefetcher stops at each page, and runs out of streams to follow.
template <size_t kBytes>
inline void prefetch(const Run& run, size_t offset) {
  for (size_t line = 0; line < kBytes; line += kLine)
    __builtin_prefetch(run.at + offset + run.ahead + line, 0, 2);
}

// Folds one step of each source in registers. `at(i)` is where source i's bytes are.
template <class Format, Op op, bool weighted, class At>
inline void fold_step(At at, size_t count, const Scaling& scaling, char* result) {
  using T = typename Format::Scalar;
  auto load = [&](size_t source, Vector<T>(&into)[4]) {
    const char* from = at(source);
    Format::load(from, into[0], into[1]);
    Format::load(from + Format::kBytes, into[2], into[3]);
    if constexpr (weighted)
      for (auto& x : into) x *= static_cast<T>(scaling.weights[source]);
  };
  Vector<T> total[4], term[4];
  load(0, total);
  for (size_t source = 1; source < count; ++source) {
    load(source, term);
    for (size_t k = 0; k < 4; ++k) total[k] = combine<op, T>(total[k], term[k]);
  }
  if constexpr (op == Op::mean)
    for (auto& x : total) x /= static_cast<T>(scaling.divisor);
  Format::store(result, total[0], total[1]);
  Format::store(result + Format::kBytes, total[2], total[3]);
}

template <class Format, Op op, bool weighted = false>
void fold(const Runs& given, const Scaling& given_scaling) {
  constexpr size_t kStep = 2 * Format::kBytes;
  const Runs runs = given;  // copies, which the stores below cannot alias
  const Scaling scaling = given_scaling;
  size_t done = 0;
  for (; done + kStep <= runs.bytes; done += kStep) {
    auto at = [&](size_t source) {
      prefetch<kStep>(runs.sources[source], done);
      return runs.sources[source].at + done;
    };
    Words result[kStep / kRegister];
    fold_step<Format, op, weighted>(at, runs.source_count, scaling,
                                    reinterpret_cast<char*>(result));
    for (size_t target = 0; target < runs.target_count; ++target) {
      const Run run = runs.targets[target];
      prefetch<kStep>(run, done);
      for (size_t k = 0; k < kStep / kRegister; ++k)
        write(run.at + done + k * kRegister, result[k]);
    }
  }
  // The tail takes the same instructions, through a padded copy.
  if (const size_t tail = runs.bytes - done) {
    char padded[kStep] = {};
    auto at = [&](size_t source) {
      return static_cast<char*>(std::memcpy(padded, runs.sources[source].at + done, tail));
    };
    fold_step<Format, op, weighted>(at, runs.source_count, scaling, padded);
    for (size_t target = 0; target < runs.target_count; ++target)
      std::memcpy(runs.targets[target].at + done, padded, tail);
  }
}

template <class T>
void integer_mean(const Runs& runs, const Scaling&) {
  using Exact = std::conditional_t<sizeof(T) == 8, __int128, std::int64_t>;
  for (size_t done = 0; done < runs.bytes; done += sizeof(T)) {
    Exact total = 0;
    for (size_t source = 0; source < runs.source_count; ++source)
      total += read<T>(runs.sources[source].at + done);
    const T mean = static_cast<T>(total / static_cast<Exact>(runs.source_count));
    for (size_t target = 0; target < runs.target_count; ++target)
      write(runs.targets[target].at + done, mean);
  }
}

template <class Format>
Fold bitwise_fold(Op op) {
  switch (op) {
    case Op::bit_and:
      return fold<Format, Op::bit_and>;
    case Op::bit_or:
      return fold<Format, Op::bit_or>;
    case Op::bit_xor:
      return fold<Format, Op::bit_xor>;
    default:
      return nullptr;
  }
}

template <class T>
Fold integer_fold(Op op) {
  using Wrapping = Plain<std::make_unsigned_t<T>>;
  switch (op) {
    case Op::sum:
      return fold<Wrapping, Op::sum>;
    case Op::prod:
      return fold<Wrapping, Op::prod>;
    case Op::mean:
      return integer_mean<T>;
    case Op::min:
      return fold<Plain<T>, Op::min>;
    case Op::max:
      return fold<Plain<T>, Op::max>;
    default:
      return bitwise_fold<Plain<std::uint8_t>>(op);
  }
}

template <class Format>
Fold float_fold(Op op, bool weighted) {
  switch (op) {
    case Op::sum:
      return fold<Format, Op::sum>;
    case Op::prod:
      return fold<Format, Op::prod>;
    case Op::mean:
      return weighted ? fold<Format, Op::mean, true> : fold<Format, Op::mean>;
    case Op::min:
      return fold<Format, Op::min>;
    case Op::max:
      return fold<Format, Op::max>;
    default:
      return nullptr;
  }
}

Fold select_fold(Element element, Op op, bool weighted) {
  if (weighted && (op != Op::mean || element < Element::f16)) return nullptr;
  switch (element) {
    case Element::boolean:
      return bitwise_fold<Boolean>(op);
    case Element::i8:
      return integer_fold<std::int8_t>(op);
    case Element::i16:
      return integer_fold<std::int16_t>(op);
    case Element::i32:
      return integer_fold<std::int32_t>(op);
    case Element::i64:
      return integer_fold<std::int64_t>(op);
    case Element::u8:
      return integer_fold<std::uint8_t>(op);
    case Element::u16:
      return integer_fold<std::uint16_t>(op);
    case Element::u32:
      return integer_fold<std::uint32_t>(op);
    case Element::u64:
      return integer_fold<std::uint64_t>(op);
    case Element::f16:
      return float_fold<Float16>(op, weighted);
    case Element::bf16:
      return float_fold<BFloat16>(op, weighted);
    case Element::f32:
      return float_fold<Float<float>>(op, weighted);
    case Element::f64:
      return float_fold<Float<double>>(op, weighted);
  }
  return nullptr;
}

#if defined(__x86_64__)
void stream(char* to, const char* from, size_t bytes) {
  size_t done = -reinterpret_cast<std::uintptr_t>(to) % kLine;
  if (done > bytes) done = bytes;
  if (done) std::memcpy(to, from, done);
  for (size_t end = bytes - (bytes - done) % kLine; done < end; done += kRegister) {
#if defined(__AVX512F__)
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + done), read<__m512i>(from + done));
#elif defined(__AVX2__)
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + done), read<__m256i>(from + done));
#else
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done), read<__m128i>(from + done));
#endif
  }
  if (done < bytes) std::memcpy(to + done, from + done, bytes - done);
}
void fence() { _mm_sfence(); }
#else
// Never the default: Arm cores notice a streaming write by themselves.
void stream(char* to, const char* from, size_t bytes) { std::memcpy(to, from, bytes); }
void fence() {}
#endif

}  // namespace

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)
extern const Loops VARIANT;
const Loops VARIANT = {NAME_OF(VARIANT), select_fold, fold<Plain<std::uint8_t>, Op::bit_or>, stream,
                       fence};

}  // namespace collectives

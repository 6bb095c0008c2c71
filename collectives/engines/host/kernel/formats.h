// How each element type gets from memory into the registers that it is folded in, and back.
//
// Compiled once for each instruction set, so everything here has internal linkage: the linker
// must not be able to pick an AVX-512 copy for the baseline's use.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace collectives {
namespace {

#if defined(__AVX512F__)
constexpr std::size_t kRegister = 64;
#elif defined(__AVX2__)
constexpr std::size_t kRegister = 32;
#else
constexpr std::size_t kRegister = 16;
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kRegister)));
};
template <class T>
using Vector = typename VectorOf<T>::type;
using Floats = Vector<float>;
using Words = Vector<std::uint32_t>;

template <class T>
inline T read(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
inline void write(char* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class T>
inline Vector<T> splat(T value) {
  return value - Vector<T>{};
}

// Which NaN an instruction gives depends on the CPU and on operand order, so store only one.
template <class T>
inline Vector<T> one_nan(Vector<T> x) {
  return x == x ? x : splat(static_cast<T>(__builtin_nan("")));
}

// A format loads kBytes of memory into two registers of Scalar, and stores them again.
template <class T>
struct Plain {
  using Scalar = T;
  static constexpr std::size_t kBytes = 2 * kRegister;
  static void load(const char* from, Vector<T>& a, Vector<T>& b) {
    a = read<Vector<T>>(from);
    b = read<Vector<T>>(from + kRegister);
  }
  static void store(char* to, Vector<T> a, Vector<T> b) {
    write(to, a);
    write(to + kRegister, b);
  }
};

template <class T>
struct Float : Plain<T> {
  static void store(char* to, Vector<T> a, Vector<T> b) {
    Plain<T>::store(to, one_nan<T>(a), one_nan<T>(b));
  }
};

// Any byte but zero is true.
struct Boolean : Plain<std::uint8_t> {
  using Bytes = Vector<std::uint8_t>;
  static void load(const char* from, Bytes& a, Bytes& b) {
    Plain::load(from, a, b);
    a = (Bytes)(a != 0) & 1;
    b = (Bytes)(b != 0) & 1;
  }
};

// The even elements go to one register and the odd ones to the other, which takes no shuffle.
struct BFloat16 {
  using Scalar = float;
  static constexpr std::size_t kBytes = kRegister;
  static void load(const char* from, Floats& even, Floats& odd) {
    Words pairs = read<Words>(from);
    even = (Floats)(pairs << 16);
    odd = (Floats)(pairs & 0xffff0000u);
  }
  static Words round_to_upper_half(Floats x) {
    Words bits = (Words)one_nan<float>(x);
    return bits + 0x7fffu + ((bits >> 16) & 1u);
  }
  static void store(char* to, Floats even, Floats odd) {
    write(to, (round_to_upper_half(even) >> 16) | (round_to_upper_half(odd) & 0xffff0000u));
  }
};

// Two registers are narrowed into one, since a load cannot be forwarded from two half stores.
#if defined(__AVX512F__)
inline Floats widen_halves(const char* from) {
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
}
inline void narrow_halves(char* to, Floats a, Floats b) {
  __m256i low = _mm512_maskz_cvtps_ph(0xffff, a, _MM_FROUND_TO_NEAREST_INT);
  __m256i high = _mm512_maskz_cvtps_ph(0xffff, b, _MM_FROUND_TO_NEAREST_INT);
  write(to, _mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512(low), high, 1));
}
#elif defined(__F16C__)
inline Floats widen_halves(const char* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
inline void narrow_halves(char* to, Floats a, Floats b) {
  write(to, _mm256_setr_m128i(_mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT),
                              _mm256_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT)));
}
#elif defined(__aarch64__)
inline Floats widen_halves(const char* from) {
  return (Floats)vcvt_f32_f16(read<float16x4_t>(from));
}
inline void narrow_halves(char* to, Floats a, Floats b) {
  write(to, vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)a), (float32x4_t)b));
}
#else
typedef std::uint16_t Halves __attribute__((vector_size(kRegister / 2)));

inline Floats widen_halves(const char* from) {
  Words half = __builtin_convertvector(read<Halves>(from), Words);
  Words magnitude = (half & 0x7fffu) << 13;
  // The product moves the exponent to float's bias, and normalises subnormals on the way.
  Words finite = (Words)((Floats)magnitude * 0x1p112f);
  Words bits = magnitude >= (0x7c00u << 13) ? magnitude | 0x7f800000u : finite;
  return (Floats)(bits | ((half & 0x8000u) << 16));
}

inline Halves narrowed(Floats x) {
  Words magnitude = (Words)x & 0x7fffffffu;
  Words normal = (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  // Floats near 0.5 are spaced as half's subnormals are, so this sum does the rounding.
  Words subnormal = (Words)((Floats)magnitude + 0.5f) - (126u << 23);
  Words half = magnitude < (113u << 23) ? subnormal : normal;
  half = magnitude >= (143u << 23) ? splat(0x7c00u) : half;
  half = magnitude > 0x7f800000u ? splat(0x7e00u) : half;
  return __builtin_convertvector(half | (((Words)x >> 16) & 0x8000u), Halves);
}

inline void narrow_halves(char* to, Floats a, Floats b) {
  write(to, narrowed(a));
  write(to + sizeof(Halves), narrowed(b));
}
#endif

struct Float16 {
  using Scalar = float;
  static constexpr std::size_t kBytes = kRegister;
  static void load(const char* from, Floats& a, Floats& b) {
    a = widen_halves(from);
    b = widen_halves(from + kBytes / 2);
  }
  static void store(char* to, Floats a, Floats b) {
    narrow_halves(to, one_nan<float>(a), one_nan<float>(b));
  }
};

}  // namespace
}  // namespace collectives

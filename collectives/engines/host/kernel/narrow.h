// The cast from float32 to bfloat16, which is most of a trainer's work in a weight sync.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace collectives {

// To nearest, with ties to even. A NaN keeps only its sign, as in ml_dtypes. Any alignment goes.
inline void narrow_run(char* __restrict to, const char* __restrict from, std::ptrdiff_t count) {
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    std::uint32_t bits;
    std::memcpy(&bits, from + 4 * i, 4);
    const bool is_nan = static_cast<std::int32_t>(bits & 0x7fffffffu) > 0x7f800000;
    bits = is_nan ? (bits & 0x80000000u) | 0x7fc00000u : bits + 0x7fffu + ((bits >> 16) & 1u);
    const auto half = static_cast<std::uint16_t>(bits >> 16);
    std::memcpy(to + 2 * i, &half, 2);
  }
}

// The target is dense. The source has dense rows that are `stride` bytes apart.
inline void narrow_rows(char* to, const char* from, std::ptrdiff_t stride, std::ptrdiff_t rows,
                        std::ptrdiff_t columns) {
  constexpr std::ptrdiff_t kRun = 64, kLine = 16, kAhead = 512;  // in elements
  const std::ptrdiff_t ahead = rows > 1 ? (1 + kAhead / columns) * stride : 4 * kAhead;
  for (std::ptrdiff_t row = 0; row < rows; ++row, from += stride, to += 2 * columns)
    for (std::ptrdiff_t at = 0; at < columns; at += kRun) {
      const std::ptrdiff_t count = std::min(kRun, columns - at);
      for (std::ptrdiff_t line = 0; line < count; line += kLine)
        __builtin_prefetch(from + 4 * (at + line) + ahead, 0, 2);
      narrow_run(to + 2 * at, from + 4 * at, count);
    }
}

}  // namespace collectives

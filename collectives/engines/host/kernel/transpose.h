// The copy of a matrix into its transpose, in tiles that are turned in registers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace collectives {

// The target's rows that are written side by side: a multiple of the rows of every tile.
constexpr std::size_t kBand = 32;

template <std::ptrdiff_t kSize>
inline void turn_elements(char* to, std::ptrdiff_t to_row, const char* from,
                          std::ptrdiff_t from_row, std::ptrdiff_t rows, std::ptrdiff_t columns) {
  for (std::ptrdiff_t row = 0; row < rows; ++row)
    for (std::ptrdiff_t column = 0; column < columns; ++column)
      std::memcpy(to + row * to_row + column * kSize, from + column * from_row + row * kSize,
                  kSize);
}

// A square of 16 bytes a side. Interleaving its halves, log2(side) times over, transposes it.
template <std::ptrdiff_t kSize>
inline void turn_tile(char* to, std::ptrdiff_t to_row, const char* from, std::ptrdiff_t from_row) {
  constexpr std::ptrdiff_t kSide = 16 / kSize;
#if defined(__x86_64__)
  __m128i lines[kSide], mixed[kSide];
  for (std::ptrdiff_t i = 0; i < kSide; ++i) std::memcpy(&lines[i], from + i * from_row, 16);
  for (std::ptrdiff_t done = 1; done < kSide; done *= 2) {
    for (std::ptrdiff_t i = 0; i < kSide / 2; ++i) {
      const __m128i a = lines[i], b = lines[i + kSide / 2];
      mixed[2 * i] = kSize == 1   ? _mm_unpacklo_epi8(a, b)
                     : kSize == 2 ? _mm_unpacklo_epi16(a, b)
                     : kSize == 4 ? _mm_unpacklo_epi32(a, b)
                                  : _mm_unpacklo_epi64(a, b);
      mixed[2 * i + 1] = kSize == 1   ? _mm_unpackhi_epi8(a, b)
                         : kSize == 2 ? _mm_unpackhi_epi16(a, b)
                         : kSize == 4 ? _mm_unpackhi_epi32(a, b)
                                      : _mm_unpackhi_epi64(a, b);
    }
    for (std::ptrdiff_t i = 0; i < kSide; ++i) lines[i] = mixed[i];
  }
  for (std::ptrdiff_t i = 0; i < kSide; ++i) std::memcpy(to + i * to_row, &lines[i], 16);
#else
  turn_elements<kSize>(to, to_row, from, from_row, kSide, kSide);
#endif
}

template <std::ptrdiff_t kSize>
void turn(char* to, std::ptrdiff_t to_row, const char* from, std::ptrdiff_t from_row,
          std::ptrdiff_t rows, std::ptrdiff_t columns) {
  constexpr std::ptrdiff_t kSide = 16 / kSize, kRows = kBand, kLine = 64 / kSize;
  const std::ptrdiff_t tiled_rows = rows / kSide * kSide, tiled_columns = columns / kSide * kSide;
  for (std::ptrdiff_t band = 0; band < tiled_rows; band += kRows) {
    const std::ptrdiff_t end = std::min(tiled_rows, band + kRows);
    for (std::ptrdiff_t column = 0; column < tiled_columns; column += kSide)
      for (std::ptrdiff_t row = band; row < end; row += kSide) {
        char* corner = to + row * to_row + column * kSize;
        const char* origin = from + column * from_row + row * kSize;
        // The next band's lines: no prefetcher of the CPU's follows so many short rows.
        for (std::ptrdiff_t i = 0; column % kLine == 0 && i < kSide; ++i)
          __builtin_prefetch(corner + (kRows + i) * to_row, 1, 2);
        for (std::ptrdiff_t i = 0; row % kLine == 0 && i < kSide; ++i)
          __builtin_prefetch(origin + i * from_row + kRows * kSize, 0, 2);
        turn_tile<kSize>(corner, to_row, origin, from_row);
      }
  }
  if (tiled_columns < columns)
    turn_elements<kSize>(to + tiled_columns * kSize, to_row, from + tiled_columns * from_row,
                         from_row, tiled_rows, columns - tiled_columns);
  if (tiled_rows < rows)
    turn_elements<kSize>(to + tiled_rows * to_row, to_row, from + tiled_rows * kSize, from_row,
                         rows - tiled_rows, columns);
}

// The target has `rows` dense rows that are `to_row` bytes apart. The source has `columns` of them.
inline void transpose(char* to, std::ptrdiff_t to_row, const char* from, std::ptrdiff_t from_row,
                      std::size_t rows, std::size_t columns, std::size_t itemsize) {
  auto* loop = turn<8>;
  if (itemsize == 1) loop = turn<1>;
  if (itemsize == 2) loop = turn<2>;
  if (itemsize == 4) loop = turn<4>;
  loop(to, to_row, from, from_row, static_cast<std::ptrdiff_t>(rows),
       static_cast<std::ptrdiff_t>(columns));
}

}  // namespace collectives

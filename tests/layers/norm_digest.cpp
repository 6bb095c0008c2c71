// Prints a digest of the norm on fixed random bits, so that builds for two CPUs can be compared.
#include <cstdint>
#include <cstdio>
#include <random>
#include <vector>

#include "rows.h"

namespace collectives {
NormRows VARIANT;
}
using namespace collectives;

int main() {
  constexpr std::size_t kRows = 50, kWidth = 77, kBytes = 8 * kRows * kWidth;
  alignas(64) static char scratch[2 * 8 * (kWidth + kLanes)];
  for (Element element : {Element::f16, Element::bf16, Element::f32, Element::f64})
    for (unsigned mask : {0xffu, 0xbfu}) {  // without that bit, no float is 2 or more, or NaN
      std::mt19937 random(0);
      std::vector<char> memory(6 * kBytes);
      for (char& byte : memory) byte = static_cast<char>(random() & mask);
      auto matrix = [&](std::size_t index) { return Matrix{&memory[index * kBytes], element}; };
      const Matrix terms[] = {matrix(0), matrix(1)};
      const Receiver receiver{matrix(2), matrix(3), matrix(4), matrix(5)};
      VARIANT({terms, 2, &receiver, 1, kWidth, 1e-6}, 0, kRows, scratch);
      std::uint64_t digest = 0;
      for (char byte : memory) digest = digest * 1000003 + static_cast<unsigned char>(byte);
      std::printf("%llx\n", static_cast<unsigned long long>(digest));
    }
}

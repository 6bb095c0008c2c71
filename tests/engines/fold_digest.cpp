// Prints a digest of every fold on fixed random bits, so that builds for two CPUs can be compared.
#include <cstdint>
#include <cstdio>
#include <random>
#include <vector>

#include "transfer.h"
#include "variants.h"

using namespace collectives;

int main() {
  constexpr std::size_t kBytes = 8 * 33333, kSources = 3;
  constexpr std::size_t sizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};
  const double weights[kSources] = {0.3, 1, 1.7};
  std::mt19937 random(0);
  std::vector<char> memory((kSources + 1) * kBytes);
  for (char& byte : memory) byte = static_cast<char>(random());
  std::vector<char*> origins;
  for (std::size_t i = 0; i <= kSources; ++i) origins.push_back(&memory[i * kBytes]);

  const Loops& loops = current_variant();
  for (int element = 0; element <= static_cast<int>(Element::f64); ++element)
    for (int op = 0; op <= static_cast<int>(Op::bit_xor); ++op)
      for (bool weighted : {false, true}) {
        Fold fold = loops.fold(static_cast<Element>(element), static_cast<Op>(op), weighted);
        if (!fold) continue;
        const std::size_t size = sizes[element];
        Batch batch;
        batch.add({size, kSources, 1, fold, {weights, 3}}, {kBytes / size}, origins,
                  std::vector<std::ptrdiff_t>(kSources + 1, size));
        batch.end_group();
        batch.run(loops, 2);
        std::uint64_t digest = 0;
        for (std::size_t i = 0; i < kBytes; ++i)
          digest = digest * 1000003 + static_cast<unsigned char>(origins.back()[i]);
        std::printf("%d %d %d %llx\n", element, op, weighted,
                    static_cast<unsigned long long>(digest));
      }
}

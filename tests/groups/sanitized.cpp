// Drives the C++ of the shm transport and of the host kernel from several threads, for `make
// sanitize`. Buffers have their exact sizes and plain types, so a stray or unordered access is seen.
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <thread>
#include <vector>

#include "barrier.h"
#include "counter.h"
#include "pair.h"
#include "transfer.h"
#include "variants.h"
#include "waiter.h"

using namespace collectives;
using namespace std::chrono_literals;
using std::size_t;
using Ints = std::vector<std::uint32_t>;

void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::abort();
}

void on_threads(size_t count, const std::function<void(size_t)>& work) {
  std::vector<std::thread> threads;
  for (size_t rank = 0; rank < count; ++rank) threads.emplace_back(work, rank);
  for (std::thread& thread : threads) thread.join();
}

// A sleep this long would stall the run if a wake-up were ever lost.
void wait(Counter& counter, size_t target, size_t rank) {
  static Waiter waiter;
  while (!(rank % 2 ? counter.sleep_until(target, 600s) : waiter.wait(counter, target, 600s))) {}
}

struct Meeting {
  size_t size;
  Counter alarm{}, arrivals{}, rounds[8]{};

  void meet(size_t round, size_t rank) {
    const Barrier barrier{alarm, arrivals, rounds[rank], size};
    expect(barrier.arrive(round), "no alarm");
    wait(arrivals, barrier.full(round), rank);
  }
};

char* bytes(Ints& ints) { return reinterpret_cast<char*>(ints.data()); }

Ints counting(size_t length, std::uint32_t from) {
  Ints ints(length);
  std::iota(ints.begin(), ints.end(), from);
  return ints;
}

void rounds_through_two_slots(size_t size) {
  Meeting meeting{size};
  std::vector<size_t> slots(2 * size);
  on_threads(size, [&](size_t rank) {
    for (size_t round = 0; round < 3000; ++round) {
      size_t* half = &slots[round % 2 * size];
      half[rank] = round + rank;
      meeting.meet(round, rank);
      for (size_t peer = 0; peer < size; ++peer) expect(half[peer] == round + peer, "rounds");
    }
  });
}

void messages_through_two_boxes() {
  Counter filled{}, emptied{};
  size_t boxes[2];
  on_threads(2, [&](size_t rank) {
    for (size_t turn = 0; turn < 10000; ++turn) {
      if (rank == 0) {
        wait(emptied, turn ? turn - 1 : 0, rank);
        boxes[turn % 2] = turn;
        filled.add(turn + 1);
      } else {
        wait(filled, turn + 1, rank);
        expect(boxes[turn % 2] == turn, "messages");
        emptied.add(turn + 1);
      }
    }
  });
}

// As in a reduce_scatter, where each rank has a share of its own length. Folds follow each other
// with no barrier between them, as a call's stages do.
void folds_between_two(const Loops& loops) {
  constexpr size_t kInts = PairFold::kChunk / 4;
  Meeting meeting{2};
  std::vector<Ints> slots(4, Ints(kInts));
  on_threads(2, [&](size_t rank) {
    size_t round = 0;
    for (size_t first : {size_t{0}, size_t{1}, kInts, kInts + 1, 3 * kInts + 3, 2 * kInts + 9}) {
      const size_t lengths[] = {first, 20001};
      Ints sent = counting(lengths[1 - rank], 7), term = counting(lengths[rank], 1);
      const PairFold pair{loops,
                          loops.fold(Element::u32, Op::sum, false),
                          rank,
                          {bytes(slots[round % 2 * 2]), bytes(slots[round % 2 * 2 + 1])},
                          {bytes(sent), 4 * sent.size()},
                          {bytes(term), 4 * term.size()},
                          bytes(term)};
      round = pair.run(round, 4 * std::max(lengths[0], lengths[1]),
                       [&](size_t each) { meeting.meet(each, rank); });
      for (size_t i = 0; i < term.size(); ++i) expect(term[i] == 2 * i + 8, "a fold of two");
    }
  });
}

void tails_of_every_fold(const Loops& loops) {
  const double weights[] = {1, 3};
  for (int element = 0; element <= int(Element::f64); ++element)
    for (int op = 0; op <= int(Op::bit_xor); ++op)
      for (bool weighted : {false, true})
        if (const Fold fold = loops.fold(Element(element), Op(op), weighted))
          for (size_t length = 8; length < 600; length += 8) {
            std::vector<char> a(length + 1, 1), b(length, 2), result(length);
            const Run sources[] = {{&a[1], 64}, {&b[0], 64}}, target{&result[0], 64};
            fold({sources, 2, &target, 1, length}, {weights, 4});
          }
}

// A dense and a transposed source, into a dense and a reversed target, on the helper threads.
void strided_batch(const Loops& loops, size_t rows, size_t columns) {
  const size_t count = rows * columns;
  const std::ptrdiff_t row = 4 * columns, column = 4 * rows;
  Ints a = counting(count, 0), b = counting(count, 5), dense(count), reversed(count);
  Batch batch;
  batch.add({4, 2, 2, loops.fold(Element::u32, Op::sum, false), {}}, {rows, columns},
            {bytes(a), bytes(b), bytes(dense), bytes(reversed) + 4 * (count - 1)},
            {row, 4, 4, column, row, 4, -row, -4});
  batch.end_group();
  batch.run(loops, 3);
  for (size_t i = 0; i < count; ++i) {
    expect(dense[i] == a[i] + b[i % columns * rows + i / columns], "a strided fold");
    expect(reversed[count - 1 - i] == dense[i], "a reversed target");
  }
}

int main() {
  for (size_t size : {2, 3, 8}) rounds_through_two_slots(size);
  messages_through_two_boxes();
  for (const Loops* loops : runnable_variants()) {
    folds_between_two(*loops);
    tails_of_every_fold(*loops);
    for (size_t streaming : {size_t{1}, size_t{1} << 40}) {
      stream_from(streaming);
      on_threads(2, [&](size_t caller) {
        for (size_t columns : {3, 301}) strided_batch(*loops, 100000 / columns + caller, columns);
      });
    }
  }
  std::puts("passed");
}

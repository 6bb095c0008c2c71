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
#include "mailboxes.h"
#include "narrow.h"
#include "operation.h"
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

// Every third step wakes the peer. The others leave that to the moment before a wait, or the end.
void messages_through_a_ring() {
  constexpr size_t kBoxes = 4;
  Counter filled{}, emptied{};
  size_t boxes[kBoxes];
  on_threads(2, [&](size_t rank) {
    Ring ring = rank ? Ring{emptied, filled, 0} : Ring{filled, emptied, kBoxes};
    while (ring.turn < 10000) {
      if (!ring.theirs.reached(ring.needed(0))) ring.ours.wake();
      wait(ring.theirs, ring.needed(0), rank);
      if (rank == 0) boxes[ring.turn % kBoxes] = ring.turn;
      expect(boxes[ring.turn % kBoxes] == ring.turn, "messages");
      ring.turn % 3 ? ring.advance_quietly() : ring.advance();
    }
    ring.ours.wake();
  });
}

// Every pair of dims, with shares that may be empty, in arrays that have not a byte to spare.
void replayed_all_to_all(Length rows, Length columns) {
  constexpr size_t kMembers = 3;
  for (int split : {0, 1})
    for (int concat : {0, 1}) {
      std::vector<Ints> given;
      Dense sources[kMembers];
      for (size_t k = 0; k < kMembers; ++k) given.push_back(counting(rows * columns, 1));
      for (size_t k = 0; k < kMembers; ++k) sources[k] = {bytes(given[k]), {2, {rows, columns}}};
      const Rule rule{4, split, concat, false, nullptr};
      const Operation operation(rule, kMembers, sources, kMembers, nullptr);
      expect(operation.fits(), "the shapes fit");
      size_t total = 0;
      for (size_t receiver = 0; receiver < kMembers; ++receiver) {
        const Shape shape = operation.result({0, kMembers}, receiver);
        Ints result(shape.elements());
        const Dense target{bytes(result), shape};
        operation.run({0, kMembers}, receiver, &target, 1);
        total = std::accumulate(result.begin(), result.end(), total);
      }
      expect(total == kMembers * rows * columns * (rows * columns + 1) / 2, "all_to_all");
    }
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

// A copy whose source is dense along its other dim, which goes in tiles.
template <typename T>
void transposed_copy(const Loops& loops, size_t rows, size_t columns) {
  constexpr std::ptrdiff_t size = sizeof(T);
  const std::ptrdiff_t row = size * columns, column = size * rows;
  std::vector<T> source(rows * columns), target(rows * columns);
  for (size_t i = 0; i < source.size(); ++i) source[i] = static_cast<T>(i % 251 + 1);
  Batch batch;
  batch.add({sizeof(T), 1, 1, nullptr, {}}, {rows, columns},
            {reinterpret_cast<char*>(source.data()), reinterpret_cast<char*>(target.data())},
            {size, column, row, size});
  batch.end_group();
  batch.run(loops, 3);
  for (size_t i = 0; i < target.size(); ++i)
    expect(target[i] == source[i % columns * rows + i / columns], "a transposed copy");
}

// From rows that have a gap between them, and none after the last.
void narrowed_rows(std::ptrdiff_t rows, std::ptrdiff_t columns) {
  Ints source((rows - 1) * (columns + 3) + columns);
  for (size_t i = 0; i < source.size(); ++i) source[i] = static_cast<std::uint32_t>(i) << 16;
  std::vector<std::uint16_t> target(rows * columns);
  narrow_rows(reinterpret_cast<char*>(target.data()), bytes(source), 4 * (columns + 3), rows,
              columns);
  for (std::ptrdiff_t i = 0; i < rows * columns; ++i)
    expect(target[i] == i + i / columns * 3, "a cast to bfloat16");
}

int main() {
  for (std::ptrdiff_t rows : {1, 5})
    for (std::ptrdiff_t columns : {1, 64, 131}) narrowed_rows(rows, columns);
  for (size_t rows : {3, 64, 1021})
    for (size_t columns : {5, 48, 517}) {
      transposed_copy<std::uint8_t>(current_variant(), rows, columns);
      transposed_copy<std::uint16_t>(current_variant(), rows, columns);
      transposed_copy<std::uint32_t>(current_variant(), rows, columns);
      transposed_copy<std::uint64_t>(current_variant(), rows, columns);
    }
  for (size_t size : {2, 3, 8}) rounds_through_two_slots(size);
  messages_through_a_ring();
  for (Length rows : {0, 1, 2, 7})
    for (Length columns : {1, 5}) replayed_all_to_all(rows, columns);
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

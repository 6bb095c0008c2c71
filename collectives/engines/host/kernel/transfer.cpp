#include "transfer.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <utility>

#include "arithmetic.h"
#include "threads.h"
#include "transpose.h"
#include "variants.h"

namespace collectives {
namespace {

using std::ptrdiff_t;
using std::size_t;

// Strided operands pass through dense blocks, which stay in the L1 cache.
constexpr size_t kBlock = 4096;
// Shorter rows are gathered into blocks, and not visited one by one.
constexpr size_t kLongRow = 256;
// What a thread takes at a time, in bytes of one operand.
constexpr size_t kTask = 128 << 10, kInterleavedTask = 16 << 10;
// How far ahead to prefetch: from 1 to 2 KiB measured alike, and a quarter faster than none.
constexpr size_t kAhead = 1536;

template <size_t kSize>
void copy_each(char* to, ptrdiff_t to_step, const char* from, ptrdiff_t from_step, size_t count) {
  for (ptrdiff_t i = 0; i < static_cast<ptrdiff_t>(count); ++i)
    std::memcpy(to + i * to_step, from + i * from_step, kSize);
}

void copy_strided(char* to, ptrdiff_t to_step, const char* from, ptrdiff_t from_step, size_t count,
                  size_t itemsize) {
  if (to_step == from_step && to_step == static_cast<ptrdiff_t>(itemsize)) {
    std::memcpy(to, from, count * itemsize);
    return;
  }
  switch (itemsize) {
    case 1:
      return copy_each<1>(to, to_step, from, from_step, count);
    case 2:
      return copy_each<2>(to, to_step, from, from_step, count);
    case 4:
      return copy_each<4>(to, to_step, from, from_step, count);
    case 8:
      return copy_each<8>(to, to_step, from, from_step, count);
    default:
      return copy_each<16>(to, to_step, from, from_step, count);
  }
}

}  // namespace

void Batch::add(const Shape& shape, const std::vector<size_t>& extents,
                const std::vector<char*>& origins, const std::vector<ptrdiff_t>& strides) {
  const size_t dims = extents.size(), operands = origins.size();
  auto stride = [&](size_t operand, size_t dim) { return strides[operand * dims + dim]; };
  // A rank's own part of a gather in place is where it belongs already.
  if (!shape.fold && operands == 2 && origins[0] == origins[1] &&
      std::equal(strides.begin(), strides.begin() + dims, strides.begin() + dims))
    return;

  // Walk in the memory order of the first target, and merge the dims that all operands allow.
  size_t order[kMaxDims];
  for (size_t dim = 0; dim < dims; ++dim) order[dim] = dim;
  std::sort(order, order + dims, [&](size_t a, size_t b) {
    return std::abs(stride(shape.sources, a)) > std::abs(stride(shape.sources, b));
  });
  if (strides_.empty()) strides_.reserve(dims * operands);
  Transfer transfer{shape, 1, 0, extents_.size(), origins_.size(), strides_.size()};
  for (size_t k = 0; k < dims; ++k) {
    const size_t dim = order[k];
    bool merges = k > 0;
    for (size_t i = 0; merges && i < operands; ++i)
      merges = stride(i, order[k - 1]) == stride(i, dim) * static_cast<ptrdiff_t>(extents[dim]);
    if (merges) {
      extents_.back() *= extents[dim];
      strides_.resize(strides_.size() - operands);
    } else {
      extents_.push_back(extents[dim]);
      ++transfer.dims;
    }
    for (size_t i = 0; i < operands; ++i) strides_.push_back(stride(i, dim));
    transfer.elements *= extents[dim];
  }
  if (dims == 0) {
    transfer.dims = 1;
    extents_.push_back(1);
    strides_.insert(strides_.end(), operands, static_cast<ptrdiff_t>(shape.itemsize));
  }
  origins_.insert(origins_.end(), origins.begin(), origins.end());

  transfers_.push_back(transfer);
  traffic_ += transfer.elements * shape.itemsize * operands;
}

void Batch::end_group() {
  auto add_tasks = [&](size_t first, size_t last, size_t bytes, size_t task_bytes) {
    const size_t parts = (bytes + task_bytes - 1) / task_bytes;
    for (size_t part = 0; part < parts; ++part) tasks_.push_back({first, last, part, parts});
  };
  auto bytes = [&](size_t i) { return transfers_[i].elements * transfers_[i].itemsize; };
  const size_t first = std::exchange(grouped_, transfers_.size());
  size_t total = 0;
  bool interleaved = grouped_ - first > 1;
  for (size_t i = first; i < grouped_; ++i) {
    total += bytes(i);
    interleaved &= transfers_[i].dims > 1;
  }
  // Cut along an inner dim, the transfers share pages and cache lines, so they advance together.
  if (interleaved) return add_tasks(first, grouped_, total / (grouped_ - first), kInterleavedTask);
  for (size_t i = first; i < grouped_; ++i) add_tasks(i, i + 1, bytes(i), kTask);
}

class Batch::Worker {
 public:
  Worker(const Batch& batch, const Loops& loops, bool streaming)
      : batch_(batch), loops_(loops), streaming_(streaming) {}

  ~Worker() {
    if (streaming_) loops_.fence();
  }

  void run(const Task& task) {
    for (size_t i = task.first; i < task.last; ++i) {
      transfer_ = &batch_.transfers_[i];
      if (run_transposed(task)) continue;
      // Whole vectors in each part, so that only the last has a tail.
      const size_t elements = transfer_->elements;
      const size_t each =
          ((elements + task.parts - 1) / task.parts + kLongRow - 1) / kLongRow * kLongRow;
      run_part(task.part * each, std::min(elements, (task.part + 1) * each));
    }
  }

 private:
  // A copy whose source is dense along the target's columns goes tile by tile. Returns whether
  // this is one.
  bool run_transposed(const Task& task) {
    const auto size = static_cast<ptrdiff_t>(transfer_->itemsize);
    operands_ = transfer_->sources + transfer_->targets;
    if (transfer_->fold || operands_ != 2 || transfer_->dims != 2 || size > 8) return false;
    if (stride(0, 0) != size || stride(1, 1) != size) return false;
    const size_t rows = batch_.extents_[transfer_->extents];
    const size_t columns = batch_.extents_[transfer_->extents + 1];
    const size_t each = ((rows + task.parts - 1) / task.parts + kBand - 1) / kBand * kBand;
    const size_t first = std::min(rows, task.part * each), last = std::min(rows, first + each);
    if (first == last) return true;
    char* const* origins = &batch_.origins_[transfer_->origins];
    const auto skipped = static_cast<ptrdiff_t>(first);
    transpose(origins[1] + skipped * stride(1, 0), stride(1, 0), origins[0] + skipped * size,
              stride(0, 1), last - first, columns, transfer_->itemsize);
    return true;
  }

  void run_part(size_t begin, size_t end) {
    operands_ = transfer_->sources + transfer_->targets;
    extents_ = &batch_.extents_[transfer_->extents];
    last_ = transfer_->dims - 1;
    runs_.resize(operands_);

    const size_t size = transfer_->itemsize, row = extents_[last_];
    const bool by_row = last_ == 0 || row * size >= kLongRow;
    bool in_blocks = streaming_ || !by_row;
    for (size_t operand = 0; operand < operands_; ++operand)
      in_blocks |= stride(operand, last_) != static_cast<ptrdiff_t>(size);
    rows_ahead_ = last_ > 0 && by_row && row * size < 4 * kAhead ? 1 + kAhead / (row * size) : 0;

    for (size_t at = begin, count; at < end; at += count) {
      index_[0] = at;
      for (size_t dim = last_; dim > 0; --dim) {
        index_[dim] = index_[0] % extents_[dim];
        index_[0] /= extents_[dim];
      }
      count = end - at;
      if (in_blocks) count = std::min(count, kBlock / size);
      if (by_row) count = std::min(count, row - index_[last_]);
      run_elements(count);
    }
  }

  ptrdiff_t stride(size_t operand, size_t dim) const {
    return batch_.strides_[transfer_->strides + dim * operands_ + operand];
  }

  char* address(size_t operand) const {
    char* at = batch_.origins_[transfer_->origins + operand];
    for (size_t dim = 0; dim <= last_; ++dim)
      at += static_cast<ptrdiff_t>(index_[dim]) * stride(operand, dim);
    return at;
  }

  // Whether the next `count` elements of this operand lie side by side.
  bool dense(size_t operand, size_t count) const {
    ptrdiff_t expected = transfer_->itemsize;
    if (index_[last_] + count <= extents_[last_]) return stride(operand, last_) == expected;
    for (size_t dim = last_ + 1; dim-- > 0; expected *= extents_[dim])
      if (stride(operand, dim) != expected) return false;
    return true;
  }

  // Calls visit(address, elements visited before, length) for each row in the next `count`
  // elements.
  template <class Visit>
  void each_row(size_t operand, size_t count, Visit visit) const {
    size_t index[kMaxDims];
    std::copy(index_, index_ + last_ + 1, index);
    char* at = address(operand);
    for (size_t done = 0;;) {
      const size_t length = std::min(count - done, extents_[last_] - index[last_]);
      visit(at, done, length);
      if ((done += length) == count) return;
      size_t dim = last_;
      do {
        at -= static_cast<ptrdiff_t>(index[dim]) * stride(operand, dim);
        index[dim--] = 0;
      } while (index[dim] + 1 == extents_[dim]);
      ++index[dim];
      at += stride(operand, dim);
    }
  }

  Run in_place(size_t operand) const {
    return {address(operand),
            rows_ahead_ ? rows_ahead_ * stride(operand, last_ - 1) : ptrdiff_t{kAhead}};
  }

  Run gather(size_t source, size_t count) {
    const size_t size = transfer_->itemsize;
    gathered_.resize(std::max(gathered_.size(), transfer_->sources * kBlock));
    char* block = &gathered_[source * kBlock];
    each_row(source, count, [&](const char* row, size_t done, size_t length) {
      copy_strided(block + done * size, size, row, stride(source, last_), length, size);
    });
    return {block, 0};
  }

  void write_block(size_t target, size_t count) const {
    const size_t size = transfer_->itemsize;
    if (dense(target, count)) return loops_.stream(address(target), block_, count * size);
    each_row(target, count, [&](char* row, size_t done, size_t length) {
      copy_strided(row, stride(target, last_), block_ + done * size, size, length, size);
    });
  }

  // The fold writes dense targets itself. Strided and streamed ones are written from a block.
  void run_elements(size_t count) {
    const size_t sources = transfer_->sources;
    auto direct = [&](size_t target) { return !streaming_ && dense(target, count); };
    size_t used = 0;
    for (; used < sources; ++used)
      runs_[used] = dense(used, count) ? in_place(used) : gather(used, count);
    for (size_t target = sources; target < operands_; ++target)
      if (direct(target)) runs_[used++] = in_place(target);
    const bool through_block = used < operands_;
    if (through_block) runs_[used++] = {block_, 0};

    const Runs runs{&runs_[0], sources, &runs_[sources], used - sources,
                    count * transfer_->itemsize};
    (transfer_->fold ? transfer_->fold : loops_.copy)(runs, transfer_->scaling);
    for (size_t target = sources; through_block && target < operands_; ++target)
      if (!direct(target)) write_block(target, count);
  }

  const Batch& batch_;
  const Loops& loops_;
  const bool streaming_;
  StandardArithmetic arithmetic_;
  const Transfer* transfer_;
  const size_t* extents_;
  size_t operands_, last_, index_[kMaxDims];
  ptrdiff_t rows_ahead_;  // where rows are short, what is wanted soon lies in a later one
  std::vector<Run> runs_;
  std::vector<char> gathered_;
  alignas(64) char block_[kBlock];
};

// Each thread starts on a share of its own, where its cache may hold what it touched last time, and
// then helps with the others'.
void Batch::run(const Loops& loops, size_t threads) const {
  threads = std::max<size_t>(1, std::min(threads, tasks_.size()));
  std::vector<std::atomic<size_t>> taken(threads);
  std::atomic<size_t> arrivals{1};
  auto work = [&, caller = std::this_thread::get_id()] {
    Worker worker(*this, loops, traffic_ >= streaming_traffic());
    const size_t own = std::this_thread::get_id() == caller ? 0 : arrivals++;
    for (size_t k = 0; k < threads; ++k) {
      const size_t share = (own + k) % threads;
      const size_t begin = tasks_.size() * share / threads;
      const size_t end = tasks_.size() * (share + 1) / threads;
      for (size_t i; (i = begin + taken[share].fetch_add(1, std::memory_order_relaxed)) < end;)
        worker.run(tasks_[i]);
    }
  };
  run_on_threads(threads, std::ref(work));
}

}  // namespace collectives

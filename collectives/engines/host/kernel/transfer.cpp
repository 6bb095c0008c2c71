#include "transfer.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdlib>
#include <cstring>

#include "threads.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace collectives {
namespace {

using std::ptrdiff_t;
using std::size_t;

// A block is folded, then written to every target while it is still in the L1 cache.
constexpr size_t kBlock = 4096;
// Shorter rows are gathered into blocks, and not visited one by one.
constexpr size_t kLongRow = 256;
// What a thread takes at a time, in bytes of one operand.
constexpr size_t kTask = 32 * kBlock;
// Above this traffic, results leave the cache before anyone reads them, so they bypass it.
constexpr size_t kStreamingTraffic = size_t{48} << 20;

// torch.set_flush_denormal and XLA's threads flush subnormals, which would change the bits.
class StandardArithmetic {
#if defined(__x86_64__)
  unsigned saved_ = _mm_getcsr();

 public:
  StandardArithmetic() { _mm_setcsr(_MM_MASK_MASK); }
  ~StandardArithmetic() { _mm_setcsr(saved_); }
#else
  std::fenv_t saved_;

 public:
  StandardArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardArithmetic() { std::fesetenv(&saved_); }
#endif
};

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
    case 1: return copy_each<1>(to, to_step, from, from_step, count);
    case 2: return copy_each<2>(to, to_step, from, from_step, count);
    case 4: return copy_each<4>(to, to_step, from, from_step, count);
    case 8: return copy_each<8>(to, to_step, from, from_step, count);
    default: return copy_each<16>(to, to_step, from, from_step, count);
  }
}

}  // namespace

void Batch::add(const Shape& shape, const std::vector<size_t>& extents,
                const std::vector<char*>& origins, const std::vector<ptrdiff_t>& strides) {
  const size_t dims = extents.size(), operands = origins.size();
  auto stride = [&](size_t operand, size_t dim) { return strides[operand * dims + dim]; };

  // Walk in the memory order of the first target, and merge the dims that all operands allow.
  size_t order[kMaxDims], elements = 1;
  for (size_t dim = 0; dim < dims; ++dim) order[dim] = dim;
  std::sort(order, order + dims, [&](size_t a, size_t b) {
    return std::abs(stride(shape.sources, a)) > std::abs(stride(shape.sources, b));
  });
  Transfer transfer{shape, 0, extents_.size(), origins_.size(), strides_.size()};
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
    elements *= extents[dim];
  }
  if (dims == 0) {
    transfer.dims = 1;
    extents_.push_back(1);
    strides_.insert(strides_.end(), operands, static_cast<ptrdiff_t>(shape.itemsize));
  }
  origins_.insert(origins_.end(), origins.begin(), origins.end());

  const size_t step = kTask / shape.itemsize;
  for (size_t begin = 0; begin < elements; begin += step)
    tasks_.push_back({transfers_.size(), begin, std::min(elements, begin + step)});
  transfers_.push_back(transfer);
  traffic_ += elements * shape.itemsize * operands;
}

class Batch::Worker {
 public:
  Worker(const Batch& batch, const Loops& loops)
      : batch_(batch), loops_(loops), streaming_(batch.traffic_ >= kStreamingTraffic) {}

  ~Worker() {
    if (streaming_) loops_.fence();
  }

  void run(const Task& task) {
    transfer_ = &batch_.transfers_[task.transfer];
    operands_ = transfer_->sources + transfer_->targets;
    extents_ = &batch_.extents_[transfer_->extents];
    last_ = transfer_->dims - 1;
    sources_.resize(transfer_->sources);

    const size_t row = extents_[last_], block = kBlock / transfer_->itemsize;
    const bool by_row = last_ == 0 || row * transfer_->itemsize >= kLongRow;
    for (size_t at = task.begin; at < task.end;) {
      size_t count = std::min(block, task.end - at);
      for (size_t dim = last_ + 1, rest = at; dim-- > 0; rest /= extents_[dim])
        index_[dim] = rest % extents_[dim];
      if (by_row) count = std::min(count, row - index_[last_]);
      run_block(count);
      at += count;
    }
  }

 private:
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

  // Calls visit(address, elements visited before, length) for each row in the next `count` elements.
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

  const char* read(size_t source, size_t count) {
    if (dense(source, count)) return address(source);
    const size_t size = transfer_->itemsize;
    gathered_.resize(std::max(gathered_.size(), transfer_->sources * kBlock));
    char* block = &gathered_[source * kBlock];
    each_row(source, count, [&](const char* row, size_t done, size_t length) {
      copy_strided(block + done * size, size, row, stride(source, last_), length, size);
    });
    return block;
  }

  void write(size_t target, size_t count, const char* block) const {
    const size_t size = transfer_->itemsize;
    if (!dense(target, count)) {
      return each_row(target, count, [&](char* row, size_t done, size_t length) {
        copy_strided(row, stride(target, last_), block + done * size, size, length, size);
      });
    }
    char* to = address(target);
    if (to == block) return;
    if (streaming_) return loops_.stream(to, block, count * size);
    std::memcpy(to, block, count * size);
  }

  void run_block(size_t count) {
    for (size_t source = 0; source < transfer_->sources; ++source)
      sources_[source] = read(source, count);
    const char* block = sources_[0];
    if (transfer_->fold) {
      transfer_->fold(sources_.data(), sources_.size(), folded_, count * transfer_->itemsize,
                      transfer_->scaling);
      block = folded_;
    }
    for (size_t target = transfer_->sources; target < operands_; ++target)
      write(target, count, block);
  }

  const Batch& batch_;
  const Loops& loops_;
  const bool streaming_;
  StandardArithmetic arithmetic_;
  const Transfer* transfer_;
  const size_t* extents_;
  size_t operands_, last_, index_[kMaxDims];
  std::vector<const char*> sources_;
  std::vector<char> gathered_;
  alignas(64) char folded_[kBlock];
};

void Batch::run(const Loops& loops, size_t threads) const {
  std::atomic<size_t> next{0};
  auto work = [&] {
    Worker worker(*this, loops);
    for (size_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < tasks_.size();)
      worker.run(tasks_[i]);
  };
  run_on_threads(std::min(threads, tasks_.size()), std::ref(work));
}

}  // namespace collectives

#include "operation.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "arithmetic.h"
#include "transfer.h"
#include "variants.h"

namespace collectives {

using std::size_t;

bool Shape::sane() const {
  constexpr Length kMost = Length{1} << 30;
  Length product = 1;
  for (size_t dim = 0; dim < dims; ++dim) {
    if (lengths[dim] < 0 || lengths[dim] > kMost) return false;
    if ((product *= std::max<Length>(lengths[dim], 1)) > kMost) return false;
  }
  return true;
}

size_t Shape::elements(size_t first) const {
  return std::accumulate(lengths + first, lengths + dims, size_t{1}, std::multiplies<>());
}

bool Shape::operator==(const Shape& other) const {
  return std::equal(lengths, lengths + dims, other.lengths, other.lengths + other.dims);
}

bool Operation::fits() const {
  const Shape& first = sources_[0].shape;
  const int free_dim = rule_.stack ? -1 : rule_.concat_dim;
  for (size_t source = 0; source < count_; ++source) {
    const Shape& shape = sources_[source].shape;
    if (shape.dims != first.dims) return false;
    for (size_t dim = 0; dim < shape.dims; ++dim)
      if (shape.lengths[dim] != first.lengths[dim] && int(dim) != free_dim) return false;
    if (!sizes_) continue;
    const Length* row = sizes_ + source * members_;
    Length left = shape.lengths[rule_.split_dim];
    for (size_t receiver = 0; receiver < members_; left -= row[receiver++])
      if (row[receiver] < 0 || row[receiver] > left) return false;
    if (left) return false;
    if (rule_.split_dim != free_dim && !std::equal(row, row + members_, sizes_)) return false;
  }
  return true;
}

Length Operation::share(size_t source, size_t receiver) const {
  if (sizes_) return sizes_[source * members_ + receiver];
  const size_t length = sources_[source].shape.lengths[rule_.split_dim];
  return length / members_ + (receiver < length % members_);
}

Length Operation::share_start(size_t source, size_t receiver) const {
  if (const Length* row = sizes_ ? sizes_ + source * members_ : nullptr)
    return std::accumulate(row, row + receiver, Length{0});
  const size_t length = sources_[source].shape.lengths[rule_.split_dim];
  return receiver * (length / members_) + std::min(receiver, length % members_);
}

Shape Operation::piece(size_t source, size_t receiver) const {
  Shape shape = sources_[source].shape;
  if (rule_.split_dim >= 0) shape.lengths[rule_.split_dim] = share(source, receiver);
  if (rule_.stack) {
    Length* at = shape.lengths + rule_.concat_dim;
    std::copy_backward(at, shape.lengths + shape.dims, shape.lengths + shape.dims + 1);
    *at = 1;
    ++shape.dims;
  }
  return shape;
}

Length Operation::joined_length(size_t source, size_t receiver) const {
  if (rule_.stack) return 1;
  if (rule_.concat_dim == rule_.split_dim) return share(source, receiver);
  return sources_[source].shape.lengths[rule_.concat_dim];
}

Shape Operation::result(Senders senders, size_t receiver) const {
  Shape shape = piece(senders.first, receiver);
  for (size_t k = 1; rule_.concat_dim >= 0 && k < senders.count; ++k)
    shape.lengths[rule_.concat_dim] += joined_length(senders.first + k, receiver);
  return shape;
}

void Operation::run(Senders senders, size_t receiver, const Dense* targets, size_t count) const {
  if (rule_.concat_dim < 0) return transfer(senders, receiver, targets, count, 0);
  Length start = 0;
  for (size_t source = senders.first; source < senders.first + senders.count; ++source) {
    transfer({source, 1}, receiver, targets, count, start);
    start += joined_length(source, receiver);
  }
}

// The senders' pieces, reduced if the rule says so, go to `start` along the joined dim.
void Operation::transfer(Senders senders, size_t receiver, const Dense* targets, size_t count,
                         Length start) const {
  const Shape box = piece(senders.first, receiver);
  const size_t bytes = box.elements() * rule_.itemsize;
  if (!bytes) return;
  // Only pieces that are split differ from their source's shape, and those are never stacked.
  const Shape &from = rule_.stack ? box : sources_[senders.first].shape, &to = targets[0].shape;
  size_t from_offset = 0, to_offset = 0;
  if (rule_.split_dim >= 0)
    from_offset = share_start(senders.first, receiver) * from.elements(rule_.split_dim + 1);
  if (rule_.concat_dim >= 0) to_offset = start * to.elements(rule_.concat_dim + 1);

  thread_local std::vector<Run> runs;
  runs.clear();
  for (size_t k = 0; k < senders.count; ++k)
    runs.push_back({sources_[senders.first + k].at + from_offset * rule_.itemsize, 0});
  for (size_t k = 0; k < count; ++k) runs.push_back({targets[k].at + to_offset * rule_.itemsize, 0});
  const Scaling scaling{nullptr, double(senders.count)};

  const size_t outer_dims = std::max({rule_.split_dim, rule_.concat_dim, 0});
  if (box.elements(outer_dims) == box.elements()) {  // each piece is one run of memory
    if (!rule_.fold) {
      for (size_t k = 0; k < count; ++k) std::memmove(runs[1 + k].at, runs[0].at, bytes);
      return;
    }
    const StandardArithmetic arithmetic;
    return rule_.fold({runs.data(), senders.count, &runs[senders.count], count, bytes}, scaling);
  }
  std::vector<size_t> extents;
  std::vector<char*> origins;
  std::vector<std::ptrdiff_t> strides;
  for (size_t dim = 0; dim < box.dims; ++dim)
    if (box.lengths[dim] != 1) extents.push_back(box.lengths[dim]);
  for (size_t k = 0; k < runs.size(); ++k) {
    origins.push_back(runs[k].at);
    for (size_t dim = 0; dim < box.dims; ++dim)
      if (box.lengths[dim] != 1)
        strides.push_back((k < senders.count ? from : to).elements(dim + 1) * rule_.itemsize);
  }
  Batch batch;
  batch.add({rule_.itemsize, senders.count, count, rule_.fold, scaling}, extents, origins, strides);
  batch.end_group();
  batch.run(current_variant(), 1);
}

}  // namespace collectives

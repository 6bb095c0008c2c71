// The replay of a collective on ranks, by the eager protocol. The fields are those of `RankKind` in
// groups/replay.py.
//
// It writes the frame that Python would, so ranks may mix the two. Once that frame is shared, it
// goes on only where Python would too. Otherwise it hands the frames over, with nothing written.
#include <cstring>
#include <set>
#include <string>

#include "replays.h"

namespace collectives {
namespace {

using std::size_t;

constexpr size_t kNumberBytes = 9;  // a tag, then a double or an int64
constexpr size_t kAlignment = 16;

size_t aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

// Where things lie in one rank's frame.
struct Layout {
  explicit Layout(nb::handle fields)
      : lengths_at(nb::cast<size_t>(fields.attr("lengths_at"))),
        payload_at(nb::cast<size_t>(fields.attr("payload_at"))),
        gives(nb::cast<bool>(fields.attr("gives"))),
        has_out(nb::cast<bool>(fields.attr("has_out"))) {}
  size_t lengths_at, payload_at;
  bool gives, has_out;
};

// The three lengths that follow the digest.
struct Prefix {
  std::uint32_t header, scalars, scalars_at;
};

class RankKind {
 public:
  explicit RankKind(nb::handle fields)
      : arguments_(fields),
        x_(fields.attr("x")),
        out_(fields.attr("out")),
        result_(fields.attr("result")),
        senders_(read_senders(fields.attr("senders"))),
        rank_(nb::cast<size_t>(fields.attr("rank"))),
        digest_bytes_(nb::cast<size_t>(fields.attr("digest_bytes"))),
        payload_end_(nb::cast<size_t>(fields.attr("payload_end"))),
        frame_bytes_(nb::cast<size_t>(fields.attr("frame_bytes"))),
        out_is_x_(nb::cast<bool>(fields.attr("out_is_x"))),
        has_sizes_(nb::cast<bool>(fields.attr("has_sizes"))),
        return_sizes_(nb::cast<bool>(fields.attr("return_sizes"))),
        numbers_(nb::str(fields.attr("numbers")).c_str()),
        checks_(nb::cast<nb::tuple>(fields.attr("checks"))),
        inherit_(fields.attr("inherit")) {
    const auto opening = nb::cast<nb::bytes>(fields.attr("opening"));
    opening_.assign(opening.c_str(), opening.size());
    for (nb::handle rule : fields.attr("rules")) rules_.push_back(read_rule(rule));
    for (nb::handle dims : fields.attr("dims")) dims_.push_back(nb::cast<size_t>(dims));
    for (nb::handle layout : fields.attr("layouts")) layouts_.emplace_back(layout);
    for (const Layout& layout : layouts_) width_ += layout.gives;
  }

  // This rank's side of one call.
  struct Call {
    std::vector<Located> x, out;
    std::vector<Length> lengths;
  };

  Match locate(const PythonCall& given, Call& call) const {
    const nb::handle x = given[1], out = given[2];
    nb::handle sizes;
    if (!arguments_.match(given, sizes) || out_is_x_ != (out.is(x) && !x.is_none()))
      return Match::other_kind;
    const bool receives = senders_[rank_].count;
    call.x.resize(x_.leaves.size());
    call.out.resize(out_is_x_ ? 0 : out_.leaves.size());
    Match match = x_.locate(x, out_is_x_ && receives, call.x.data());
    if (match == Match::found && !out_is_x_) match = out_.locate(out, receives, call.out.data());
    if (match != Match::found) return match;

    const auto append = [&](const Located& tensor) {
      const Shape& shape = tensor.dense.shape;
      call.lengths.insert(call.lengths.end(), shape.lengths, shape.lengths + shape.dims);
    };
    const Layout& own = layouts_[rank_];
    call.lengths.reserve(2 * Shape::kMostDims);
    size_t end = own.payload_at, scalars = 0;
    for (size_t leaf = 0; own.gives && leaf < rules_.size(); ++leaf) {
      append(call.x[leaf]);
      if (is_number(leaf))
        scalars += kNumberBytes;
      else
        end += aligned(call.x[leaf].dense.shape.elements() * rules_[leaf].itemsize);
    }
    if (sizes && !read_sizes(sizes, layouts_.size(), call.lengths)) return Match::declined;
    if (own.has_out) append(out_is_x_ ? call.x[0] : call.out[0]);
    if (end > payload_end_ || end + scalars > frame_bytes_) return Match::declined;
    if (!avoided.empty() && avoided.count(call.lengths)) return Match::other_kind;
    if (out_is_x_ && overlap(call.x)) return Match::declined;
    return all_pass(checks_) ? Match::found : Match::other_kind;
  }

  // Fills this rank's frame, and returns the bytes used.
  size_t write(const Call& call, char* frame) const {
    const Layout& own = layouts_[rank_];
    std::memcpy(frame, opening_.data(), opening_.size());
    std::copy_n(reinterpret_cast<const char*>(call.lengths.data()),
                call.lengths.size() * sizeof(Length), frame + own.lengths_at);
    size_t end = own.payload_at;
    for (size_t leaf = 0; own.gives && leaf < rules_.size(); ++leaf) {
      const Dense& source = call.x[leaf].dense;
      const size_t bytes = is_number(leaf) ? 0 : source.shape.elements() * rules_[leaf].itemsize;
      if (bytes) std::memcpy(frame + end, source.at, bytes);
      end += aligned(bytes);
    }
    const size_t scalars_at = end;
    for (size_t leaf = 0; own.gives && leaf < rules_.size(); ++leaf) {
      if (!is_number(leaf)) continue;
      frame[end] = x_.leaves[leaf].number;
      std::memcpy(frame + end + 1, &call.x[leaf].number, kNumberBytes - 1);
      end += kNumberBytes;
    }
    if (end > scalars_at) {
      const std::uint32_t span[] = {std::uint32_t(end - scalars_at), std::uint32_t(scalars_at)};
      std::memcpy(frame + digest_bytes_ + offsetof(Prefix, scalars), span, sizeof span);
    }
    return end;
  }

  // The result, from all ranks' frames; or `misses.shared`.
  nb::object finish(Call& call, const std::vector<char*>& frames, nb::handle x,
                    nb::handle out) const {
    const size_t size = layouts_.size(), leaves = rules_.size();
    Arrived arrived{std::vector<Dense>(leaves * width_), {}, {}, {}};
    if (numbers_.find_first_not_of('-') != numbers_.npos) arrived.numbers.resize(leaves * width_);
    for (size_t rank = 0, source = 0; rank < size; source += layouts_[rank++].gives)
      if (!read(frames[rank], rank, source, arrived)) return nb::borrow(misses.shared);
    const auto leaf_operation = [&](size_t leaf) {
      const Length* sizes = has_sizes_ ? arrived.sizes.data() : nullptr;
      return Operation(rules_[leaf], size, &arrived.sources[leaf * width_], width_, sizes);
    };
    for (size_t leaf = 0; leaf < leaves; ++leaf)
      if (!leaf_operation(leaf).fits()) return nb::borrow(misses.shared);
    for (const auto& [rank, shape] : arrived.outs)
      if (!(leaf_operation(0).result(senders_[rank], rank) == shape)) return nb::borrow(misses.shared);

    const Senders senders = senders_[rank_];
    if (!senders.count) return nb::none();
    std::vector<Located>& targets = out_is_x_ ? call.x : call.out;
    const bool fresh = targets.empty();
    targets.resize(leaves);
    for (size_t leaf = 0; leaf < leaves; ++leaf) {
      const Operation fitted = leaf_operation(leaf);
      const Shape shape = fitted.result(senders, rank_);
      if (fresh)
        result_.leaves[leaf].allocate(shape, targets[leaf]);
      else
        (out_is_x_ ? x_ : out_).leaves[leaf].announce(targets[leaf]);
      // In shared memory, a faulty peer could have changed this rank's lengths.
      if (!(targets[leaf].dense.shape == shape)) throw std::runtime_error("a frame has changed");
      fitted.run(senders, rank_, &targets[leaf].dense, 1);
    }
    nb::object result = fresh ? result_.build(targets.data()) : nb::borrow(out);
    if (fresh && !inherit_.is_none()) result = invoke(inherit_, result, x);
    if (!return_sizes_) return result;
    nb::list lengths;
    for (size_t source = 0; source < width_; ++source)
      lengths.append(leaf_operation(0).joined_length(source, rank_));
    return nb::make_tuple(result, lengths);
  }

  bool has_digest(const std::string& digest) const { return opening_.rfind(digest, 0) == 0; }

  // This rank's lengths in calls that proved too large on another rank.
  std::set<std::vector<Length>> avoided;

 private:
  struct Arrived {
    std::vector<Dense> sources;  // leaf by leaf
    std::vector<Located> numbers;
    std::vector<Length> sizes;
    std::vector<std::pair<size_t, Shape>> outs;
  };

  bool is_number(size_t leaf) const { return numbers_[leaf] != '-'; }

  bool overlap(const std::vector<Located>& tensors) const {
    if (tensors.size() < 2) return false;
    std::vector<std::pair<char*, size_t>> spans;
    for (size_t leaf = 0; leaf < tensors.size(); ++leaf) {
      const Dense& dense = tensors[leaf].dense;
      spans.emplace_back(dense.at, dense.shape.elements() * rules_[leaf].itemsize);
    }
    std::sort(spans.begin(), spans.end());
    const auto reaches = [](auto a, auto b) { return a.first + a.second > b.first; };
    return std::adjacent_find(spans.begin(), spans.end(), reaches) != spans.end();
  }

  // Nothing in a frame is trusted: each length is copied out once, and then checked.
  bool read(char* frame, size_t rank, size_t source, Arrived& into) const {
    if (std::memcmp(frame, opening_.data(), digest_bytes_)) return false;
    const Layout& layout = layouts_[rank];
    const char* lengths = frame + layout.lengths_at;
    const auto take = [&](Length* to, size_t count) {
      std::memcpy(to, lengths, count * sizeof(Length));
      lengths += count * sizeof(Length);
    };
    Prefix prefix;
    std::memcpy(&prefix, frame + digest_bytes_, sizeof prefix);
    size_t end = layout.payload_at, scalars = 0;
    for (size_t leaf = 0; layout.gives && leaf < rules_.size(); ++leaf) {
      Dense& dense = into.sources[leaf * width_ + source];
      if (is_number(leaf)) {
        const size_t at = prefix.scalars_at + scalars;
        Located& number = into.numbers[leaf * width_ + source];
        if (at + kNumberBytes > frame_bytes_ || !read_number(frame + at, leaf, number)) return false;
        dense.at = reinterpret_cast<char*>(&number.number);
        scalars += kNumberBytes;
        continue;
      }
      take(dense.shape.lengths, dense.shape.dims = dims_[leaf]);
      if (!dense.shape.sane()) return false;
      dense.at = frame + end;
      if ((end += aligned(dense.shape.elements() * rules_[leaf].itemsize)) > payload_end_) return false;
    }
    if (scalars != prefix.scalars || (scalars && prefix.scalars_at != end)) return false;
    if (has_sizes_ && layout.gives) {
      into.sizes.resize(into.sizes.size() + layouts_.size());
      take(&into.sizes[source * layouts_.size()], layouts_.size());
    }
    if (layout.has_out && senders_[rank].count) {
      Shape& shape = into.outs.emplace_back(rank, Shape{}).second;
      take(shape.lengths, shape.dims = dims_[0] + rules_[0].stack);
    }
    return true;
  }

  bool read_number(const char* at, size_t leaf, Located& into) const {
    const char tag = *at;
    std::memcpy(&into.number, at + 1, kNumberBytes - 1);
    if (tag == 'd') return numbers_[leaf] == 'd';
    const std::int64_t value = into.number.integer;
    promote(into, tag, numbers_[leaf]);
    return (tag == 'q' || tag == '?') && value < kLargestInteger && value > -kLargestInteger;
  }

  Arguments arguments_;
  Pattern x_, out_, result_;
  std::vector<Senders> senders_;  // by rank; none for one that receives nothing
  size_t rank_, digest_bytes_, payload_end_, frame_bytes_, width_ = 0;
  bool out_is_x_, has_sizes_, return_sizes_;
  std::string numbers_, opening_;  // the tag of each leaf's result, or '-' for a tensor
  nb::object checks_, inherit_;
  std::vector<Rule> rules_;
  std::vector<size_t> dims_;
  std::vector<Layout> layouts_;
};

// What a replay uses of its communicator. The order is that of `Hooks` in groups/replay.py.
enum Hook { kReplays, kPython, kAbort, kCommunicator, kQueue, kBegin, kInside, kAcquire,
            kRelease, kFinished, kFrame, kShare, kStartShare };

struct Hooks {
  nb::handle tuple;
  nb::handle operator[](Hook hook) const { return PyTuple_GET_ITEM(tuple.ptr(), hook); }
};

// The turn on the queue of collectives, as `WorkQueue.run` takes it; but only if the group is idle.
class Turn {
 public:
  Turn(Hooks hooks, nb::handle operation) : hooks_(hooks) {
    static const nb::handle kLast = PyUnicode_InternFromString("last");
    if (PySet_GET_SIZE(hooks[kInside].ptr()) || !nb::getattr(hooks[kQueue], kLast).is_none()) return;
    const nb::object entry = invoke(hooks[kBegin], operation);
    const nb::int_ thread(PyThread_get_thread_ident());
    if (invoke(hooks[kAcquire], nb::bool_(false)).ptr() != Py_True) return;
    PySet_Add(hooks[kInside].ptr(), (thread_ = thread).ptr());
    set_blocking(entry);
  }
  Turn(const Turn&) = delete;
  ~Turn() {
    if (!thread_) return;
    set_blocking(nb::none());
    PySet_Discard(hooks_[kInside].ptr(), thread_.ptr());
    Py_XDECREF(PyObject_CallNoArgs(hooks_[kRelease].ptr()));
  }
  explicit operator bool() const { return thread_.is_valid(); }

 private:
  void set_blocking(nb::handle entry) const {
    static const nb::handle kBlocking = PyUnicode_InternFromString("blocking");
    PyObject_SetAttr(hooks_[kQueue].ptr(), kBlocking.ptr(), entry.ptr());
  }

  Hooks hooks_;
  nb::object thread_;
};

class RankReplays : public Kinds<RankKind> {
 public:
  RankReplays(size_t size, size_t frame_bytes) : size_(size), frame_bytes_(frame_bytes) {}

  // For the holder of the turn. A call that is not `blocking` may miss before its frames are in.
  nb::object replay(Hooks hooks, const PythonCall& given, bool blocking) {
    static const nb::handle kTimeout = PyUnicode_InternFromString("timeout");
    static const nb::handle kPatience = PyUnicode_InternFromString("patience");
    return first([&](RankKind& kind) {
      RankKind::Call call;
      if (const Match match = kind.locate(given, call); match != Match::found) return miss(match);
      const nb::object frame = invoke(hooks[kFrame]);
      if (frame.is_none()) return miss(Match::declined);  // the link is closed
      const nb::int_ used(kind.write(call, address(frame)));
      ++count;
      nb::object shared =
          blocking ? invoke(hooks[kShare], used, nb::getattr(hooks[kCommunicator], kTimeout))
                   : invoke(hooks[kStartShare], used, nb::getattr(hooks[kQueue], kPatience));
      nb::object result = nb::borrow(misses.shared);
      if (!shared.is_none()) {
        std::vector<char*> addresses(size_);
        for (size_t rank = 0; rank < size_; ++rank) addresses[rank] = address(shared[rank]);
        result = kind.finish(call, addresses, given[1], given[2]);
      }
      if (!result.is(misses.shared)) return result;
      frames = std::move(shared);
      missed_ = entries();
      missed_kind_ = &kind;
      missed_lengths_ = std::move(call.lengths);
      return result;
    });
  }

  // After `misses.shared`: leave calls with these lengths to Python, which knows their plan.
  void avoid() {
    if (!missed_kind_) return;
    if (missed_kind_->avoided.size() == kMostAvoided) missed_kind_->avoided.clear();
    missed_kind_->avoided.insert(missed_lengths_);
  }

  // After `misses.shared`: whether the kind that missed has this digest.
  bool missed_with(const nb::bytes& digest) const {
    return missed_kind_ && missed_kind_->has_digest({digest.c_str(), digest.size()});
  }

  size_t count = 0;  // of the calls whose first frame it has shared
  nb::object frames = nb::none();  // of the last `misses.shared`

 private:
  static constexpr size_t kMostAvoided = 256;

  char* address(nb::handle frame) const {
    Dense dense;
    if (!read_array(frame, false, dense) || dense.shape.elements() < frame_bytes_)
      throw std::invalid_argument("a frame is not a dense array of frame_bytes");
    return dense.at;
  }

  size_t size_, frame_bytes_;
  Entries missed_;  // keeps the kind alive
  RankKind* missed_kind_ = nullptr;
  std::vector<Length> missed_lengths_;
};

// `call(operation, x, out, async_op, **arguments)`. On a miss it calls `Communicator.operate`: after
// `misses.shared`, still holding the turn.
nb::object call_on_ranks(nb::handle state, const PythonCall& call) {
  const Hooks hooks{state};
  const bool blocking = call[3].ptr() == Py_False;
  nb::object result = nb::borrow(misses.declined);
  if (blocking || (call[3].ptr() == Py_True && !hooks[kStartShare].is_none())) {
    if (const Turn turn{hooks, call[0]}) {
      try {
        result = nb::inst_ptr<RankReplays>(hooks[kReplays])->replay(hooks, call, blocking);
      } catch (nb::python_error& error) {
        invoke(hooks[kAbort], error.value());
        throw;
      } catch (const std::exception& error) {
        invoke(hooks[kAbort], nb::handle(PyExc_RuntimeError)(error.what()));
        throw;
      }
      if (result.is(misses.shared)) return call.forward(hooks[kPython], result);
    }
  }
  if (is_miss(result)) return call.forward(hooks[kPython], result);
  return blocking ? result : invoke(hooks[kFinished], result);
}

}  // namespace

void define_ranks(nb::module_& module) {
  nb::class_<RankReplays>(module, "RankReplays")
      .def(nb::init<size_t, size_t>())
      .def("add", [](RankReplays& self, nb::handle key, nb::handle kind) { self.add(key, kind); })
      .def("forget", [](RankReplays& self) { self.clear(); })
      .def("in_front_of", [](const RankReplays&, nb::tuple hooks) { return function_of<call_on_ranks, 4>(hooks); })
      .def_ro("count", &RankReplays::count)
      .def("missed_with", &RankReplays::missed_with)
      .def("avoid", &RankReplays::avoid)
      .def("take_frames", [](RankReplays& self) { return std::exchange(self.frames, nb::none()); });
}

}  // namespace collectives

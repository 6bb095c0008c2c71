// The replay of `send` and `recv` of one tensor, on a link with mailboxes. The fields are those of
// `MessageKind` in groups/messages.py, and the format is that of groups/inbox.py.
//
// A send starts only once there are boxes for all of its message, and a receive gives boxes back
// only once it has all. So a replay that declines leaves the ring as it was. It needs no turn on a
// queue either: it acts only if the group is idle, and holds the GIL while it does.
#include <cstring>
#include <string>

#include "replays.h"

namespace collectives {
namespace {

using std::size_t;

struct MessageKind {
  explicit MessageKind(nb::handle fields)
      : value(fields.attr("value")),
        result(fields.attr("result")),
        tag_at(nb::cast<size_t>(fields.attr("tag_at"))),
        packed_at(nb::cast<size_t>(fields.attr("packed_at"))),
        first_bytes(nb::cast<size_t>(fields.attr("first_bytes"))),
        alone_from(nb::cast<size_t>(fields.attr("alone_from"))),
        checks(nb::cast<nb::tuple>(fields.attr("checks"))) {
    const auto bytes = nb::cast<nb::bytes>(fields.attr("opening"));
    opening.assign(bytes.c_str(), bytes.size());
  }

  // Where the payload starts in the first box, and how much of it lies there.
  std::pair<size_t, size_t> first_part(size_t dims, size_t bytes) const {
    const size_t start = opening.size() + dims * sizeof(Length);
    return {start, bytes < alone_from ? std::min(bytes, first_bytes - start) : 0};
  }

  std::uint64_t packed(size_t bytes) const { return bytes < alone_from ? bytes : 0; }

  // Whether a message is of this kind and has this tag, whatever its lengths.
  bool opens(const char* box, std::int64_t tag) const {
    const auto same = [&](size_t from, size_t to) {
      return !std::memcmp(box + from, opening.data() + from, to - from);
    };
    return !std::memcmp(box + tag_at, &tag, sizeof tag) && same(0, tag_at) &&
           same(tag_at + sizeof tag, packed_at) &&
           same(packed_at + sizeof(std::uint64_t), opening.size());
  }

  Pattern value, result;  // x or `out`; and what a receive allocates
  size_t tag_at, packed_at, first_bytes, alone_from;
  nb::object checks;
  mutable bool met_large = false;  // until Python records the kind again, after a small message
  std::string opening;  // the prefix and the header, up to the lengths
};

// One direction of a link's mailboxes. The functions are those of `Mailboxes` in transports/wire.py.
class MessageReplays : public Kinds<MessageKind> {
 public:
  MessageReplays(nb::object next_box, nb::object advance, size_t box_bytes, size_t boxes, nb::tuple busy)
      : next_box_(next_box), advance_(advance), busy_(busy), box_bytes_(box_bytes), boxes_(boxes) {}

  nb::object send(nb::handle x, nb::handle peer, nb::handle tag_object) const {
    std::int64_t tag;
    if (!plain(peer, tag_object, tag)) return miss(Match::declined);
    return first([&](const MessageKind& kind) {
      Located source;
      if (const Match match = kind.value.locate(x, false, &source); match != Match::found)
        return miss(match);
      const Shape& shape = source.dense.shape;
      const size_t bytes = shape.elements() * kind.value.leaves[0].itemsize;
      const auto [start, inside] = kind.first_part(shape.dims, bytes);
      const size_t count = boxes_for(bytes - inside);
      if (count > boxes_ || !wait_for(peer, count - 1)) return miss(Match::declined);

      char* opening = box(peer, 0);
      if (!opening) return miss(Match::declined);
      const std::uint64_t packed = kind.packed(bytes);
      std::memcpy(opening, kind.opening.data(), kind.opening.size());
      std::memcpy(opening + kind.tag_at, &tag, sizeof tag);
      std::memcpy(opening + kind.packed_at, &packed, sizeof packed);
      std::memcpy(opening + kind.opening.size(), shape.lengths, shape.dims * sizeof(Length));
      std::copy_n(source.dense.at, inside, opening + start);
      invoke(advance_, peer, nb::int_(1));
      for (size_t done = inside; done < bytes; done += box_bytes_) {
        char* next = box(peer, 0);
        if (!next) throw std::runtime_error("a peer has taken back a box that it had emptied");
        std::copy_n(source.dense.at + done, std::min(box_bytes_, bytes - done), next);
        invoke(advance_, peer, nb::int_(1));
      }
      return nb::object(nb::none());
    });
  }

  nb::object recv(nb::handle out, nb::handle peer, nb::handle tag_object) const {
    std::int64_t tag;
    if (!plain(peer, tag_object, tag)) return miss(Match::declined);
    return first([&](const MessageKind& kind) {
      Located target;
      if (const Match match = kind.value.locate(out, true, &target); match != Match::found)
        return miss(match);
      if (!all_pass(kind.checks)) return miss(Match::other_kind);
      // Python gets ready for a large message while that is on its way, so this must not wait.
      const Access& access = kind.result.leaves[0];
      if (!out.is_none() && boxes_for(target.dense.shape.elements() * access.itemsize) > boxes_)
        return miss(Match::declined);
      if (out.is_none() && kind.met_large) return miss(Match::other_kind);
      const char* opening = wait_for(peer, 0);
      if (!opening) return miss(Match::declined);
      Shape shape, still;
      if (!read_shape(kind, opening, tag, shape)) return miss(Match::other_kind);
      const size_t bytes = shape.elements() * access.itemsize;
      const auto [start, inside] = kind.first_part(shape.dims, bytes);
      const size_t count = boxes_for(bytes - inside);
      if ((kind.met_large = count > boxes_)) return miss(Match::declined);
      if (out.is_none()) access.allocate(shape, target);
      if (!(target.dense.shape == shape)) return miss(Match::declined);
      if (!out.is_none()) kind.value.leaves[0].announce(target);
      // Either may have let another thread run, and take the message.
      opening = idle() ? box(peer, 0) : nullptr;
      if (!opening || !read_shape(kind, opening, tag, still) || !(still == shape))
        return miss(Match::declined);

      std::copy_n(opening + start, inside, target.dense.at);
      for (size_t ahead = 1, done = inside; done < bytes; ++ahead, done += box_bytes_) {
        const char* next = box(peer, ahead);
        if (!next) return miss(Match::declined);
        std::copy_n(next, std::min(box_bytes_, bytes - done), target.dense.at + done);
      }
      invoke(advance_, peer, nb::int_(count));
      return out.is_none() ? access.finished(target) : nb::borrow(out);
    });
  }

 private:
  static bool plain(nb::handle peer, nb::handle tag, std::int64_t& into) {
    return PyLong_CheckExact(peer.ptr()) && PyLong_CheckExact(tag.ptr()) && nb::try_cast(tag, into);
  }

  static bool read_shape(const MessageKind& kind, const char* box, std::int64_t tag, Shape& into) {
    if (!kind.opens(box, tag)) return false;
    const Access& access = kind.result.leaves[0];
    std::memcpy(into.lengths, box + kind.opening.size(), (into.dims = access.dims) * sizeof(Length));
    std::uint64_t packed;
    std::memcpy(&packed, box + kind.packed_at, sizeof packed);
    return into.sane() && packed == kind.packed(into.elements() * access.itemsize);
  }

  bool idle() const {
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(busy_.ptr()); ++k)
      if (PyObject_Length(PyTuple_GET_ITEM(busy_.ptr(), k))) return false;
    return true;
  }

  // The first box, and those of the bytes that are not in it.
  size_t boxes_for(size_t rest) const { return 1 + (rest + box_bytes_ - 1) / box_bytes_; }

  // A box that is ready, or gets ready within microseconds. Only `wait` lets other threads run.
  char* box(nb::handle peer, size_t ahead, bool wait = false) const {
    const nb::object array = invoke(next_box_, peer, nb::int_(ahead), nb::bool_(wait));
    Dense dense;
    return read_array(array, true, dense) && dense.shape.elements() >= box_bytes_ ? dense.at : nullptr;
  }

  // As `box`, after a short wait, if the group is idle before and after that.
  char* wait_for(nb::handle peer, size_t ahead) const {
    char* found = idle() ? box(peer, ahead, true) : nullptr;
    return idle() ? found : nullptr;
  }

  nb::object next_box_, advance_, busy_;  // the last are containers, all empty when it is idle
  size_t box_bytes_, boxes_;
};

}  // namespace

void define_messages(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<MessageReplays>(module, "MessageReplays")
      .def(nb::init<nb::object, nb::object, size_t, size_t, nb::tuple>())
      .def("add", [](MessageReplays& self, nb::handle key, nb::handle kind) { self.add(key, kind); })
      .def("send", &MessageReplays::send, any, any, any)
      .def("recv", &MessageReplays::recv, any, any, any);
}

}  // namespace collectives

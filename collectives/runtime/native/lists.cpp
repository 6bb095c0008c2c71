// The replay of a call on a list. The fields are those of `ListKind` in lists/replay.py.
#include "replays.h"

namespace collectives {
namespace {

using std::size_t;

class ListKind {
 public:
  explicit ListKind(nb::handle fields)
      : arguments_(fields),
        senders_(read_senders(fields.attr("senders"))),
        rooted_(nb::cast<bool>(fields.attr("rooted"))),
        in_place_(nb::cast<bool>(fields.attr("in_place"))),
        same_results_(nb::cast<bool>(fields.attr("same_results"))),
        most_bytes_(nb::cast<size_t>(fields.attr("most_bytes"))),
        checks_(nb::cast<nb::tuple>(fields.attr("checks"))),
        inherit_(fields.attr("inherit")) {
    for (nb::handle rule : fields.attr("rules")) rules_.push_back(read_rule(rule));
    for (nb::handle member : fields.attr("members")) members_.emplace_back(member);
    for (nb::handle result : fields.attr("results")) results_.emplace_back(result);
    for (nb::handle out : fields.attr("outs")) outs_.emplace_back(out);
    for (size_t member = 0; member < senders_.size(); ++member)
      if (senders_[member].count) receivers_.push_back(member);
  }

  nb::object replay(const PythonCall& call) const {
    const nb::handle members = call[1], out = call[2];
    nb::handle sizes;
    const size_t width = members_.size(), count = receivers_.size(), leaves = rules_.size();
    if (!arguments_.match(call, sizes) || !is_list(members, width) ||
        (outs_.empty() ? !out.is_none() : !rooted_ && !is_list(out, count)))
      return miss(Match::other_kind);

    // Leaf by leaf, as in a plan.
    std::vector<Located> located((width + count) * leaves);
    Located *sources = located.data(), *targets = sources + width * leaves;
    for (size_t k = 0; k < width; ++k)
      if (const Match match = members_[k].locate(members[k], false, sources + k, width);
          match != Match::found)
        return miss(match);
    std::vector<Length> table;
    if ((sizes && !read_table(sizes, table)) || !all_pass(checks_)) return miss(Match::declined);

    std::vector<Dense> dense(located.size());
    Dense* results = dense.data() + width * leaves;
    const auto leaf_operation = [&](size_t leaf) {
      const Length* rows = sizes ? table.data() : nullptr;
      return Operation(rules_[leaf], senders_.size(), &dense[leaf * width], width, rows);
    };
    size_t bytes = 0;
    for (size_t leaf = 0; leaf < leaves; ++leaf) {
      for (size_t k = 0, at = leaf * width; k < width; ++k, ++at) {
        if (const char tag = members_[k].leaves[leaf].number)
          promote(sources[at], tag, results_[0].leaves[leaf].number);
        dense[at] = sources[at].dense;
        bytes += dense[at].shape.elements() * rules_[leaf].itemsize;
      }
      const Operation fitted = leaf_operation(leaf);
      if (!fitted.fits()) return miss(Match::declined);
      for (size_t k = 0, at = leaf * count; k < count; ++k, ++at) {
        results[at].shape = fitted.result(senders_[receivers_[k]], receivers_[k]);
        bytes += results[at].shape.elements() * rules_[leaf].itemsize;
      }
    }
    if (bytes > most_bytes_) return miss(Match::declined);

    for (size_t k = 0; k < outs_.size(); ++k)
      if (const Match match = outs_[k].locate(rooted_ ? out : out[k], true, targets + k, count);
          match != Match::found)
        return miss(match);
    for (size_t at = 0; at < count * leaves; ++at) {
      if (outs_.empty())
        results_[at % count].leaves[at / count].allocate(results[at].shape, targets[at]);
      else if (!(targets[at].dense.shape == results[at].shape))
        return miss(Match::declined);
      results[at].at = targets[at].dense.at;
    }
    if (!outs_.empty() && overlap(dense)) return miss(Match::declined);
    for (size_t at = 0; !outs_.empty() && at < count * leaves; ++at)
      outs_[at % count].leaves[at / count].announce(targets[at]);

    for (size_t leaf = 0; leaf < leaves; ++leaf) {
      const size_t step = same_results_ ? count : 1;  // computed once, and written to all
      for (size_t k = 0; k < count; k += step)
        leaf_operation(leaf).run(senders_[receivers_[k]], receivers_[k],
                                 &results[leaf * count + k], step);
    }
    if (!outs_.empty()) return nb::borrow(out);
    return gathered(targets, members);
  }

 private:
  static bool is_list(nb::handle value, size_t length) {
    return PyList_CheckExact(value.ptr()) && size_t(PyList_GET_SIZE(value.ptr())) == length;
  }

  // An all_to_all has a row for each member, and the other operations one for all.
  bool read_table(nb::handle given, std::vector<Length>& into) const {
    const nb::object sizes = as_list(given);
    const bool rows = rules_[0].concat_dim >= 0;
    if (rows && !is_list(sizes, members_.size())) return false;
    for (size_t k = 0; k < members_.size(); ++k)
      if (!read_sizes(rows ? sizes[k] : sizes, senders_.size(), into)) return false;
    return true;
  }

  // Whether a result shares memory with another array, other than a source that it may overwrite.
  bool overlap(const std::vector<Dense>& arrays) const {
    const size_t width = members_.size(), count = receivers_.size(), first = width * rules_.size();
    const auto end = [&](size_t at) {
      const size_t leaf = at < first ? at / width : (at - first) / count;
      return arrays[at].at + arrays[at].shape.elements() * rules_[leaf].itemsize;
    };
    std::vector<std::pair<char*, char*>> spans;
    for (size_t at = 0; at < arrays.size(); ++at) spans.emplace_back(arrays[at].at, end(at));
    for (size_t at = first; at < spans.size(); ++at) {
      const size_t own = (at - first) / count * width + receivers_[(at - first) % count];
      for (size_t other = 0; other < at; ++other) {
        const bool shared = spans[at].first < spans[other].second && spans[other].first < spans[at].second;
        if (shared && !(in_place_ && other == own && spans[at] == spans[other])) return true;
      }
    }
    return false;
  }

  nb::object gathered(Located* targets, nb::handle members) const {
    const size_t count = receivers_.size();
    nb::list results;
    for (size_t member = 0, k = 0; member < senders_.size(); ++member) {
      if (!senders_[member].count) {
        if (!rooted_) results.append(nb::none());
        continue;
      }
      results.append(results_[k].build(targets + k, count));
      ++k;
    }
    const nb::object final = inherit_.is_none() ? results : invoke(inherit_, results, members);
    return rooted_ ? final[0] : final;
  }

  Arguments arguments_;
  std::vector<Senders> senders_;  // by member; none for one that receives nothing
  bool rooted_, in_place_, same_results_;
  size_t most_bytes_;
  nb::object checks_, inherit_;
  std::vector<Rule> rules_;
  std::vector<Pattern> members_, results_, outs_;
  std::vector<size_t> receivers_;
};

using ListReplays = Kinds<ListKind>;

// `call(operation, members, out, **arguments)`. The state is the replays and `ListPlanner.call`.
nb::object call_on_list(nb::handle state, const PythonCall& call) {
  const auto& replays = *nb::inst_ptr<ListReplays>(PyTuple_GET_ITEM(state.ptr(), 0));
  const nb::object result = replays.first([&](const ListKind& kind) { return kind.replay(call); });
  return is_miss(result) ? call.forward(PyTuple_GET_ITEM(state.ptr(), 1), result) : result;
}

}  // namespace

void define_lists(nb::module_& module) {
  nb::class_<ListReplays>(module, "ListReplays")
      .def(nb::init<>())
      .def("add", &ListReplays::add)
      .def("in_front_of", [](nb::handle self, nb::handle python) {
        return function_of<call_on_list, 3>(nb::make_tuple(self, python));
      });
}

}  // namespace collectives

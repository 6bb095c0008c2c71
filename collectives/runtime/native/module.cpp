// Replays small calls of a kind that Python has planned before, on tensors of any shape.
//
// A replay raises no error of its own. On any doubt it gives a `Miss`, and Python makes the call.
#include "replays.h"

NB_MODULE(_collectives_replay, m) {
  using namespace collectives;
  nb::set_leak_warnings(false);  // a dispatcher or a group may outlive the module

  import_numpy();
  m.attr("MOST_DIMS") = Shape::kMostDims;
  m.attr("MOST_NUMBERS") = kMostNumbers;
  m.def("configure", [](nb::handle plugins, nb::handle traces, nb::handle unknown,
                        nb::handle declined, nb::handle shared) {
    registry = plugins.inc_ref();
    active_traces = traces.inc_ref();
    misses = {unknown.inc_ref(), declined.inc_ref(), shared.inc_ref()};
  });
  define_lists(m);
  define_ranks(m);
  define_messages(m);
  define_recorder(m);
}

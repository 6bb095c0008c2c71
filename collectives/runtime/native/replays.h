// The recorded kinds of call of one dispatcher, group or mailbox, the newest first.
#pragma once

#include <algorithm>
#include <memory>

#include "values.h"

namespace collectives {

// Python code runs in the midst of a replay, and may let another thread add a kind. So the list is
// replaced whole, and a replay keeps the one that it started with.
template <class Kind>
class Kinds {
 public:
  struct Entry {
    nb::object key, catalog;
    std::shared_ptr<Kind> kind;
  };
  using Entries = std::shared_ptr<const std::vector<Entry>>;

  // A kind holds until the plugins change. It replaces any other with its `key`.
  void add(nb::handle key, nb::handle fields) {
    const nb::object now = catalog();
    std::vector<Entry> next{{nb::borrow(key), now, std::make_shared<Kind>(fields)}};
    const Entries before = entries_;
    for (const Entry& entry : *before)
      if (next.size() < kMost && entry.catalog.is(now) && !entry.key.equal(key))
        next.push_back(entry);
    entries_ = std::make_shared<const std::vector<Entry>>(std::move(next));
  }

  void clear() { entries_ = std::make_shared<const std::vector<Entry>>(); }
  Entries entries() const { return entries_; }

  // What the first kind gives that does not answer `misses.unknown`. Python makes traced calls.
  template <class Replay>
  nb::object first(Replay replay) const {
    PyObject* traces;
    if (PyContextVar_Get(active_traces.ptr(), nullptr, &traces)) throw nb::python_error();
    if (nb::len(nb::steal(traces))) return nb::borrow(misses.declined);
    const Entries entries = entries_;
    const nb::object now = catalog();
    for (const Entry& entry : *entries) {
      if (!entry.catalog.is(now)) continue;
      if (nb::object result = replay(*entry.kind); !result.is(misses.unknown)) return result;
    }
    return nb::borrow(misses.unknown);
  }

 private:
  static nb::object catalog() {
    static const nb::handle kName = PyUnicode_InternFromString("catalog");
    return nb::getattr(registry, kName);
  }

  static constexpr std::size_t kMost = 64;
  Entries entries_ = std::make_shared<const std::vector<Entry>>();
};

inline nb::object miss(Match match) {
  return nb::borrow(match == Match::other_kind ? misses.unknown : misses.declined);
}

inline bool is_miss(nb::handle result) { return result.type().is(misses.unknown.type()); }

// A Python function that is `Body(state, call)`, for calls with `kPositional` arguments and any
// keywords. It goes by hand, since nanobind would first put those in a dict, which takes as long as
// the rest of a replay. `state` is a tuple, so that Python's collector sees what it holds.
template <nb::object (*Body)(nb::handle state, const PythonCall&), std::size_t kPositional>
nb::object function_of(nb::tuple state) {
  constexpr auto call = [](PyObject* self, PyObject* const* values, Py_ssize_t positional,
                           PyObject* names) -> PyObject* {
    try {
      if (positional != kPositional) throw std::invalid_argument("wrong number of arguments");
      return Body(self, {values, kPositional, names}).release().ptr();
    } catch (nb::python_error& error) {
      error.restore();
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef definition{"replay", PyCFunction(reinterpret_cast<void (*)()>(+call)),
                                METH_FASTCALL | METH_KEYWORDS, nullptr};
  return nb::steal(PyCFunction_New(&definition, state.ptr()));
}

// Runs the checks that Python makes at every call. Each returns whether it passed.
inline bool all_pass(nb::handle checks) {
  for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(checks.ptr()); ++k)
    if (invoke(PyTuple_GET_ITEM(checks.ptr(), k)).ptr() != Py_True) return false;
  return true;
}

void define_lists(nb::module_& module);
void define_ranks(nb::module_& module);
void define_messages(nb::module_& module);
void define_recorder(nb::module_& module);

}  // namespace collectives

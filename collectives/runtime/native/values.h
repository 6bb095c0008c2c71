// Between Python's values and dense memory. The structs mirror those of runtime/replay.py.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <vector>

#include "operation.h"

namespace collectives {

namespace nb = nanobind;

// The members of `Miss`, which say why a replay did not give a result.
struct Misses {
  nb::handle unknown, declined, shared;
};
extern Misses misses;

// The plugin registry, and the context variable of the active traces.
extern nb::handle registry, active_traces;

// The arguments of a Python call, in the vectorcall convention.
struct PythonCall {
  PyObject* const* values;
  std::size_t positional;
  PyObject* names;  // of the keywords, whose values follow the positional ones; or null

  nb::handle operator[](std::size_t k) const { return values[k]; }
  std::size_t keywords() const { return names ? PyTuple_GET_SIZE(names) : 0; }
  // Makes the same call to `function`, with `first` before the other arguments.
  nb::object forward(nb::handle function, nb::handle first) const;
};

enum class Match { found, other_kind, declined };

// A tensor or a Python number, located.
struct Located {
  Dense dense;
  nb::object value, owner, finish;  // the first two keep the memory alive while Python code runs
  union {
    double real;
    std::int64_t integer;
  } number;
};

// Sums of up to `kMostNumbers` integers within this bound are exact, as doubles too.
constexpr std::int64_t kLargestInteger = std::int64_t{1} << 40;
constexpr std::size_t kMostNumbers = 4096;

// How to reach tensors of one type, dtype and device, or Python numbers of one type.
class Access {
 public:
  explicit Access(nb::handle fields);
  Match locate(nb::handle value, bool writing, Located& into) const;
  // Called on a tensor that was located for writing, once it is certain to be written.
  void announce(const Located& target) const;
  // Makes room for a result. `finished` gives it, once it is filled.
  void allocate(const Shape& shape, Located& into) const;
  nb::object finished(Located& result) const;

  char number;  // the tag of a number's type, as in `struct`; 0 for a tensor
  std::size_t itemsize, dims;

 private:
  std::size_t pooled_from_;
  mutable std::size_t last_bytes_ = 0;
  nb::object type_, dtype_, read_, write_, empty_, announce_, allocate_;
};

// One value, a dict of them, or None.
class Pattern {
 public:
  explicit Pattern(nb::handle fields);
  // `into` has room for the leaves, `step` apart.
  Match locate(nb::handle value, bool writing, Located* into, std::size_t step = 1) const;
  nb::object build(Located* results, std::size_t step = 1) const;

  std::vector<Access> leaves;

 private:
  bool is_dict_;
  std::vector<nb::object> keys_;     // in the dict's order
  std::vector<std::size_t> places_;  // the leaf of each key
};

// The arguments of a call, but for its tensors. Any `sizes` match, if both calls have some.
class Arguments {
 public:
  explicit Arguments(nb::handle recorded);
  // The call's first argument is the operation's name.
  bool match(const PythonCall& call, nb::handle& sizes) const;

 private:
  nb::object operation_;
  std::vector<std::pair<nb::object, nb::object>> values_;
};

// A list or a tuple itself, the list of a tensor's values, or None.
nb::object as_list(nb::handle value);
// Appends `count` integers. Returns whether `sizes` holds just those.
bool read_sizes(nb::handle sizes, std::size_t count, std::vector<Length>& into);
void import_numpy();
// Of a dense NumPy array that is kept alive elsewhere. False if it is no such array.
bool read_array(nb::handle array, bool writing, Dense& into);
Rule read_rule(nb::handle fields);
std::vector<Senders> read_senders(nb::handle ranges);
// Turns an integer into a double, if the leaf is reduced in doubles.
void promote(Located& number, char from, char to);

// Calls a Python function with no keywords. It is a third quicker than nanobind's call.
template <class... Handles>
nb::object invoke(nb::handle function, const Handles&... arguments) {
  PyObject* array[] = {nullptr, arguments.ptr()...};
  const std::size_t count = sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET;
  PyObject* result = PyObject_Vectorcall(function.ptr(), array + 1, count, nullptr);
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

}  // namespace collectives

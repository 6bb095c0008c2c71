#include "values.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <algorithm>
#include <utility>

#include "variants.h"

namespace collectives {

using std::size_t;

Misses misses;
nb::handle registry, active_traces;

nb::object PythonCall::forward(nb::handle function, nb::handle first) const {
  std::vector<PyObject*> all{first.ptr()};
  all.insert(all.end(), values, values + positional + keywords());
  PyObject* result = PyObject_Vectorcall(function.ptr(), all.data(), positional + 1, names);
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

namespace {

bool equal(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyList_CheckExact(a) || PyTuple_CheckExact(a))
    return std::equal(PySequence_Fast_ITEMS(a), PySequence_Fast_ITEMS(a) + Py_SIZE(a),
                      PySequence_Fast_ITEMS(b), PySequence_Fast_ITEMS(b) + Py_SIZE(b), equal);
  return (PyUnicode_CheckExact(a) || PyLong_CheckExact(a)) &&
         PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

bool read_integer(PyObject* value, std::int64_t& into) {
  int overflow = 0;
  into = PyLong_AsLongLongAndOverflow(value, &overflow);
  return !overflow && into < kLargestInteger && into > -kLargestInteger;
}

nb::object tuple_of(const Shape& shape) {
  nb::object tuple = nb::steal(PyTuple_New(shape.dims));
  if (!tuple) throw nb::python_error();
  for (size_t dim = 0; dim < shape.dims; ++dim)
    PyTuple_SET_ITEM(tuple.ptr(), dim, nb::int_(shape.lengths[dim]).release().ptr());
  return tuple;
}

char* address_of(nb::handle integer) {
  return reinterpret_cast<char*>(nb::cast<std::uintptr_t>(integer));
}

}  // namespace

void import_numpy() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
}

bool read_array(nb::handle value, bool writing, Dense& into) {
  if (!PyArray_Check(value.ptr())) return false;
  auto* array = reinterpret_cast<PyArrayObject*>(value.ptr());
  const int needed = NPY_ARRAY_C_CONTIGUOUS | (writing ? NPY_ARRAY_WRITEABLE : 0);
  if (!PyArray_CHKFLAGS(array, needed) || size_t(PyArray_NDIM(array)) > Shape::kMostDims) return false;
  into.at = PyArray_BYTES(array);
  std::copy_n(PyArray_DIMS(array), into.shape.dims = PyArray_NDIM(array), into.shape.lengths);
  return true;
}

Access::Access(nb::handle fields)
    : number(*nb::str(fields.attr("number")).c_str()),
      itemsize(nb::cast<size_t>(fields.attr("itemsize"))),
      dims(nb::cast<size_t>(fields.attr("dims"))),
      pooled_from_(nb::cast<size_t>(fields.attr("pooled_from"))),
      type_(fields.attr("type")),
      dtype_(fields.attr("dtype")),
      read_(fields.attr("read")),
      write_(fields.attr("write")),
      empty_(fields.attr("empty")),
      announce_(fields.attr("announce")),
      allocate_(fields.attr("allocate")) {
  if (dims > Shape::kMostDims) throw std::invalid_argument("too many dims");
  const bool arrays = type_.is_none() || type_.is(reinterpret_cast<PyObject*>(&PyArray_Type));
  if (!number && (read_.is_none() || write_.is_none()) && !(arrays && PyArray_DescrCheck(dtype_.ptr())))
    throw std::invalid_argument("only NumPy arrays need no read and write");
}

Match Access::locate(nb::handle value, bool writing, Located& into) const {
  if (!value.type().is(type_)) return Match::other_kind;
  Shape& shape = into.dense.shape;
  if (number) {
    into.dense.at = reinterpret_cast<char*>(&into.number);
    shape.dims = 0;
    if (number == 'd') into.number.real = PyFloat_AS_DOUBLE(value.ptr());
    const bool fits = number == 'd' || read_integer(value.ptr(), into.number.integer);
    return fits ? Match::found : Match::declined;
  }
  into.value = nb::borrow(value);
  const nb::handle function = writing ? write_ : read_;
  if (function.is_none()) {
    const nb::handle dtype = reinterpret_cast<PyObject*>(PyArray_DESCR(reinterpret_cast<PyArrayObject*>(value.ptr())));
    if (!dtype.is(dtype_) && !dtype.equal(dtype_)) return Match::other_kind;
    if (!read_array(value, writing, into.dense)) return Match::declined;
  } else {
    into.owner = invoke(function, value);
    PyObject* found = into.owner.ptr();
    if (found == Py_NotImplemented) return Match::other_kind;
    if (found == Py_None) return Match::declined;
    if (PyTuple_Check(found)) {
      const auto lengths = nb::cast<nb::tuple>(into.owner[1]);
      if ((shape.dims = lengths.size()) != dims) return Match::other_kind;
      for (size_t dim = 0; dim < dims; ++dim) shape.lengths[dim] = nb::cast<Length>(lengths[dim]);
      into.dense.at = address_of(into.owner[0]);
    } else if (!read_array(found, writing, into.dense)) {
      return Match::declined;
    }
  }
  return shape.dims != dims ? Match::other_kind : shape.sane() ? Match::found : Match::declined;
}

void Access::announce(const Located& target) const {
  if (!announce_.is_none()) invoke(announce_, target.value);
}

void Access::allocate(const Shape& shape, Located& into) const {
  if (number) {
    into.dense.at = reinterpret_cast<char*>(&into.number);
    return;
  }
  // The pool gains only on sizes that recur.
  const size_t bytes = shape.elements() * itemsize;
  const bool pooled = bytes >= pooled_from_ && std::exchange(last_bytes_, bytes) == bytes;
  if (pooled || (empty_.is_none() && !read_.is_none())) {
    const nb::object slot = invoke(allocate_, tuple_of(shape));
    into.owner = slot[0];
    into.finish = slot[1];
  } else if (read_.is_none()) {
    npy_intp lengths[Shape::kMostDims];
    std::copy_n(shape.lengths, shape.dims, lengths);
    auto* dtype = reinterpret_cast<PyArray_Descr*>(dtype_.inc_ref().ptr());
    into.owner = nb::steal(PyArray_Empty(int(shape.dims), lengths, dtype, 0));
    if (!into.owner) throw nb::python_error();
  } else {
    const nb::object made = invoke(empty_, tuple_of(shape), dtype_);
    into.dense = {address_of(made[0]), shape};
    into.owner = made[1];
    return;
  }
  if (!read_array(into.owner, true, into.dense) || !(into.dense.shape == shape))
    throw std::invalid_argument("a backend's allocator gave no dense array of the result's shape");
}

nb::object Access::finished(Located& result) const {
  if (number == 'd') return nb::float_(result.number.real);
  if (number == 'q') return nb::int_(result.number.integer);
  if (number == '?') return nb::bool_(result.number.integer != 0);
  return result.finish ? invoke(result.finish) : result.owner;
}

Pattern::Pattern(nb::handle fields) : is_dict_(!fields.attr("places").is_none()) {
  for (nb::handle leaf : fields.attr("leaves")) leaves.emplace_back(leaf);
  if (!is_dict_) return;
  for (auto [key, place] : nb::cast<nb::dict>(fields.attr("places"))) {
    keys_.push_back(nb::borrow(key));
    places_.push_back(nb::cast<size_t>(place));
    if (places_.back() >= leaves.size()) throw std::invalid_argument("a key has no leaf");
  }
}

Match Pattern::locate(nb::handle value, bool writing, Located* into, size_t step) const {
  if (!is_dict_ && leaves.empty()) return value.is_none() ? Match::found : Match::other_kind;
  if (!is_dict_) return leaves[0].locate(value, writing, *into);
  if (!PyDict_CheckExact(value.ptr()) || size_t(PyDict_GET_SIZE(value.ptr())) != keys_.size())
    return Match::other_kind;
  Py_ssize_t position = 0;
  for (size_t k = 0; k < keys_.size(); ++k) {
    PyObject *key, *leaf;
    if (!PyDict_Next(value.ptr(), &position, &key, &leaf) || !equal(key, keys_[k].ptr()))
      return Match::other_kind;
    const Match match = leaves[places_[k]].locate(leaf, writing, into[places_[k] * step]);
    if (match != Match::found) return match;
  }
  return Match::found;
}

nb::object Pattern::build(Located* results, size_t step) const {
  if (!is_dict_) return leaves.empty() ? nb::none() : leaves[0].finished(*results);
  nb::dict tree;
  for (size_t k = 0; k < keys_.size(); ++k)
    tree[keys_[k]] = leaves[places_[k]].finished(results[places_[k] * step]);
  return tree;
}

Arguments::Arguments(nb::handle fields) : operation_(fields.attr("operation")) {
  for (auto [name, value] : nb::cast<nb::dict>(fields.attr("arguments")))
    values_.emplace_back(nb::borrow(name), nb::borrow(value));
}

bool Arguments::match(const PythonCall& call, nb::handle& sizes) const {
  if (!equal(call[0].ptr(), operation_.ptr()) || call.keywords() != values_.size()) return false;
  sizes = nb::handle();
  for (size_t k = 0; k < values_.size(); ++k) {
    const auto& [name, recorded] = values_[k];
    PyObject* value = call.values[call.positional + k];
    if (!equal(PyTuple_GET_ITEM(call.names, k), name.ptr())) return false;
    if (recorded.ptr() == Py_Ellipsis && value != Py_None)
      sizes = value;
    else if (!equal(value, recorded.ptr()))
      return false;
  }
  return true;
}

nb::object as_list(nb::handle value) {
  if (PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr())) return nb::borrow(value);
  // A method in C runs no signal handler, so any error is its own, and Python will meet it again.
  const nb::object tolist = nb::getattr(value, "tolist", nb::none());
  if (!PyCFunction_Check(tolist.ptr())) return nb::none();
  if (PyObject* list = PyObject_CallNoArgs(tolist.ptr())) return nb::steal(list);
  PyErr_Clear();
  return nb::none();
}

bool read_sizes(nb::handle sizes, size_t count, std::vector<Length>& into) {
  const nb::object listed = as_list(sizes);
  PyObject* row = listed.ptr();
  if (!(PyList_CheckExact(row) || PyTuple_CheckExact(row)) || size_t(Py_SIZE(row)) != count)
    return false;
  for (size_t k = 0; k < count; ++k) {
    PyObject* size = PySequence_Fast_GET_ITEM(row, k);
    if (!PyLong_CheckExact(size) || !read_integer(size, into.emplace_back()) || into.back() < 0)
      return false;
  }
  return true;
}

Rule read_rule(nb::handle fields) {
  Rule rule{nb::cast<size_t>(fields.attr("itemsize")), nb::cast<int>(fields.attr("split_dim")),
            nb::cast<int>(fields.attr("concat_dim")), nb::cast<bool>(fields.attr("stack")), nullptr};
  if (const nb::object codes = fields.attr("fold"); !codes.is_none()) {
    const auto element = Element(nb::cast<int>(codes[0]));
    rule.fold = current_variant().fold(element, Op(nb::cast<int>(codes[1])), false);
    if (!rule.fold) throw std::invalid_argument("the kernel has no such fold");
  }
  return rule;
}

std::vector<Senders> read_senders(nb::handle ranges) {
  std::vector<Senders> senders;
  for (nb::handle range : ranges)
    senders.push_back({nb::cast<size_t>(range.attr("start")), nb::len(range)});
  return senders;
}

void promote(Located& number, char from, char to) {
  if (from != 'd' && to == 'd') number.number.real = double(number.number.integer);
}

}  // namespace collectives

// `Recorder.begin` of groups/hangs/recorder.py, which in Python takes a tenth of a small call.
#include "replays.h"

namespace collectives {
namespace {

enum State { kRecorder, kGroup, kGetFrame, kInLibrary, kMonotonic };

nb::object item(nb::handle container, nb::handle key) {
  PyObject* value = PyObject_GetItem(container.ptr(), key.ptr());
  if (!value) throw nb::python_error();
  return nb::steal(value);
}

// `begin(operation, peers=())`. The two frames below it are the library's.
PyObject* begin(PyObject* state, PyObject* const* values, Py_ssize_t count) {
  static const nb::handle kName = PyUnicode_InternFromString("__name__");
  static const nb::handle kLast = PyUnicode_InternFromString("last");
  static const nb::handle kNoPeers = PyTuple_New(0), kDepth = PyLong_FromLong(2);
  const auto part = [&](State index) { return nb::handle(PyTuple_GET_ITEM(state, index)); };
  try {
    if (count < 1 || count > 2) return PyErr_Format(PyExc_TypeError, "wrong number of arguments");
    nb::object held = nb::steal(PyObject_CallOneArg(part(kGetFrame).ptr(), kDepth.ptr()));
    if (!held) {  // the program passed the library's method to a thread of C
      PyErr_Clear();
      held = invoke(part(kGetFrame));
    }
    const auto frame = [&] { return reinterpret_cast<PyFrameObject*>(held.ptr()); };
    while (true) {
      const nb::object globals = nb::steal(PyFrame_GetGlobals(frame()));
      PyObject* module = PyDict_GetItem(globals.ptr(), kName.ptr());
      if (!module || item(part(kInLibrary), module).ptr() != Py_True) break;
      nb::object back = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame())));
      if (!back) break;
      held = std::move(back);
    }
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame())));
    const nb::handle peers = count > 1 ? values[1] : kNoPeers;
    nb::object entry = nb::make_tuple(part(kGroup), nb::handle(values[0]), peers, code,
                                      PyFrame_GetLasti(frame()), invoke(part(kMonotonic)));
    nb::setattr(part(kRecorder), kLast, entry);
    return entry.release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  }
}

}  // namespace

void define_recorder(nb::module_& module) {
  static PyMethodDef definition{"begin", PyCFunction(reinterpret_cast<void (*)()>(begin)),
                                METH_FASTCALL, nullptr};
  module.def("begin_of", [](nb::tuple state) { return nb::steal(PyCFunction_New(&definition, state.ptr())); });
}

}  // namespace collectives

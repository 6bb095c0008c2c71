// Holding Python's buffers, and letting go of its lock.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <vector>

namespace collectives {

// The memory of a list of arrays, kept alive and in place for this object's lifetime.
class Buffers {
 public:
  // No format is asked for, since NumPy has none for bfloat16.
  Buffers(const nanobind::list& arrays, bool writable) : Buffers() {
    views_.reserve(arrays.size());
    for (nanobind::handle array : arrays) {
      Py_buffer& view = views_.emplace_back();
      if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES | (writable ? PyBUF_WRITABLE : 0))) {
        views_.pop_back();
        throw nanobind::python_error();
      }
    }
  }
  Buffers(const Buffers&) = delete;
  ~Buffers() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  std::size_t size() const { return views_.size(); }
  const Py_buffer& operator[](std::size_t i) const { return views_[i]; }

 private:
  Buffers() = default;  // delegated to, so that the destructor runs if the loop throws
  std::vector<Py_buffer> views_;
};

// Releases the GIL for a scope. Before 3.14, Python ends a daemon thread that asks for the GIL at
// exit by unwinding its stack, which C++ answers with an abort. Such a thread is parked instead.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() noexcept(false) {
    struct Parking {
      bool unwinding = true;
      ~Parking() {
        while (unwinding) pause();
      }
    } parking;
    PyEval_RestoreThread(state_);
    parking.unwinding = false;
  }

 private:
  PyThreadState* state_;
};

}  // namespace collectives

// Turns plans and launches into functions of tensors, which run on PyTorch's current stream.
// Python has checked that the tensors are the ones that they were made for.
#pragma once

#include <pybind11/pybind11.h>

#include "buffers.h"
#include "cuda/kernel.h"
#include "python/function.h"
#include "python/tensors.h"

namespace torchconv {

// A graph launches a plan's kernels for as long as it lives, and a cuDNN plan that was compiled at
// run time unloads them when it is dropped. So a captured plan stays until the process ends.
inline void keep_for_graphs(const pybind11::object& plan) {
  static auto* captured = new pybind11::set;
  captured->add(plan);
}

// A protocol.Routine. `allocate` returns a tensor of the plan's `workspace_bytes`.
template <typename Plan>
pybind11::object routine_of(pybind11::object owner, int device, pybind11::object allocate) {
  namespace py = pybind11;
  Plan* plan = owner.cast<Plan*>();
  return make_function([owner, plan, device, allocate](Arguments tensors, size_t count) {
    if (count != 5) throw py::type_error("a routine takes five operands");
    // Freed on return. The allocator hands it out again only in this stream's order.
    py::object workspace = plan->workspace_bytes() ? allocate() : py::none();
    Buffers buffers{address_of(tensors[0]), address_of(tensors[1]), nullptr,
                    address_of(tensors[3]), address_of(tensors[4]), address_of(workspace)};
    if (PyTuple_Check(tensors[2])) {
      auto coefficients = py::reinterpret_borrow<py::tuple>(tensors[2]);
      buffers.scale = address_of(coefficients[0]);
      buffers.bias = address_of(coefficients[1]);
      buffers.residual_scale = address_of(coefficients[2]);
      buffers.out_scale = address_of(coefficients[3]);
    } else {
      buffers.bias = address_of(tensors[2]);
    }
    uintptr_t stream = current_stream(device);
    {
      py::gil_scoped_release release;
      plan->run(stream, buffers);
    }
    if (is_capturing(stream)) keep_for_graphs(owner);
    return py::none();
  });
}

// Takes the kernel's tensors in order. None is left out.
inline pybind11::object launcher_of(const Launch& launch) {
  namespace py = pybind11;
  return make_function([launch](Arguments tensors, size_t count) {
    Launch::Slots slots;
    size_t filled = 0;
    for (size_t i = 0; i < count; ++i) {
      if (tensors[i] == Py_None) continue;
      if (filled == launch.pointers()) throw py::type_error("the kernel takes fewer tensors");
      slots[filled++] = reinterpret_cast<uintptr_t>(address_of(tensors[i]));
    }
    if (filled != launch.pointers()) throw py::type_error("the kernel takes more tensors");
    uintptr_t stream = current_stream(launch.device());
    {
      py::gil_scoped_release release;
      launch.run(stream, slots);
    }
    return py::none();
  });
}

}  // namespace torchconv

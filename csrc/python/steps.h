// Turns plans and launches into steps, which run on PyTorch's current stream.
// Python has checked that the tensors are the ones that they were made for.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <mutex>
#include <set>

#include "buffers.h"
#include "cuda/kernel.h"
#include "python/function.h"
#include "python/tensors.h"
#include "step.h"

namespace torchconv {

// A graph launches a plan's kernels for as long as it lives, and a cuDNN plan that was compiled at
// run time unloads them when it is dropped. So a captured plan stays until the process ends.
inline void keep_for_graphs(std::shared_ptr<const void> plan) {
  static std::mutex mutex;
  static auto* captured = new std::set<std::shared_ptr<const void>>;
  std::lock_guard lock(mutex);
  captured->insert(std::move(plan));
}

// Takes the tensors of `Buffers`, in order.
template <typename Plan>
struct PlanStep : Step {
  explicit PlanStep(std::shared_ptr<Plan> plan) : plan(std::move(plan)) {}

  void run(uintptr_t stream, void* const* at, size_t count) const override {
    if (count != 9) throw pybind11::type_error("a plan takes nine tensors");
    plan->run(stream, Buffers{at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7], at[8]});
    if (is_capturing(stream)) keep_for_graphs(plan);
  }

  std::shared_ptr<Plan> plan;
};

// Takes the kernel's tensors in order. An absent one is left out.
struct LaunchStep : Step {
  explicit LaunchStep(Launch launch) : launch(std::move(launch)) {}

  void run(uintptr_t stream, void* const* addresses, size_t count) const override {
    Launch::Slots slots;
    size_t filled = 0;
    for (size_t i = 0; i < count; ++i) {
      if (!addresses[i]) continue;
      if (filled == launch.pointers()) throw pybind11::type_error("the kernel takes fewer tensors");
      slots[filled++] = reinterpret_cast<uintptr_t>(addresses[i]);
    }
    if (filled != launch.pointers()) throw pybind11::type_error("the kernel takes more tensors");
    launch.run(stream, slots);
  }

  Launch launch;
};

// A function of tensors and Nones, and a capsule for the native path.
inline pybind11::tuple export_step(std::shared_ptr<const Step> step, int device) {
  namespace py = pybind11;
  py::object function = make_function([step, device](Arguments tensors, size_t count) {
    std::array<void*, Launch::kMaxParameters> addresses;
    for (size_t i = 0; i < count; ++i) addresses.at(i) = address_of(tensors[i]);
    uintptr_t stream = current_stream(device);
    {
      py::gil_scoped_release release;
      step->run(stream, addresses.data(), count);
    }
    return py::none();
  });
  using Held = std::shared_ptr<const Step>;
  py::capsule capsule(new Held(step), kStepCapsule, [](PyObject* self) {
    delete static_cast<Held*>(PyCapsule_GetPointer(self, kStepCapsule));
  });
  return py::make_tuple(function, capsule);
}

}  // namespace torchconv

// Replays the steps that runtime/tape.py wrote down, on new tensors of the same description.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <functional>
#include <map>

#include "key.h"
#include "step.h"

namespace torchconv {

// Tensors live in numbered slots. The inputs come first, and -1 stands for an absent tensor.
using Slots = std::vector<int>;
using Sizes = std::vector<int64_t>;

// One of PyTorch's operators gave other strides than the later steps were made for.
struct Outdated : std::exception {};

inline at::Tensor pick(const Tensors& tensors, int slot) {
  return slot < 0 ? at::Tensor() : tensors.at(slot);
}

inline Tensors pick(const Tensors& tensors, const Slots& slots) {
  Tensors picked;
  picked.reserve(slots.size());
  for (int slot : slots) picked.push_back(pick(tensors, slot));
  return picked;
}

inline py::tuple to_python(const Tensors& tensors) {
  py::tuple tuple(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) tuple[i] = py::cast(tensors[i]);
  return tuple;
}

// Its last owner may be a thread without the GIL.
inline std::shared_ptr<py::object> share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            py::gil_scoped_acquire gil;
            delete held;
          }};
}

// Past the dispatcher.
inline at::Tensor new_tensor(at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype,
                             at::Device device) {
  c10::DispatchKeySet keys(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  c10::DeviceGuard guard(device);
  c10::Allocator* allocator = device.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator()
                                               : c10::GetCPUAllocator();
  return at::detail::empty_strided_generic(shape, strides, allocator, keys, dtype);
}

class Program {
 public:
  Program(size_t slots, Slots outputs) : slots_(slots), outputs_(std::move(outputs)) {}

  // `tensors` are the inputs.
  Tensors run(Tensors tensors) const {
    tensors.resize(slots_);
    for (const auto& step : steps_) step(tensors);
    return pick(tensors, outputs_);
  }

  void allocate(int slot, Sizes shape, Sizes strides, at::ScalarType dtype, at::Device device) {
    steps_.push_back(
        [=](Tensors& tensors) { tensors[slot] = new_tensor(shape, strides, dtype, device); });
  }

  // The allocator hands the memory out again only in this stream's order.
  void free(int slot) {
    steps_.push_back([=](Tensors& tensors) { tensors[slot].reset(); });
  }

  // A lazily cloned tensor gets memory of its own.
  void change(int slot) {
    steps_.push_back([=](Tensors& tensors) { tensors[slot].mutable_data_ptr(); });
  }

  // `work` is a Step's capsule, or a function of the tensors where Triton interprets.
  void launch(py::object work, Slots slots, at::Device device) {
    if (!PyCapsule_CheckExact(work.ptr())) {
      return steps_.push_back([function = share(work), slots](Tensors& tensors) {
        py::gil_scoped_acquire gil;
        (*function)(*to_python(pick(tensors, slots)));
      });
    }
    void* held = PyCapsule_GetPointer(work.ptr(), kStepCapsule);
    if (!held) throw py::error_already_set();
    auto step = *static_cast<std::shared_ptr<const Step>*>(held);
    steps_.push_back([step, slots, device](Tensors& tensors) {
      c10::SmallVector<void*, 16> addresses;
      for (int slot : slots) {
        // Asking to write would copy a lazily cloned input, which is for `change` to do.
        const void* address = slot < 0 ? nullptr : tensors[slot].const_data_ptr();
        addresses.push_back(const_cast<void*>(address));
      }
      void* stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
      step->run(reinterpret_cast<uintptr_t>(stream), addresses.data(), addresses.size());
    });
  }

  // One of PyTorch's operators. `constants` and `inputs` go by the place in its schema.
  void call(const std::string& name, const std::string& overload,
            const std::map<size_t, py::object>& constants, std::map<size_t, int> inputs,
            Slots outputs, std::vector<Sizes> strides) {
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
    torch::jit::ToIValueAllowNumbersAsTensors numbers(true);
    torch::jit::Stack bound;
    for (const c10::Argument& argument : op.schema().arguments()) {
      auto given = constants.find(bound.size());
      bound.push_back(argument.default_value().value_or(c10::IValue()));
      if (given == constants.end()) continue;
      bound.back() = torch::jit::toIValue(given->second, argument.real_type(), argument.N());
    }
    steps_.push_back([=](Tensors& tensors) {
      torch::jit::Stack stack = bound;
      for (auto [place, slot] : inputs) stack[place] = tensors[slot];
      op.callBoxed(stack);
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (outputs[i] < 0) continue;
        tensors[outputs[i]] = std::move(stack[i]).toTensor();
        if (tensors[outputs[i]].strides() != strides[i]) throw Outdated();
      }
    });
  }

 private:
  size_t slots_;
  Slots outputs_;
  std::vector<std::function<void(Tensors&)>> steps_;
};

}  // namespace torchconv

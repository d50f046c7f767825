// Everything that Python's decisions about a call depend on, as bytes.
//
// Nothing here judges whether a call is fit for the native path. The dispatcher's state is part of
// the key, and Python teaches only calls that nobody watches, so any other finds no entry.
#pragma once

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>

#include <string>
#include <string_view>
#include <vector>

namespace torchconv {

// An absent tensor is undefined.
using Tensors = std::vector<at::Tensor>;

// A value gives the same bytes whether it comes from Python or from the dispatcher.
class Key {
 public:
  static constexpr uintptr_t kAlignment = 16;

  explicit Key(const void* owner) {
    bytes_.reserve(640);
    const at::Context& flags = at::globalContext();
    c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
    put(owner, local.included_.raw_repr(), local.excluded_.raw_repr(), at::GradMode::is_enabled(),
        flags.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV),
        flags.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL),
        flags.deterministicCuDNN(), flags.deterministicAlgorithms(), flags.userEnabledCuDNN(),
        flags.userEnabledMkldnn(), at::autocast::get_autocast_dtype(at::kCUDA),
        at::autocast::get_autocast_dtype(at::kCPU), at::autocast::is_autocast_cache_enabled());
  }

  // False once it has been given something that it cannot describe.
  bool valid() const { return valid_; }
  const std::string& bytes() const { return bytes_; }

  void add(const at::Tensor& tensor) {
    if (!tensor.defined()) return put('-');
    if (!has_memory(tensor) || tensor._fw_grad(0).defined()) return spoil();
    put('t', tensor.key_set().raw_repr(), tensor.scalar_type(), tensor.device().index(),
        uint8_t(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kAlignment),
        tensor.requires_grad(), uint8_t(tensor.dim()));
    if (tensor.requires_grad()) put(tensor.is_leaf(), tensor.is_view());
    for (at::IntArrayRef sizes : {tensor.sizes(), tensor.strides()}) {
      bytes_.append(reinterpret_cast<const char*>(sizes.data()), sizes.size() * sizeof(int64_t));
    }
  }

  void add(const c10::IValue& value) {
    if (value.isNone()) return put('-');
    if (value.isBool()) return put('b', value.toBool());
    if (value.isInt()) return put('i', value.toInt());
    if (value.isDouble()) return put('f', value.toDouble());
    if (value.isString()) return add_text(value.toStringView());
    if (!value.isList()) return spoil();
    put('(');
    for (const c10::IValue& item : value.toListRef()) add(item);
    put(')');
  }

  void add(PyObject* value) {
    if (value == Py_None) return put('-');
    if (PyBool_Check(value)) return put('b', value == Py_True);
    if (PyLong_CheckExact(value)) {
      int overflow = 0;
      put('i', int64_t(PyLong_AsLongLongAndOverflow(value, &overflow)));
      if (overflow) spoil();
    } else if (PyFloat_CheckExact(value)) {
      put('f', PyFloat_AS_DOUBLE(value));
    } else if (PyUnicode_CheckExact(value)) {
      Py_ssize_t size = 0;
      const char* text = PyUnicode_AsUTF8AndSize(value, &size);
      if (!text) return PyErr_Clear(), spoil();
      add_text({text, size_t(size)});
    } else if (PyTuple_Check(value) || PyList_CheckExact(value)) {
      if (++depth_ > kDeepest) return spoil();
      put('(');
      PyObject** items = PySequence_Fast_ITEMS(value);
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) add(items[i]);
      put(')');
      --depth_;
    } else if (PyDict_CheckExact(value)) {
      if (++depth_ > kDeepest) return spoil();
      put('{');
      PyObject *name, *item;
      for (Py_ssize_t at = 0; PyDict_Next(value, &at, &name, &item);) add(name), add(item);
      put('}');
      --depth_;
    } else if (THPDtype_Check(value)) {
      put('d', reinterpret_cast<THPDtype*>(value)->scalar_type);
    } else if (THPMemoryFormat_Check(value)) {
      put('m', reinterpret_cast<THPMemoryFormat*>(value)->memory_format);
    } else {
      spoil();
    }
  }

  // The dispatcher holds a dtype as a plain number.
  void add_dtype(const c10::IValue& value) { put('d', value.toScalarType()); }

  void spoil() { valid_ = false; }

 private:
  static constexpr int kDeepest = 8;  // A list may hold itself.

  static bool has_memory(const at::Tensor& tensor) {
    // Asking one of these for its address or its sizes would raise, or run Python.
    constexpr c10::DispatchKeySet wrappers({
        c10::DispatchKey::Python, c10::DispatchKey::Functionalize, c10::DispatchKey::ZeroTensor,
        c10::DispatchKey::NestedTensor, c10::DispatchKey::FuncTorchGradWrapper,
        c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::Batched,
        // PyTorch resolves these before the tape sees an operator.
        c10::DispatchKey::Negative, c10::DispatchKey::Conjugate});
    return !tensor.key_set().has_any(wrappers) && (tensor.is_cuda() || tensor.is_cpu()) &&
           tensor.has_storage() && tensor.numel() && tensor.storage().nbytes();
  }

  void add_text(std::string_view text) {
    put('s', text.size());
    bytes_.append(text);
  }

  template <typename... Values>
  void put(const Values&... values) {
    (bytes_.append(reinterpret_cast<const char*>(&values), sizeof(values)), ...);
  }

  std::string bytes_;
  int depth_ = 0;
  bool valid_ = true;
};

}  // namespace torchconv

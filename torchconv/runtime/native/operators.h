// Puts a shortcut in front of an operator's kernel.
#pragma once

#include <torch/library.h>

#include "replay.h"

namespace torchconv {

class Interceptor : public c10::OperatorKernel {
 public:
  // With `offers`, a call without an entry goes to the shortcut's function, which also gets the
  // name of the calling Python module and whether autograd is to come. It returns None to leave
  // the call to `original`.
  Interceptor(const Shortcut& shortcut, c10::SafeKernelFunction original, bool offers)
      : shortcut_(shortcut), original_(std::move(original)), offers_(offers) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const auto& schema = op.schema().arguments();
    std::optional<Tensors> results;
    if (!replaying) results = serve(schema, keys, torch::jit::last(*stack, schema.size()));
    if (!results) return original_.callBoxed(op, keys, stack);
    torch::jit::drop(*stack, schema.size());
    stack->insert(stack->end(), results->begin(), results->end());
  }

 private:
  std::optional<Tensors> serve(const std::vector<c10::Argument>& schema, c10::DispatchKeySet keys,
                               at::ArrayRef<c10::IValue> arguments) const {
    Key key(&shortcut_);
    Tensors tensors;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (i < shortcut_.tensors) {
        tensors.push_back(arguments[i].isNone() ? at::Tensor() : arguments[i].toTensor());
        key.add(tensors.back());
      } else if (schema[i].real_type()->kind() == c10::TypeKind::ScalarTypeType) {
        key.add_dtype(arguments[i]);
      } else {
        key.add(arguments[i]);
      }
    }
    bool differentiable = keys.has_any(c10::autograd_dispatch_keyset);
    if (offers_) {
      py::gil_scoped_acquire gil;
      key.add(caller().ptr());
      key.add(c10::IValue(differentiable));
      shortcut_.add_context(key);
    }
    auto entry = Table::get().find(key);
    if (entry && (!entry->derivative || differentiable)) {
      if (auto results = try_replay(key, *entry, std::move(tensors))) return results;
    }
    return offers_ ? offer(arguments, differentiable) : std::nullopt;
  }

  std::optional<Tensors> offer(at::ArrayRef<c10::IValue> arguments, bool differentiable) const {
    py::gil_scoped_acquire gil;
    py::list given;
    for (const c10::IValue& argument : arguments) given.append(torch::jit::toPyObject(argument));
    py::object results = shortcut_.function(*given, caller(), differentiable);
    if (results.is_none()) return std::nullopt;
    Tensors tensors;
    for (py::handle result : results) {
      tensors.push_back(result.is_none() ? at::Tensor() : result.cast<at::Tensor>());
    }
    return tensors;
  }

  static py::handle caller() {
    PyObject* globals = PyEval_GetGlobals();
    PyObject* name = globals ? PyDict_GetItemString(globals, "__name__") : nullptr;
    return name ? name : Py_None;
  }

  const Shortcut& shortcut_;
  c10::SafeKernelFunction original_;
  bool offers_;
};

// The kernel is in place for as long as the library lives.
inline std::unique_ptr<torch::Library> intercept(const Shortcut& shortcut, const std::string& name,
                                                 const std::string& key_name, bool offers) {
  c10::DispatchKey key = c10::parseDispatchKey(key_name);
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  auto library = std::make_unique<torch::Library>(
      torch::Library::IMPL, name.substr(0, name.find("::")), key, __FILE__, __LINE__);
  c10::SafeKernelFunction original = op.getComputedKernelForDispatchKey(key);
  auto kernel = std::make_unique<Interceptor>(shortcut, std::move(original), offers);
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;  // PyTorch warns when a kernel is covered.
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  library->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  // Another thread may still be inside it when the library goes.
  static auto* kept = new std::vector<c10::SafeKernelFunction>;
  kept->push_back(op.getComputedKernelForDispatchKey(key));
  return library;
}

}  // namespace torchconv

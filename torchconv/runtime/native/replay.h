// Runs an entry: its casts, its program, and an autograd node where Python asked for one.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "table.h"

namespace torchconv {

// A Python function whose warm calls are replayed. Its arguments are tensors, then plain values.
struct Shortcut {
  py::object function;
  size_t tensors;
  // Attributes of Python objects that it reads besides its arguments.
  std::vector<std::pair<py::object, py::str>> context;

  void add_context(Key& key) const {
    for (const auto& [owner, name] : context) key.add(py::getattr(owner, name).ptr());
  }
};

// Whether this thread is inside a program, whose calls of PyTorch are meant for PyTorch.
inline thread_local bool replaying = false;

inline Tensors run_below_autograd(const Program& program, Tensors inputs) {
  struct Replaying {
    bool outer = std::exchange(replaying, true);
    ~Replaying() { replaying = outer; }
  } mark;
  c10::impl::ExcludeDispatchKeyGuard guard(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset);
  return program.run(std::move(inputs));
}

inline std::optional<Tensors> try_replay(const Key& key, const Entry& entry, Tensors inputs);

struct PassBackward : torch::autograd::Function<PassBackward> {
  using Context = torch::autograd::AutogradContext;
  // Compiled autograd's tensors have no entry, so it traces what Python does with them.
  static constexpr bool is_traceable = true;

  // `edges` are the tensors that are present. Under autocast, `inputs` has casts of some.
  static Tensors forward(Context* context, at::TensorList /*edges*/, const Entry* entry,
                         Tensors* inputs, const Tensors* leaves) {
    const Derivative& derivative = *entry->derivative;
    int64_t present = 1;  // a bit for each input, behind a leading one
    for (size_t i = inputs->size(); i--;) present = 2 * present + (*inputs)[i].defined();
    auto& data = context->saved_data;
    data["description"] = derivative.description;
    data["present"] = present;
    data["backward"] = reinterpret_cast<int64_t>(derivative.backward);
    // The node's edges keep these alive. `swap_tensors` refuses a parameter with a further owner.
    for (size_t i = 0; i < leaves->size(); ++i) {
      if (!(*leaves)[i].defined()) continue;
      data[std::to_string(i)] = reinterpret_cast<int64_t>((*leaves)[i].unsafeGetTensorImpl());
    }
    context->set_materialize_grads(false);
    Tensors outputs = run_below_autograd(entry->program, *inputs);
    inputs->insert(inputs->end(), outputs.begin(), outputs.end());
    context->save_for_backward(pick(*inputs, derivative.saved));
    return outputs;
  }

  static Tensors backward(Context* context, const Tensors& grads) {
    auto& data = context->saved_data;
    const auto& shortcut = *reinterpret_cast<const Shortcut*>(data.at("backward").toInt());
    Slots edges;
    c10::List<bool> needed;
    for (int64_t present = data.at("present").toInt(); present > 1; present /= 2) {
      bool is_present = present % 2;
      needed.push_back(is_present && context->needs_input_grad(edges.size()));
      if (is_present) edges.push_back(needed.size() - 1);
    }
    edges.insert(edges.end(), 3, -1);  // for the other arguments of `forward`
    if (!grads.at(0).defined()) return Tensors(edges.size());
    Tensors tensors = context->get_saved_variables();
    tensors.insert(tensors.end(), grads.begin(), grads.end());

    Key key(&shortcut);
    for (const at::Tensor& tensor : tensors) key.add(tensor);
    key.add(data.at("description"));
    key.add(c10::IValue(needed));
    if (auto entry = Table::get().find(key)) {
      if (auto found = try_replay(key, *entry, tensors)) {
        // Autograd would widen a shared cast's gradient too, by a longer way.
        for (size_t i = 0; i < found->size(); ++i) {
          at::Tensor& grad = (*found)[i];
          if (grad.defined() && data.count(std::to_string(i))) grad = converted(grad, at::kFloat);
        }
        return pick(*found, edges);
      }
    }

    Tensors leaves(needed.size());
    for (size_t i = 0; i < leaves.size() && at::GradMode::is_enabled(); ++i) {
      auto leaf = data.find(std::to_string(i));
      if (leaf == data.end()) continue;
      auto* parameter = reinterpret_cast<c10::TensorImpl*>(leaf->second.toInt());
      using Owner = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
      leaves[i] = at::Tensor(Owner::reclaim_copy(parameter));
    }
    py::gil_scoped_acquire gil;
    py::object results =
        shortcut.function(*to_python(tensors), data.at("description").toStringRef(),
                          py::tuple(py::cast(needed.vec())), to_python(leaves));
    Tensors found;
    for (py::handle result : results) {
      found.push_back(result.is_none() ? at::Tensor() : result.cast<at::Tensor>());
    }
    return pick(found, edges);
  }
};

inline Tensors replay(const Entry& entry, Tensors inputs) {
  inputs.resize(entry.casts.size());  // An operator may lack the last ones.
  Tensors edges, leaves(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    Cast cast = entry.casts[i];
    if (cast == Cast::kPlain) inputs[i] = inputs[i].to(entry.dtype);
    if (entry.derivative && inputs[i].defined()) edges.push_back(inputs[i]);
    if (cast == Cast::kShared) {
      leaves[i] = std::exchange(inputs[i], SharedCasts::of(inputs[i], entry.dtype));
    }
  }
  Tensors outputs = entry.derivative
                        ? PassBackward::apply(at::TensorList(edges), &entry, &inputs, &leaves)
                        : run_below_autograd(entry.program, std::move(inputs));
  return entry.then ? entry.then->run(std::move(outputs)) : outputs;
}

// Gives nothing where Python should take the call over. A program leaves its inputs as they were.
inline std::optional<Tensors> try_replay(const Key& key, const Entry& entry, Tensors inputs) {
  try {
    return replay(entry, std::move(inputs));
  } catch (const c10::OutOfMemoryError&) {
    // Python may know a plan that needs less.
  } catch (const Outdated&) {
    Table::get().set(key.bytes(), nullptr);
  }
  return std::nullopt;
}

}  // namespace torchconv

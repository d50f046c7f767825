// Autocast's copies of parameters, as frontend/autocast.py shares them in Python.
#pragma once

#include <ATen/autocast_mode.h>
#include <ATen/ops/from_blob.h>

#include <memory>
#include <unordered_map>

#include "program.h"

namespace torchconv {

enum class Cast { kNone, kPlain, kShared };

// `tensor.to(dtype)` without a gradient, in one operator where that takes four.
inline at::Tensor converted(const at::Tensor& tensor, at::ScalarType dtype) {
  at::AutoDispatchBelowADInplaceOrView below;
  if (!tensor.is_non_overlapping_and_dense()) return tensor.to(dtype);
  return new_tensor(tensor.sizes(), tensor.strides(), dtype, tensor.device()).copy_(tensor);
}

class SharedCasts {
 public:
  // Made once in an autocast block, and again if the parameter changes. It has no gradient.
  static at::Tensor of(const at::Tensor& parameter, at::ScalarType dtype) {
    std::shared_ptr<SharedCasts> casts = of_this_block();
    Copy& copy = casts->copies_[parameter.unsafeGetTensorImpl()];
    // Assigning to `data` changes a parameter without counting a version.
    if (!copy.cast.defined() || copy.cast.scalar_type() != dtype ||
        copy.version != parameter._version() || copy.address != parameter.const_data_ptr() ||
        copy.cast.sizes() != parameter.sizes() || parameter.strides() != copy.strides) {
      copy = {parameter, converted(parameter, dtype), parameter._version(),
              parameter.const_data_ptr(), parameter.strides().vec()};
    }
    return copy.cast;
  }

 private:
  struct Copy {
    at::Tensor parameter, cast;  // The parameter is kept so that no other takes its place.
    int64_t version = 0;
    const void* address = nullptr;
    Sizes strides;
  };

  // They hang from a tensor that only autocast's own cache keeps, and so end with the block.
  static std::shared_ptr<SharedCasts> of_this_block() {
    thread_local std::weak_ptr<SharedCasts> current;
    if (auto casts = current.lock()) return casts;
    auto casts = std::make_shared<SharedCasts>();
    static float value = 0;
    at::Tensor anchor = at::from_blob(&value, {1}, [casts](void*) {}, at::kFloat).requires_grad_();
    at::AutoGradMode grad_mode(true);
    at::autocast::cached_cast(at::autocast::get_autocast_dtype(at::kCPU), anchor, at::kCPU);
    current = casts;
    return casts;
  }

  std::unordered_map<const c10::TensorImpl*, Copy> copies_;
};

}  // namespace torchconv

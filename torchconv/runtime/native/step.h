// Work for a GPU, as torchconv._C hands it to the native path: in a capsule named kStepCapsule,
// which points to a std::shared_ptr<const Step>.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torchconv {

inline constexpr char kStepCapsule[] = "torchconv.Step.1";

// A kernel's launch, or a call of cuDNN or cuBLAS, with all but its tensors bound.
struct Step {
  virtual ~Step() = default;
  // An absent tensor's address is null. Needs no GIL.
  virtual void run(uintptr_t stream, void* const* addresses, size_t count) const = 0;
};

}  // namespace torchconv

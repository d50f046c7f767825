#include "cuda/kernel.h"

#include <algorithm>

namespace torchconv {

Kernel::Kernel(int device, const std::string& image, const std::string& name, int threads,
               int shared_bytes)
    : device(device), threads(threads), shared_bytes(shared_bytes) {
  DeviceGuard guard(device);
  RelaxedCapture relaxed;
  CUmodule module;
  DRIVER_CALL(cuModuleLoadData, &module, image.data());
  DRIVER_CALL(cuModuleGetFunction, &function, module, name.c_str());
  DRIVER_CALL(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
              shared_bytes);
  int most_threads = 0;
  DRIVER_CALL(cuFuncGetAttribute, &most_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function);
  if (threads > most_threads) throw LibraryError(name + " needs more registers than the GPU has");
}

Launch::Launch(const Kernel& kernel, std::array<unsigned, 3> grid, size_t pointers,
               std::vector<uint64_t> scalars, bool scratch)
    : kernel_(kernel),
      grid_(grid),
      pointers_(pointers),
      scalars_(std::move(scalars)),
      scratch_(scratch) {
  if (pointers_ + scalars_.size() > kMaxParameters) {
    throw std::invalid_argument("the kernel has too many parameters");
  }
}

void Launch::run(uintptr_t stream, Slots& slots) const {
  std::copy(scalars_.begin(), scalars_.end(), slots.begin() + pointers_);
  std::array<void*, kMaxParameters> parameters;
  for (size_t i = 0; i < pointers_ + scalars_.size(); ++i) parameters[i] = &slots[i];
  if (scratch_) {
    auto scalars = parameters.begin() + pointers_;
    std::rotate(scalars - 1, scalars, scalars + scalars_.size() - 1);
  }
  DeviceGuard guard(kernel_.device);
  DRIVER_CALL(cuLaunchKernel, kernel_.function, grid_[0], grid_[1], grid_[2], kernel_.threads, 1, 1,
              kernel_.shared_bytes, reinterpret_cast<CUstream>(stream), parameters.data(), nullptr);
}

}  // namespace torchconv

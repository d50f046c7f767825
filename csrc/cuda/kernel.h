// Loads and launches compiled kernels.
//
// Triton's own launcher compiles a C stub for each signature at run time and binds every argument
// on every call. Here the grid and the scalars are bound once, so a launch passes only pointers.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "cuda/driver.h"

namespace torchconv {

// A kernel stays loaded until the process ends, as a captured CUDA graph may refer to it.
struct Kernel {
  Kernel(int device, const std::string& image, const std::string& name, int threads,
         int shared_bytes);

  int device, threads, shared_bytes;
  CUfunction function = nullptr;
};

// A kernel whose parameters are pointers, given per call, followed by fixed scalars. With
// `scratch`, the last pointer goes where Triton expects its scratch memory: second from the end.
class Launch {
 public:
  static constexpr size_t kMaxParameters = 96;
  // Every parameter has a 64-bit slot; a narrower one is read from its low bytes.
  using Slots = std::array<uint64_t, kMaxParameters>;

  Launch(const Kernel& kernel, std::array<unsigned, 3> grid, size_t pointers,
         std::vector<uint64_t> scalars, bool scratch);

  size_t pointers() const { return pointers_; }
  void run(uintptr_t stream, Slots& pointers) const;

 private:
  Kernel kernel_;
  std::array<unsigned, 3> grid_;
  size_t pointers_;
  std::vector<uint64_t> scalars_;
  bool scratch_;
};

}  // namespace torchconv

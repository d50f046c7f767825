// One pass of a convolution as plain values. Python has checked them.
#pragma once

#include <cudnn.h>

#include <cstdint>
#include <vector>

namespace torchconv {

using Sizes = std::vector<int64_t>;

enum class Direction { kForward, kGradInput, kGradWeight };
enum class Activation { kNone, kRelu, kRelu6, kLeakyRelu, kGelu, kGeluTanh, kSilu };

struct Tensor {
  Sizes shape, strides;
};

// `input`, `weight` and `output` are the forward pass's, whatever the direction. All are packed,
// in one layout and one dtype, with 2 or 3 spatial dimensions.
struct Convolution {
  int device;
  Direction direction;
  Tensor input, weight, output;
  Sizes stride, padding, dilation;
  int64_t groups;
  bool channels_last;
  cudnnDataType_t dtype, accumulate;
};

// activation(result + residual + bias)
struct Epilogue {
  bool bias = false, residual = false;
  Activation activation = Activation::kNone;
  double slope = 0;
};

// Device addresses for one call. `first` and `second` are input and weight going forward,
// grad_output and weight for grad_input, and grad_output and input for grad_weight.
struct Buffers {
  void *first, *second, *bias, *residual, *result, *workspace;
};

}  // namespace torchconv

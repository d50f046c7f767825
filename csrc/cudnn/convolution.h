// One pass of a convolution as plain values. Python has checked them.
#pragma once

#include <cudnn.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "buffers.h"

namespace torchconv {

using Sizes = std::vector<int64_t>;

enum class Direction { kForward, kGradInput, kGradWeight };
enum class Activation { kNone, kRelu, kRelu6, kLeakyRelu, kGelu, kGeluTanh, kSilu };

struct Tensor {
  Sizes shape, strides;
};

// `input`, `weight` and `output` are the forward pass's, whatever the direction. All are packed,
// in one layout, with 2 or 3 spatial dimensions. They have one dtype, unless there is a `Scaling`.
struct Convolution {
  int device;
  Direction direction;
  Tensor input, weight, output;
  Sizes stride, padding, dilation;
  int64_t groups;
  bool channels_last;
  cudnnDataType_t dtype, accumulate;
  // The padding after each axis, if that differs. Only the graph API takes it.
  Sizes uneven = {};
};

// What 8-bit operands add to an epilogue. The scales and the bias are float32.
struct Scaling {
  // The number of values in each: 1, one per output channel, or 0 where it is left out.
  int64_t scale, residual_scale, out_scale;
  cudnnDataType_t residual, result;
};

// activation(result + residual + bias), or with a `scaling`
// activation(result * scale + residual * residual_scale + bias) / out_scale
struct Epilogue {
  bool bias = false, residual = false;
  Activation activation = Activation::kNone;
  double slope = 0;
  std::optional<Scaling> scaling;
};

}  // namespace torchconv

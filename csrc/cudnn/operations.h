// Writes a convolution and its epilogue as operations of cuDNN's graph API.
#pragma once

#include "cudnn/convolution.h"
#include "cudnn/descriptor.h"

namespace torchconv {

// The ids under which a plan is handed its buffers.
enum Uid : int64_t {
  kFirst = 1,
  kSecond,
  kResult,
  kBias,
  kResidual,
  kScale,
  kResidualScale,
  kOutScale,
  kFirstVirtual,
};

std::vector<Descriptor> describe_operations(const Convolution& convolution,
                                            const Epilogue& epilogue);

}  // namespace torchconv

// Safe access to the resource variables among an op's inputs.
#pragma once

#include <algorithm>
#include <vector>

#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/framework/tensor_util.h"

namespace ctr {

namespace tf = tensorflow;

// Holds the variables from some input to the last, locked, for as long as it lives.
class LockedVariables {
 public:
  enum Access { kRead, kWrite };

  tf::Status lock(tf::OpKernelContext* context, int first_input, Access access) {
    std::vector<tf::mutex*> mutexes;
    for (int input = first_input; input < context->num_inputs(); ++input) {
      if (context->input(input).NumElements() != 1) {
        return tf::errors::InvalidArgument("input ", input, " must be one variable");
      }
      auto& variable = variables_.emplace_back();
      TF_RETURN_IF_ERROR(LookupResource(context, HandleFromInput(context, input), &variable));
      mutexes.push_back(variable->mu());
    }
    // In address order, like TensorFlow's own ops, so that two ops cannot deadlock.
    std::sort(mutexes.begin(), mutexes.end());
    if (std::adjacent_find(mutexes.begin(), mutexes.end()) != mutexes.end()) {
      return tf::errors::InvalidArgument("the same variable was passed twice");
    }
    for (tf::mutex* mutex : mutexes) {
      if (access == kWrite) {
        write_locks_.emplace_back(*mutex);
      } else {
        read_locks_.emplace_back(*mutex);
      }
    }
    for (const auto& variable : variables_) {
      if (!variable->is_initialized) {
        return tf::errors::FailedPrecondition("a variable is not initialized");
      }
      if (variable->tensor()->dtype() != tf::DT_FLOAT) {
        return tf::errors::InvalidArgument("variables must be float32, got ",
                                           tf::DataTypeString(variable->tensor()->dtype()));
      }
    }
    return tf::OkStatus();
  }

  const tf::TensorShape& shape(int index) const { return variables_[index]->tensor()->shape(); }

  float* read(int index) const { return static_cast<float*>(variables_[index]->tensor()->data()); }

  // An earlier read may still share the buffer, and must keep its values.
  float* write(int index) {
    tf::Tensor& tensor = *variables_[index]->tensor();
    if (tensor.NumElements() > 0 && !tensor.RefCountIsOne()) tensor = tf::tensor::DeepCopy(tensor);
    return read(index);
  }

 private:
  std::vector<tf::core::RefCountPtr<tf::Var>> variables_;
  std::vector<tf::mutex_lock> write_locks_;
  std::vector<tf::tf_shared_lock> read_locks_;
};

}  // namespace ctr

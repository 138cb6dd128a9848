// Safe access to the weights among an op's inputs, which are resource variables or plain tensors.
#pragma once

#include <algorithm>
#include <vector>

#include "inputs.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/framework/tensor_util.h"

namespace ctr {

// Holds the inputs from `tables` to the last. Variables stay locked for as long as it lives.
class Tables {
 public:
  enum Access { kRead, kWrite };

  tf::Status open(tf::OpKernelContext* context, Access access) {
    int first, end;
    TF_RETURN_IF_ERROR(context->op_kernel().InputRange("tables", &first, &end));
    if (context->input_dtype(first) == tf::DT_RESOURCE) return lock(context, first, access);
    for (int i = first; i < context->num_inputs(); ++i) tensors_.push_back(&context->input(i));
    return tf::OkStatus();
  }

  const tf::TensorShape& shape(int index) const { return tensors_[index]->shape(); }

  float* read(int index) const { return data<float>(*tensors_[index]); }

  // For variables only. An earlier read may still share the buffer, and must keep its values.
  float* write(int index) {
    tf::Tensor& tensor = *variables_[index]->tensor();
    if (tensor.NumElements() > 0 && !tensor.RefCountIsOne()) tensor = tf::tensor::DeepCopy(tensor);
    return read(index);
  }

 private:
  tf::Status lock(tf::OpKernelContext* context, int first_input, Access access) {
    std::vector<tf::mutex*> mutexes;
    for (int input = first_input; input < context->num_inputs(); ++input) {
      if (context->input(input).NumElements() != 1) {
        return InvalidArgument("input ", input, " must be one variable");
      }
      auto& variable = variables_.emplace_back();
      TF_RETURN_IF_ERROR(LookupResource(context, HandleFromInput(context, input), &variable));
      mutexes.push_back(variable->mu());
    }
    // In address order, like TensorFlow's own ops, so that two ops cannot deadlock.
    std::sort(mutexes.begin(), mutexes.end());
    if (std::adjacent_find(mutexes.begin(), mutexes.end()) != mutexes.end()) {
      return InvalidArgument("the same variable was passed twice");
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
        return InvalidArgument("variables must be float32, got ",
                               tf::DataTypeString(variable->tensor()->dtype()));
      }
      tensors_.push_back(variable->tensor());
    }
    return tf::OkStatus();
  }

  std::vector<const tf::Tensor*> tensors_;
  std::vector<tf::core::RefCountPtr<tf::Var>> variables_;
  std::vector<tf::mutex_lock> write_locks_;
  std::vector<tf::tf_shared_lock> read_locks_;
};

}  // namespace ctr

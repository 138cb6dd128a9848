// Reads and checks the tensors that several ops take.
#pragma once

#include <string>
#include <vector>

#include "../checks.h"
#include "../problem.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace ctr {

namespace tf = tensorflow;
using tf::errors::InvalidArgument;

inline const tf::Tensor& input(tf::OpKernelContext* context, const char* name, int position = 0) {
  int first, end;
  TF_CHECK_OK(context->op_kernel().InputRange(name, &first, &end));
  return context->input(first + position);
}

template <typename T>
T* data(const tf::Tensor& tensor) {
  return static_cast<T*>(tensor.data());
}

template <typename T>
tf::Status allocate(tf::OpKernelContext* context, int output, const tf::TensorShape& shape,
                    T*& start) {
  tf::Tensor* tensor;
  TF_RETURN_IF_ERROR(context->allocate_output(output, shape, &tensor));
  start = data<T>(*tensor);
  return tf::OkStatus();
}

inline tf::Status expect_shape(const char* name, const tf::TensorShape& actual,
                               const tf::TensorShape& expected) {
  if (actual == expected) return tf::OkStatus();
  return InvalidArgument(name, " has shape ", actual.DebugString(), ", expected ",
                         expected.DebugString());
}

inline tf::Status expect_input(tf::OpKernelContext* context, const char* name,
                               const tf::TensorShape& expected) {
  return expect_shape(name, input(context, name).shape(), expected);
}

inline tf::Status check_ids(const tf::Tensor& ids, int64_t limit) {
  const int64_t bad = find_bad_id(data<int32_t>(ids), ids.NumElements(), limit);
  if (bad < 0) return tf::OkStatus();
  std::string place = std::to_string(bad);
  if (ids.dims() == 2)
    place = tf::strings::StrCat(bad / ids.dim_size(1), ",", bad % ids.dim_size(1));
  return InvalidArgument("ids[", place, "] = ", data<int32_t>(ids)[bad], " is not in [0, ", limit,
                         ")");
}

// The inputs `ids`, `values` and `ragged`, which is the slots and the lengths, or nothing.
class InputRows : public Rows {
 public:
  InputRows() : Rows{} {}
  InputRows(const InputRows&) = delete;

  tf::Status read(tf::OpKernelContext* context, int slot_count, int64_t id_limit) {
    tf::OpInputList ragged;
    TF_RETURN_IF_ERROR(context->input_list("ragged", &ragged));
    const tf::Tensor& id_tensor = input(context, "ids");
    ids = data<int32_t>(id_tensor);
    values = data<float>(input(context, "values"));
    if (ragged.size() == 0) {
      TF_RETURN_IF_ERROR(read_padded(context, id_tensor.shape(), slot_count));
    } else if (ragged.size() == 2) {
      TF_RETURN_IF_ERROR(read_lengths(ragged[1], id_tensor.shape()));
      TF_RETURN_IF_ERROR(expect_input(context, "values", id_tensor.shape()));
      TF_RETURN_IF_ERROR(read_slots(ragged[0], slot_count));
    } else {
      return InvalidArgument("ragged rows need both slots and lengths");
    }
    return check_ids(id_tensor, id_limit);
  }

  tf::Status read_labels(tf::OpKernelContext* context) {
    labels = data<float>(input(context, "labels"));
    return expect_input(context, "labels", {count});
  }

  tf::Status read_weights(tf::OpKernelContext* context) {
    weights = data<float>(input(context, "weights"));
    return expect_input(context, "weights", {count});
  }

 private:
  tf::Status read_padded(tf::OpKernelContext* context, const tf::TensorShape& shape,
                         int slot_count) {
    if (shape.dims() != 2 || shape.dim_size(1) != slot_count) {
      return InvalidArgument("ids has shape ", shape.DebugString(), ", expected [B,", slot_count,
                             "]");
    }
    count = shape.dim_size(0);
    length = slot_count;
    same_values = input(context, "values").dims() == 1;
    return expect_input(context, "values", same_values ? tf::TensorShape{length} : shape);
  }

  tf::Status read_lengths(const tf::Tensor& tensor, const tf::TensorShape& shape) {
    count = tensor.NumElements();
    TF_RETURN_IF_ERROR(expect_shape("lengths", tensor.shape(), {count}));
    const int32_t* lengths = data<int32_t>(tensor);
    starts_.resize(count + 1);
    for (int64_t r = 0; r < count; ++r) {
      if (lengths[r] < 0) return InvalidArgument("lengths[", r, "] = ", lengths[r], " is negative");
      starts_[r + 1] = starts_[r] + lengths[r];
    }
    starts = starts_.data();
    if (shape.dims() == 1 && shape.dim_size(0) == starts[count]) return tf::OkStatus();
    return InvalidArgument("ids has shape ", shape.DebugString(), ", but lengths add up to ",
                           starts[count]);
  }

  tf::Status read_slots(const tf::Tensor& tensor, int slot_count) {
    TF_RETURN_IF_ERROR(expect_shape("slots", tensor.shape(), {starts[count]}));
    slots = data<int32_t>(tensor);
    const int64_t bad = find_bad_slots(*this, slot_count);
    if (bad < 0) return tf::OkStatus();
    return InvalidArgument("the slots of row ", bad, " do not rise within [0, ", slot_count, ")");
  }

  std::vector<int64_t> starts_;
};

}  // namespace ctr

// The ops that look up and update one table.
#pragma once

#include <optional>
#include <vector>

#include "../lookups.h"
#include "base.h"
#include "tables.h"

namespace ctr {

class DistinctOp final : public RowsOp {
 public:
  explicit DistinctOp(tf::OpKernelConstruction* context) : RowsOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("limit", &limit_));
  }

 private:
  tf::Status run(tf::OpKernelContext* context) override {
    InputRows rows;
    TF_RETURN_IF_ERROR(rows.read(context, slot_fields().size(), limit_));
    TF_RETURN_IF_ERROR(rows.read_weights(context));

    const tf::mutex_lock lock(mutex_);
    if (!ids_) ids_.emplace(limit_);
    const int64_t count = ids_->mark(rows);
    int32_t *distinct, *index;
    float* mass;
    TF_RETURN_IF_ERROR(allocate(context, 0, {count}, distinct));
    TF_RETURN_IF_ERROR(allocate(context, 1, input(context, "ids").shape(), index));
    TF_RETURN_IF_ERROR(allocate(context, 2, {count}, mass));
    ids_->write(rows, distinct, index, mass);
    return tf::OkStatus();
  }

  int32_t limit_;
  tf::mutex mutex_;
  std::optional<DistinctIds> ids_;
};

// A table is [N] or [N, K].
inline tf::Status read_width(const tf::TensorShape& table, int64_t& width) {
  if (table.dims() != 1 && table.dims() != 2) {
    return InvalidArgument("the table has shape ", table.DebugString(), ", expected [N] or [N,K]");
  }
  width = table.dims() == 1 ? 1 : table.dim_size(1);
  return tf::OkStatus();
}

class PoolingOp : public RowsOp {
 protected:
  using RowsOp::RowsOp;

  struct Call {
    Tables tables;
    InputRows rows;
    Pooling pooling;
    tf::TensorShape sums;
  };

  tf::Status begin(tf::OpKernelContext* context, Call& call) const {
    TF_RETURN_IF_ERROR(call.tables.open(context, Tables::kRead));
    int64_t width = 0;
    TF_RETURN_IF_ERROR(read_width(call.tables.shape(0), width));
    const int64_t ids = call.tables.shape(0).dim_size(0), fields = slot_fields().back() + 1;
    call.pooling = {slot_fields().data(), fields, ids, width};
    TF_RETURN_IF_ERROR(call.rows.read(context, slot_fields().size(), ids));
    return tf::TensorShape::BuildTensorShape({call.rows.count, fields, width}, &call.sums);
  }
};

class PoolOp final : public PoolingOp {
 public:
  explicit PoolOp(tf::OpKernelConstruction* context) : PoolingOp(context) {}

 private:
  tf::Status run(tf::OpKernelContext* context) override {
    Call call;
    float* sums;
    TF_RETURN_IF_ERROR(begin(context, call));
    TF_RETURN_IF_ERROR(allocate(context, 0, call.sums, sums));
    call.pooling.forward(call.rows, call.tables.read(0), sums);
    return tf::OkStatus();
  }
};

class PoolGradientOp final : public PoolingOp {
 public:
  explicit PoolGradientOp(tf::OpKernelConstruction* context) : PoolingOp(context) {}

 private:
  tf::Status run(tf::OpKernelContext* context) override {
    Call call;
    float* by_table;
    TF_RETURN_IF_ERROR(begin(context, call));
    TF_RETURN_IF_ERROR(expect_input(context, "by_sums", call.sums));
    TF_RETURN_IF_ERROR(allocate(context, 0, call.tables.shape(0), by_table));
    call.pooling.backward(call.rows, data<float>(input(context, "by_sums")), by_table);
    return tf::OkStatus();
  }
};

class AdagradRowsOp final : public Op {
 public:
  using Op::Op;

 private:
  enum Variable { kTable, kAccumulator };

  tf::Status run(tf::OpKernelContext* context) override {
    Tables tables;
    TF_RETURN_IF_ERROR(tables.open(context, Tables::kWrite));
    const tf::Tensor& ids = input(context, "ids");
    RowGradients rows{ids.NumElements(), 0, data<int32_t>(ids),
                      data<float>(input(context, "gradients")), data<float>(input(context, "l2"))};
    tf::TensorShape shape = tables.shape(kTable);
    TF_RETURN_IF_ERROR(read_width(shape, rows.width));
    TF_RETURN_IF_ERROR(expect_shape("the accumulator", tables.shape(kAccumulator), shape));
    TF_RETURN_IF_ERROR(check_ids(ids, shape.dim_size(0)));
    TF_RETURN_IF_ERROR(shape.SetDimWithStatus(0, rows.count));
    TF_RETURN_IF_ERROR(expect_input(context, "gradients", shape));
    TF_RETURN_IF_ERROR(expect_input(context, "l2", {rows.count}));
    TF_RETURN_IF_ERROR(expect_input(context, "rate", {}));
    const float rate = *data<float>(input(context, "rate"));
    adagrad_rows(rows, rate, tables.write(kTable), tables.write(kAccumulator));
    return tf::OkStatus();
  }
};

}  // namespace ctr

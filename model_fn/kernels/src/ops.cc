// The TensorFlow ops: they check their inputs and hand plain pointers to the engine.
#include <algorithm>
#include <new>
#include <string>
#include <vector>

#include "checks.h"
#include "engine.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/platform/threadpool.h"
#include "variables.h"

namespace ctr {
namespace {

using tf::errors::InvalidArgument;

tf::Status one_value_a_row(tf::shape_inference::InferenceContext* context) {
  int ragged;
  TF_RETURN_IF_ERROR(context->GetAttr("ragged_count", &ragged));
  const auto by_row = context->input(ragged == 2 ? 3 : 0);  // the lengths or the ids
  const auto rows = context->Rank(by_row) > 0 ? context->Dim(by_row, 0) : context->UnknownDim();
  for (int i = 0; i < context->num_outputs(); ++i) context->set_output(i, context->Vector(rows));
  return tf::OkStatus();
}

// `ragged` is the slots and the lengths, or nothing. `tables` is w alone for LR, else w and v.
REGISTER_OP("CtrTerms")
    .Input("ids: int32")
    .Input("values: float")
    .Input("ragged: ragged_count * int32")
    .Input("tables: table_count * resource")
    .Output("linear: float")
    .Output("interaction: float")
    .Attr("ragged_count: int >= 0")
    .Attr("table_count: int >= 1")
    .Attr("kind: {'lr', 'fm', 'ffm'}")
    .Attr("slot_fields: list(int) >= 1")
    .Attr("threads: int >= 1")
    .Attr("instruction_set: string")
    .SetShapeFn(one_value_a_row);

REGISTER_OP("CtrAdagradSteps")
    .Input("ids: int32")
    .Input("values: float")
    .Input("ragged: ragged_count * int32")
    .Input("labels: float")
    .Input("weights: float")
    .Input("linear_rate: float")
    .Input("factor_rate: float")
    .Input("tables: table_count * resource")
    .Input("table_accumulators: table_count * resource")
    .Input("bias: resource")
    .Input("bias_accumulator: resource")
    .Input("penalties: resource")
    .Output("linear: float")
    .Output("interaction: float")
    .Output("logits: float")
    .Attr("ragged_count: int >= 0")
    .Attr("table_count: int >= 1")
    .Attr("kind: {'lr', 'fm', 'ffm'}")
    .Attr("slot_fields: list(int) >= 1")
    .Attr("threads: int >= 1")
    .Attr("instruction_set: string")
    .Attr("batch_size: int >= 1")
    .SetShapeFn(one_value_a_row);

tf::Status expect_shape(const char* name, const tf::TensorShape& actual,
                        const tf::TensorShape& expected) {
  if (actual == expected) return tf::OkStatus();
  return InvalidArgument(name, " has shape ", actual.DebugString(), ", expected ",
                         expected.DebugString());
}

template <typename T>
T* data(const tf::Tensor& tensor) {
  return static_cast<T*>(tensor.data());
}

// What the two ops share: their attributes, the rows, the tables and the outputs.
class ModelOp : public tf::OpKernel {
 public:
  explicit ModelOp(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, read_attributes(context));
  }

  void Compute(tf::OpKernelContext* context) final {
    // TensorFlow's pool threads do the same, and a share must not depend on who runs it.
    const tf::port::ScopedFlushDenormal flush;
    try {
      OP_REQUIRES_OK(context, run(context));
    } catch (const std::bad_alloc&) {
      context->SetStatus(tf::errors::ResourceExhausted("no memory for the op's scratch space"));
    }
  }

 protected:
  enum Input { kIds, kValues, kSlots, kLengths };
  enum Table { kW, kV };

  virtual tf::Status run(tf::OpKernelContext* context) = 0;

  tf::Status read_model(const LockedVariables& variables, Model& model) const {
    const tf::TensorShape& w = variables.shape(kW);
    if (w.dims() != 1) return InvalidArgument("w has shape ", w.DebugString(), ", expected [N]");
    model.kind = kind_;
    model.slots = slot_fields_.size();
    model.slot_fields = slot_fields_.data();
    model.ids = w.dim_size(0);
    model.w = variables.read(kW);
    if (kind_ == Kind::kLr) return tf::OkStatus();

    const tf::TensorShape& v = variables.shape(kV);
    const int blocks = kind_ == Kind::kFfm ? model.fields() : 1;
    if (v.dims() != 2 || v.dim_size(0) != model.ids || v.dim_size(1) == 0 ||
        v.dim_size(1) % blocks != 0) {
      return InvalidArgument("v has shape ", v.DebugString(), ", expected [", model.ids, ",",
                             blocks, "*K]");
    }
    model.width = v.dim_size(1);
    model.v = variables.read(kV);
    return tf::OkStatus();
  }

  // Ragged rows point into `starts`.
  tf::Status read_rows(tf::OpKernelContext* context, const Model& model,
                       std::vector<int64_t>& starts, Rows& rows) const {
    const tf::Tensor& ids = context->input(kIds);
    rows.ids = data<int32_t>(ids);
    rows.values = data<float>(context->input(kValues));
    TF_RETURN_IF_ERROR(ragged_ ? read_ragged_shape(context, model, starts, rows)
                               : read_padded_shape(context, model, rows));
    const int64_t bad = find_bad_id(rows.ids, ids.NumElements(), model.ids);
    if (bad < 0) return tf::OkStatus();
    const std::string place = ragged_
                                  ? std::to_string(bad)
                                  : tf::strings::StrCat(bad / model.slots, ",", bad % model.slots);
    return InvalidArgument("ids[", place, "] = ", rows.ids[bad], " is not in [0, ", model.ids, ")");
  }

  static tf::Status read_padded_shape(tf::OpKernelContext* context, const Model& model,
                                      Rows& rows) {
    const tf::TensorShape& ids = context->input(kIds).shape();
    const tf::TensorShape& values = context->input(kValues).shape();
    if (ids.dims() != 2 || ids.dim_size(1) != model.slots) {
      return InvalidArgument("ids has shape ", ids.DebugString(), ", expected [B,", model.slots,
                             "]");
    }
    rows.count = ids.dim_size(0);
    rows.length = model.slots;
    rows.same_values = values.dims() == 1;
    return expect_shape("values", values, rows.same_values ? tf::TensorShape{model.slots} : ids);
  }

  static tf::Status read_ragged_shape(tf::OpKernelContext* context, const Model& model,
                                      std::vector<int64_t>& starts, Rows& rows) {
    const tf::Tensor& lengths = context->input(kLengths);
    rows.count = lengths.NumElements();
    TF_RETURN_IF_ERROR(expect_shape("lengths", lengths.shape(), {rows.count}));
    const int32_t* length = data<int32_t>(lengths);
    starts.assign(rows.count + 1, 0);
    for (int64_t r = 0; r < rows.count; ++r) {
      if (length[r] < 0) return InvalidArgument("lengths[", r, "] = ", length[r], " is negative");
      starts[r + 1] = starts[r] + length[r];
    }
    const tf::TensorShape& ids = context->input(kIds).shape();
    if (ids.dims() != 1 || ids.dim_size(0) != starts.back()) {
      return InvalidArgument("ids has shape ", ids.DebugString(), ", but lengths add up to ",
                             starts.back());
    }
    TF_RETURN_IF_ERROR(expect_shape("values", context->input(kValues).shape(), ids));
    TF_RETURN_IF_ERROR(expect_shape("slots", context->input(kSlots).shape(), ids));
    rows.starts = starts.data();
    rows.slots = data<int32_t>(context->input(kSlots));
    const int64_t bad = find_bad_slots(rows, model.slots);
    if (bad < 0) return tf::OkStatus();
    return InvalidArgument("the slots of row ", bad, " do not rise within [0, ", model.slots, ")");
  }

  static tf::Status allocate_scores(tf::OpKernelContext* context, const Rows& rows,
                                    Scores& scores) {
    float** const outputs[] = {&scores.linear, &scores.interaction, &scores.logits};
    for (int i = 0; i < context->num_outputs(); ++i) {
      tf::Tensor* output;
      TF_RETURN_IF_ERROR(context->allocate_output(i, {rows.count}, &output));
      *outputs[i] = data<float>(*output);
    }
    return tf::OkStatus();
  }

  Machine machine(tf::OpKernelContext* context) const {
    auto* pool = context->device()->tensorflow_cpu_worker_threads()->workers;
    return {make_worker_, threads_, [pool](auto work) { pool->Schedule(std::move(work)); }};
  }

  int after_rows(int input) const { return (ragged_ ? kLengths : kValues) + 1 + input; }
  int table_count() const { return kind_ == Kind::kLr ? 1 : 2; }

 private:
  tf::Status read_attributes(tf::OpKernelConstruction* context) {
    std::string kind, wanted_set;
    int ragged, tables;
    TF_RETURN_IF_ERROR(context->GetAttr("ragged_count", &ragged));
    TF_RETURN_IF_ERROR(context->GetAttr("kind", &kind));
    TF_RETURN_IF_ERROR(context->GetAttr("table_count", &tables));
    TF_RETURN_IF_ERROR(context->GetAttr("slot_fields", &slot_fields_));
    TF_RETURN_IF_ERROR(context->GetAttr("threads", &threads_));
    TF_RETURN_IF_ERROR(context->GetAttr("instruction_set", &wanted_set));

    kind_ = kind == "lr" ? Kind::kLr : kind == "fm" ? Kind::kFm : Kind::kFfm;
    ragged_ = ragged > 0;
    if (ragged_ && ragged != 2) return InvalidArgument("ragged rows need both slots and lengths");
    if (tables != table_count()) {
      return InvalidArgument(kind, kind_ == Kind::kLr ? " takes w but no v" : " takes w and v");
    }
    if (slot_fields_.front() < 0 || slot_fields_.back() == INT32_MAX ||
        !std::is_sorted(slot_fields_.begin(), slot_fields_.end())) {
      return InvalidArgument("slot_fields must be field numbers in non-decreasing order");
    }
    for (const InstructionSet& set : instruction_sets()) {
      if (wanted_set.empty() || wanted_set == set.name) {
        make_worker_ = set.make_worker;
        return tf::OkStatus();
      }
    }
    return InvalidArgument("this CPU has no instruction set \"", wanted_set, "\"; its best is ",
                           instruction_sets().front().name);
  }

  Kind kind_;
  bool ragged_;
  std::vector<int32_t> slot_fields_;
  int threads_;
  MakeWorker make_worker_;
};

class TermsOp final : public ModelOp {
 public:
  using ModelOp::ModelOp;

 private:
  tf::Status run(tf::OpKernelContext* context) override {
    LockedVariables variables;
    Model model{};
    Rows rows{};
    std::vector<int64_t> starts;
    Scores scores{};
    TF_RETURN_IF_ERROR(variables.lock(context, after_rows(0), LockedVariables::kRead));
    TF_RETURN_IF_ERROR(read_model(variables, model));
    TF_RETURN_IF_ERROR(read_rows(context, model, starts, rows));
    TF_RETURN_IF_ERROR(allocate_scores(context, rows, scores));
    score(machine(context), model, rows, scores);
    return tf::OkStatus();
  }
};

class AdagradStepsOp final : public ModelOp {
 public:
  explicit AdagradStepsOp(tf::OpKernelConstruction* context) : ModelOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("batch_size", &batch_size_));
  }

 private:
  // Positions among the inputs, after the rows.
  enum Input { kLabels, kWeights, kLinearRate, kFactorRate, kFirstVariable };

  // Positions among the variables, after the tables.
  int accumulator(Table table) const { return table_count() + table; }
  int bias() const { return 2 * table_count(); }
  int bias_accumulator() const { return bias() + 1; }
  int penalties() const { return bias() + 2; }

  tf::Status run(tf::OpKernelContext* context) override {
    const tf::mutex_lock lock(trainer_mutex_);
    LockedVariables variables;
    Model model{};
    Rows rows{};
    std::vector<int64_t> starts;
    Scores scores{};
    TF_RETURN_IF_ERROR(
        variables.lock(context, after_rows(kFirstVariable), LockedVariables::kWrite));
    TF_RETURN_IF_ERROR(read_model(variables, model));
    TF_RETURN_IF_ERROR(read_rows(context, model, starts, rows));
    TF_RETURN_IF_ERROR(check_shapes(context, variables, model, rows));
    TF_RETURN_IF_ERROR(allocate_scores(context, rows, scores));

    rows.labels = data<float>(context->input(after_rows(kLabels)));
    rows.weights = data<float>(context->input(after_rows(kWeights)));
    Adagrad adagrad{};
    adagrad.linear_rate = *data<float>(context->input(after_rows(kLinearRate)));
    adagrad.factor_rate = *data<float>(context->input(after_rows(kFactorRate)));
    adagrad.penalties = variables.read(penalties());
    model.bias = variables.write(bias());
    adagrad.bias_accumulator = variables.write(bias_accumulator());
    model.w = variables.write(kW);
    adagrad.w_accumulator = variables.write(accumulator(kW));
    if (model.kind != Kind::kLr) {
      model.v = variables.write(kV);
      adagrad.v_accumulator = variables.write(accumulator(kV));
    }
    trainer_.train(machine(context), model, adagrad, rows, batch_size_, scores);
    return tf::OkStatus();
  }

  tf::Status check_shapes(tf::OpKernelContext* context, const LockedVariables& variables,
                          const Model& model, const Rows& rows) const {
    const auto input = [&](int index) { return context->input(after_rows(index)).shape(); };
    const auto variable = [&](int index) { return variables.shape(index); };
    TF_RETURN_IF_ERROR(expect_shape("labels", input(kLabels), {rows.count}));
    TF_RETURN_IF_ERROR(expect_shape("weights", input(kWeights), {rows.count}));
    TF_RETURN_IF_ERROR(expect_shape("linear_rate", input(kLinearRate), {}));
    TF_RETURN_IF_ERROR(expect_shape("factor_rate", input(kFactorRate), {}));
    TF_RETURN_IF_ERROR(expect_shape("bias", variable(bias()), {1}));
    TF_RETURN_IF_ERROR(expect_shape("bias's accumulator", variable(bias_accumulator()), {1}));
    TF_RETURN_IF_ERROR(expect_shape("penalties", variable(penalties()), {model.ids, 2}));
    TF_RETURN_IF_ERROR(expect_shape("w's accumulator", variable(accumulator(kW)), variable(kW)));
    if (model.kind == Kind::kLr) return tf::OkStatus();
    return expect_shape("v's accumulator", variable(accumulator(kV)), variable(kV));
  }

  int64_t batch_size_;
  tf::mutex trainer_mutex_;
  Trainer trainer_;
};

REGISTER_KERNEL_BUILDER(Name("CtrTerms").Device(tf::DEVICE_CPU), TermsOp);
REGISTER_KERNEL_BUILDER(Name("CtrAdagradSteps").Device(tf::DEVICE_CPU), AdagradStepsOp);

}  // namespace
}  // namespace ctr

// For Python, which asks without building a graph. Null past the last one.
extern "C" const char* ctr_instruction_set(size_t rank) {
  const auto& sets = ctr::instruction_sets();
  return rank < sets.size() ? sets[rank].name.c_str() : nullptr;
}

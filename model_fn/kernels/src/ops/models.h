// The ops that score and train a whole model.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "../engine.h"
#include "base.h"
#include "tables.h"
#include "tensorflow/core/platform/threadpool.h"

namespace ctr {

class ModelOp : public RowsOp {
 public:
  explicit ModelOp(tf::OpKernelConstruction* context) : RowsOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("threads", &threads_));
    OP_REQUIRES_OK(context, choose_instruction_set(context));
    OP_REQUIRES_OK(context, read_kind(context));
    OP_REQUIRES_OK(context, read_unpaired_slots(context));
  }

 protected:
  enum Table { kW, kV };

  // What one call works on.
  struct Call {
    Tables tables;
    Model model{};
    InputRows rows;
    Scores scores{};
  };

  // Checks the tables and the rows, and allocates the outputs `linear` and `interaction`.
  tf::Status begin(tf::OpKernelContext* context, Tables::Access access, Call& call) const {
    TF_RETURN_IF_ERROR(call.tables.open(context, access));
    TF_RETURN_IF_ERROR(read_model(call.tables, call.model));
    TF_RETURN_IF_ERROR(call.rows.read(context, call.model.slots, call.model.ids));
    TF_RETURN_IF_ERROR(allocate(context, 0, {call.rows.count}, call.scores.linear));
    return allocate(context, 1, {call.rows.count}, call.scores.interaction);
  }

  // Also checks the labels and weights, and allocates `logits`.
  tf::Status begin_training(tf::OpKernelContext* context, Call& call) const {
    TF_RETURN_IF_ERROR(begin(context, Tables::kWrite, call));
    TF_RETURN_IF_ERROR(call.rows.read_labels(context));
    TF_RETURN_IF_ERROR(call.rows.read_weights(context));
    return allocate(context, 2, {call.rows.count}, call.scores.logits);
  }

  Machine machine(tf::OpKernelContext* context) const {
    auto* pool = context->device()->tensorflow_cpu_worker_threads()->workers;
    return {make_worker_, threads_, [pool](auto work) { pool->Schedule(std::move(work)); }};
  }

  bool has_v() const { return kind_ != Kind::kLr; }
  int table_count() const { return 1 + has_v(); }

 private:
  tf::Status choose_instruction_set(tf::OpKernelConstruction* context) {
    std::string wanted;
    TF_RETURN_IF_ERROR(context->GetAttr("instruction_set", &wanted));
    for (const InstructionSet& set : instruction_sets()) {
      if (wanted.empty() || wanted == set.name) {
        make_worker_ = set.make_worker;
        return tf::OkStatus();
      }
    }
    return InvalidArgument("this CPU has no instruction set \"", wanted, "\"; its best is ",
                           instruction_sets().front().name);
  }

  tf::Status read_kind(tf::OpKernelConstruction* context) {
    const std::map<std::string, Kind> kinds{{"lr", Kind::kLr},
                                            {"fm", Kind::kFm},
                                            {"ffm", Kind::kFfm},
                                            {"mlr", Kind::kMlr},
                                            {"poly2", Kind::kPoly2}};
    std::string name;
    int tables;
    TF_RETURN_IF_ERROR(context->GetAttr("kind", &name));
    TF_RETURN_IF_ERROR(context->GetAttr("table_count", &tables));
    kind_ = kinds.at(name);
    if (tables == table_count()) return tf::OkStatus();
    return InvalidArgument(name, has_v() ? " takes w and v" : " takes w but no v");
  }

  tf::Status read_unpaired_slots(tf::OpKernelConstruction* context) {
    std::vector<int64_t> unpaired;
    TF_RETURN_IF_ERROR(context->GetAttr("unpaired_slots", &unpaired));
    paired_.assign(slot_fields().size(), true);
    for (const size_t slot : unpaired) {
      if (slot >= paired_.size()) return InvalidArgument("unpaired_slots must be slots");
      paired_[slot] = false;
    }
    return tf::OkStatus();
  }

  tf::Status read_model(const Tables& tables, Model& model) const {
    const tf::TensorShape& w = tables.shape(kW);
    if (w.dims() != 1) return InvalidArgument("w has shape ", w.DebugString(), ", expected [N]");
    model.kind = kind_;
    model.slots = slot_fields().size();
    model.slot_fields = slot_fields().data();
    model.ids = w.dim_size(0);
    model.w = tables.read(kW);
    if (!has_v()) return tf::OkStatus();

    const tf::TensorShape& v = tables.shape(kV);
    model.v = tables.read(kV);
    if (kind_ == Kind::kPoly2) {
      model.buckets = v.num_elements();
      model.paired = paired_.data();
      if (v.dims() == 1 && model.buckets > 0 && model.buckets <= INT32_MAX) return tf::OkStatus();
      return InvalidArgument("v has shape ", v.DebugString(), ", expected [1 to 2^31 - 1]");
    }
    const int blocks = kind_ == Kind::kFfm ? model.fields() : kind_ == Kind::kMlr ? 2 : 1;
    if (v.dims() != 2 || v.dim_size(0) != model.ids || v.dim_size(1) == 0 ||
        v.dim_size(1) % blocks != 0) {
      return InvalidArgument("v has shape ", v.DebugString(), ", expected [", model.ids, ",",
                             blocks, "*K]");
    }
    model.width = v.dim_size(1);
    return tf::OkStatus();
  }

  Kind kind_;
  int threads_;
  MakeWorker make_worker_;
  std::vector<char> paired_;
};

class TermsOp final : public ModelOp {
 public:
  using ModelOp::ModelOp;

 private:
  tf::Status run(tf::OpKernelContext* context) override {
    Call call;
    TF_RETURN_IF_ERROR(begin(context, Tables::kRead, call));
    score(machine(context), call.model, call.rows, call.scores);
    return tf::OkStatus();
  }
};

class AdagradStepsOp final : public ModelOp {
 public:
  explicit AdagradStepsOp(tf::OpKernelConstruction* context) : ModelOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("batch_size", &batch_size_));
    OP_REQUIRES_OK(context, context->GetAttr("pair_penalty", &pair_penalty_));
  }

 private:
  // Positions among the variables, after the tables.
  int accumulator(Table table) const { return table_count() + table; }
  int bias() const { return 2 * table_count(); }
  int bias_accumulator() const { return bias() + 1; }
  int penalties() const { return bias() + 2; }

  tf::Status run(tf::OpKernelContext* context) override {
    const tf::mutex_lock lock(trainer_mutex_);
    Call call;
    TF_RETURN_IF_ERROR(begin_training(context, call));
    TF_RETURN_IF_ERROR(check_shapes(context, call.tables, call.model.ids));

    Update update{Update::kAdagrad};
    update.pair_penalty = pair_penalty_;
    update.linear_rate = *data<float>(input(context, "linear_rate"));
    update.factor_rate = *data<float>(input(context, "factor_rate"));
    update.penalties = call.tables.read(penalties());
    call.model.bias = call.tables.write(bias());
    update.bias = call.tables.write(bias_accumulator());
    call.model.w = call.tables.write(kW);
    update.w = call.tables.write(accumulator(kW));
    if (has_v()) {
      call.model.v = call.tables.write(kV);
      update.v = call.tables.write(accumulator(kV));
    }
    trainer_.train(machine(context), call.model, update, call.rows, batch_size_, call.scores);
    return tf::OkStatus();
  }

  tf::Status check_shapes(tf::OpKernelContext* context, const Tables& tables, int64_t ids) const {
    const auto shape = [&](int index) { return tables.shape(index); };
    TF_RETURN_IF_ERROR(expect_input(context, "linear_rate", {}));
    TF_RETURN_IF_ERROR(expect_input(context, "factor_rate", {}));
    TF_RETURN_IF_ERROR(expect_shape("bias", shape(bias()), {1}));
    TF_RETURN_IF_ERROR(expect_shape("bias's accumulator", shape(bias_accumulator()), {1}));
    TF_RETURN_IF_ERROR(expect_shape("penalties", shape(penalties()), {ids, 2}));
    TF_RETURN_IF_ERROR(expect_shape("w's accumulator", shape(accumulator(kW)), shape(kW)));
    if (!has_v()) return tf::OkStatus();
    return expect_shape("v's accumulator", shape(accumulator(kV)), shape(kV));
  }

  int64_t batch_size_;
  float pair_penalty_;
  tf::mutex trainer_mutex_;
  Trainer trainer_;
};

class GradientsOp final : public ModelOp {
 public:
  using ModelOp::ModelOp;

 private:
  enum Output { kBiasGradient = 3, kWGradient, kVGradient };

  tf::Status run(tf::OpKernelContext* context) override {
    const tf::mutex_lock lock(trainer_mutex_);
    Call call;
    TF_RETURN_IF_ERROR(begin_training(context, call));
    if (call.model.kind == Kind::kPoly2) return InvalidArgument("poly2 is only trained in place");
    TF_RETURN_IF_ERROR(expect_input(context, "bias", {1}));
    TF_RETURN_IF_ERROR(expect_input(context, "penalties", {call.model.ids, 2}));

    Update update{Update::kReport};
    update.penalties = data<float>(input(context, "penalties"));
    call.model.bias = data<float>(input(context, "bias"));
    TF_RETURN_IF_ERROR(allocate(context, kBiasGradient, {1}, update.bias));
    TF_RETURN_IF_ERROR(allocate(context, kWGradient, call.tables.shape(kW), update.w));
    if (has_v()) TF_RETURN_IF_ERROR(allocate(context, kVGradient, call.tables.shape(kV), update.v));
    trainer_.report_gradients(machine(context), call.model, update, call.rows, call.scores);
    return tf::OkStatus();
  }

  tf::mutex trainer_mutex_;
  Trainer trainer_;
};

}  // namespace ctr

// Registers the TensorFlow ops, which check their inputs and hand plain pointers to the engine.
// They are compiled as one file, because TensorFlow's headers take most of the build's time.
#include "ops/lookups.h"
#include "ops/models.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace ctr {
namespace {

using tf::shape_inference::InferenceContext;

// The rows are the first inputs.
tf::Status one_value_a_row(InferenceContext* context) {
  int ragged;
  TF_RETURN_IF_ERROR(context->GetAttr("ragged_count", &ragged));
  const auto by_row = context->input(ragged == 2 ? 3 : 0);  // the lengths or the ids
  const auto rows = context->Rank(by_row) > 0 ? context->Dim(by_row, 0) : context->UnknownDim();
  for (int i = 0; i < context->num_outputs(); ++i) context->set_output(i, context->Vector(rows));
  return tf::OkStatus();
}

tf::Status scores_and_gradients(InferenceContext* context) {
  std::vector<tf::shape_inference::ShapeHandle> tables;
  TF_RETURN_IF_ERROR(one_value_a_row(context));
  TF_RETURN_IF_ERROR(context->input("tables", &tables));
  TF_RETURN_IF_ERROR(context->set_output("bias_gradient", {context->Vector(1)}));
  return context->set_output("table_gradients", tables);
}

tf::Status distinct_index_and_mass(InferenceContext* context) {
  context->set_output(0, context->Vector(context->UnknownDim()));
  context->set_output(1, context->input(0));
  context->set_output(2, context->output(0));
  return tf::OkStatus();
}

tf::Status as_last_input(InferenceContext* context) {
  context->set_output(0, context->input(context->num_inputs() - 1));
  return tf::OkStatus();
}

#define CTR_REGISTER_OP(name, Kernel)                                 \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tf::DEVICE_CPU), Kernel); \
  REGISTER_OP(name)

// `ragged` is the slots and the lengths, or nothing.
#define CTR_REGISTER_ROWS_OP(name, Kernel)   \
  CTR_REGISTER_OP(name, Kernel)              \
      .Input("ids: int32")                   \
      .Input("values: float")                \
      .Input("ragged: ragged_count * int32") \
      .Attr("ragged_count: int >= 0")        \
      .Attr("slot_fields: list(int) >= 1")

// Each has an input `tables`, which is w alone for LR, and w and v otherwise.
#define CTR_REGISTER_MODEL_OP(name, Kernel)              \
  CTR_REGISTER_ROWS_OP(name, Kernel)                     \
      .Output("linear: float")                           \
      .Output("interaction: float")                      \
      .Attr("threads: int >= 1")                         \
      .Attr("instruction_set: string")                   \
      .Attr("table_count: int >= 1")                     \
      .Attr("kind: {'lr', 'fm', 'ffm', 'mlr', 'poly2'}") \
      .Attr("unpaired_slots: list(int) = []")

CTR_REGISTER_MODEL_OP("CtrTerms", TermsOp)
    .Input("tables: table_count * T")
    .Attr("T: {resource, float}")
    .SetShapeFn(one_value_a_row);

CTR_REGISTER_MODEL_OP("CtrAdagradSteps", AdagradStepsOp)
    .Input("labels: float")
    .Input("weights: float")
    .Input("linear_rate: float")
    .Input("factor_rate: float")
    .Input("tables: table_count * resource")
    .Input("table_accumulators: table_count * resource")
    .Input("bias: resource")
    .Input("bias_accumulator: resource")
    .Input("penalties: resource")
    .Output("logits: float")
    .Attr("batch_size: int >= 1")
    .Attr("pair_penalty: float")
    .SetShapeFn(one_value_a_row);

CTR_REGISTER_MODEL_OP("CtrGradients", GradientsOp)
    .Input("labels: float")
    .Input("weights: float")
    .Input("bias: float")
    .Input("penalties: float")
    .Input("tables: table_count * float")
    .Output("logits: float")
    .Output("bias_gradient: float")
    .Output("table_gradients: table_count * float")
    .SetShapeFn(scores_and_gradients);

CTR_REGISTER_ROWS_OP("CtrDistinct", DistinctOp)
    .Input("weights: float")
    .Output("distinct: int32")
    .Output("index: int32")
    .Output("mass: float")
    .Attr("limit: int >= 0")
    .SetShapeFn(distinct_index_and_mass);

CTR_REGISTER_ROWS_OP("CtrPool", PoolOp)
    .Input("tables: T")
    .Output("sums: float")
    .Attr("T: {resource, float}")
    .SetShapeFn(tf::shape_inference::UnknownShape);

CTR_REGISTER_ROWS_OP("CtrPoolGradient", PoolGradientOp)
    .Input("by_sums: float")
    .Input("tables: float")
    .Output("by_table: float")
    .SetShapeFn(as_last_input);

CTR_REGISTER_OP("CtrAdagradRows", AdagradRowsOp)
    .Input("ids: int32")
    .Input("gradients: float")
    .Input("l2: float")
    .Input("rate: float")
    .Input("tables: resource")
    .Input("accumulator: resource")
    .SetShapeFn(tf::shape_inference::NoOutputs);

}  // namespace
}  // namespace ctr

// For Python, which asks without building a graph. Null past the last one.
extern "C" const char* ctr_instruction_set(size_t rank) {
  const auto& sets = ctr::instruction_sets();
  return rank < sets.size() ? sets[rank].name.c_str() : nullptr;
}

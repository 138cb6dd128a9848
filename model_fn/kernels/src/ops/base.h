// What all the ops share: the choice of instruction set and threads, and how they fail.
#pragma once

#include <algorithm>
#include <new>
#include <string>
#include <vector>

#include "../engine.h"
#include "inputs.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/platform/threadpool.h"

namespace ctr {

class Op : public tf::OpKernel {
 public:
  explicit Op(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("threads", &threads_));
    OP_REQUIRES_OK(context, choose_instruction_set(context));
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
  virtual tf::Status run(tf::OpKernelContext* context) = 0;

  Machine machine(tf::OpKernelContext* context) const {
    auto* pool = context->device()->tensorflow_cpu_worker_threads()->workers;
    return {make_worker_, threads_, [pool](auto work) { pool->Schedule(std::move(work)); }};
  }

  static tf::Status read_slot_fields(tf::OpKernelConstruction* context,
                                     std::vector<int32_t>& fields) {
    TF_RETURN_IF_ERROR(context->GetAttr("slot_fields", &fields));
    if (fields.front() >= 0 && fields.back() < INT32_MAX &&
        std::is_sorted(fields.begin(), fields.end())) {
      return tf::OkStatus();
    }
    return InvalidArgument("slot_fields must be field numbers in non-decreasing order");
  }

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

  int threads_;
  MakeWorker make_worker_;
};

}  // namespace ctr

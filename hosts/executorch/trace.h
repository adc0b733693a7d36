// Reports a model's steps to ExecuTorch's event tracer, and so to ETDump.
#ifndef LW_HOSTS_EXECUTORCH_TRACE_H
#define LW_HOSTS_EXECUTORCH_TRACE_H

#include <executorch/runtime/core/event_tracer.h>

#include "lanewise.h"

namespace lanewise {

// Observes the model while it lives.
class Trace {
public:
  Trace(lw_model *model, executorch::runtime::EventTracer *tracer);
  Trace(const Trace &) = delete;
  Trace &operator=(const Trace &) = delete;
  ~Trace();

private:
  static void record(void *user, const lw_event *event);

  lw_model *model_;
  executorch::runtime::EventTracer *tracer_;
};

} // namespace lanewise

#endif

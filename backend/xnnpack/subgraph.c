#include "backend/xnnpack/subgraph.h"

// Shapes come with the first call.
static const size_t unknown_dims[XNN_MAX_TENSOR_DIMS];

static size_t rank_of(const lw_graph *graph, const lw_xnn_job *job, lw_value value) {
  return (size_t)lw_type_of(graph, value)->rank + job->lifted;
}

static enum xnn_datatype type_of(const lw_graph *graph, const lw_xnn_port *port) {
  if (port->quant.kind) return xnn_datatype_qint8;
  return lw_dtype_of(graph, port->value) == LW_F16 ? xnn_datatype_fp16 : xnn_datatype_fp32;
}

enum xnn_status lw_xnn_temporary(const lw_xnn_site *site, enum xnn_datatype type, uint32_t *id) {
  return xnn_define_tensor_value(site->subgraph, type,
                                 rank_of(site->graph, site->job, site->job->output.value),
                                 unknown_dims, NULL, XNN_INVALID_VALUE_ID, 0, id);
}

static enum xnn_status add_tensor(lw_xnn_subgraph *subgraph, const lw_xnn_job *job,
                                  const lw_xnn_port *port, uint32_t flags, uint32_t *id) {
  const uint32_t position = subgraph->tensor_count++;
  subgraph->tensors[position] = (lw_xnn_tensor){.port = *port, .job = job, .flags = flags};
  const size_t rank = rank_of(subgraph->graph, job, port->value);
  if (port->quant.kind)
    return xnn_define_quantized_tensor_value(subgraph->handle, xnn_datatype_qint8, port->quant.zero,
                                             lw_xnn_scale(port), rank, unknown_dims, NULL, position,
                                             flags, id);
  return xnn_define_tensor_value(subgraph->handle, type_of(subgraph->graph, port), rank,
                                 unknown_dims, NULL, position, flags, id);
}

static enum xnn_status find_input(lw_xnn_subgraph *subgraph, const lw_xnn_job *job,
                                  const lw_xnn_port *port, uint32_t *id) {
  for (*id = subgraph->tensor_count; (*id)-- > 0;) {
    const lw_xnn_port *known = &subgraph->tensors[*id].port;
    if (known->value == port->value && lw_xnn_same_scale(known, port)) return xnn_status_success;
  }
  return add_tensor(subgraph, job, port, XNN_VALUE_FLAG_EXTERNAL_INPUT, id);
}

enum xnn_status lw_xnn_convert(const lw_xnn_site *site, uint32_t from, uint32_t to) {
  return xnn_define_unary(site->subgraph, xnn_unary_convert, NULL, from, to, 0);
}

static enum xnn_status define_upcast(lw_xnn_site site) {
  for (int32_t i = 0; i < site.job->input_count; i++) {
    if (type_of(site.graph, &site.job->inputs[i]) != xnn_datatype_fp16) continue;
    const uint32_t half = site.inputs[i];
    LW_XNN_TRY(lw_xnn_temporary(&site, xnn_datatype_fp32, &site.inputs[i]));
    LW_XNN_TRY(lw_xnn_convert(&site, half, site.inputs[i]));
  }
  if (site.type != xnn_datatype_fp16) return site.job->define(&site);
  const uint32_t half = site.output;
  site.type = xnn_datatype_fp32;
  LW_XNN_TRY(lw_xnn_temporary(&site, site.type, &site.output));
  LW_XNN_TRY(site.job->define(&site));
  return lw_xnn_convert(&site, site.output, half);
}

enum xnn_status lw_xnn_add_job(lw_xnn_subgraph *subgraph, const lw_claim *claim,
                               const lw_xnn_staged *staged, bool is_output) {
  const lw_xnn_job *job = lw_xnn_job_of(claim);
  lw_xnn_site site = {.subgraph = subgraph->handle,
                      .graph = subgraph->graph,
                      .node = claim->covered[0],
                      .job = job,
                      .type = type_of(subgraph->graph, &job->output)};
  for (int32_t i = 0; i < job->input_count; i++)
    LW_XNN_TRY(find_input(subgraph, job, &job->inputs[i], &site.inputs[i]));
  if (job->weights.format != LW_XNN_NO_WEIGHTS) LW_XNN_TRY(lw_xnn_define_weights(&site, staged));
  LW_XNN_TRY(add_tensor(subgraph, job, &job->output, is_output ? XNN_VALUE_FLAG_EXTERNAL_OUTPUT : 0,
                        &site.output));
  return job->dtype == LW_F32 ? define_upcast(site) : job->define(&site);
}

lw_status lw_xnn_report(enum xnn_status status, const char *action, lw_error *error) {
  if (status == xnn_status_success) return LW_OK;
  if (status == xnn_status_out_of_memory) return lw_no_memory(error);
  return lw_fail(error, LW_UNSUPPORTED,
                 "XNNPACK could not %s (its status %d); the option engines=simd,fallback avoids it",
                 action, (int)status);
}

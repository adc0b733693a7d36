#include "backend/xnnpack/staging.h"

#include <stdlib.h>

#include "base/quantized_values.h"

// XNNPACK's int4 values are unsigned.
enum { INT4_ZERO = 8 };

static size_t count_of(const lw_graph *graph, lw_value value) {
  return (size_t)lw_type_count(lw_type_of(graph, value));
}

static size_t channels_of(const lw_graph *graph, const lw_xnn_job *job) {
  return (size_t)lw_type_of(graph, job->weights.sources[LW_XNN_FILTER])->dims[0];
}

static size_t scale_count(const lw_graph *graph, const lw_xnn_job *job) {
  return job->weights.format == LW_XNN_QB4W
             ? count_of(graph, job->weights.sources[LW_XNN_FILTER_SCALE])
             : channels_of(graph, job);
}

static const lw_dtype filter_dtypes[] = {[LW_XNN_F32] = LW_F32,
                                         [LW_XNN_F16] = LW_F16,
                                         [LW_XNN_QC8W] = LW_I8,
                                         [LW_XNN_QC4W] = LW_I4,
                                         [LW_XNN_QB4W] = LW_I4};

lw_status lw_xnn_borrow(const lw_graph *graph, const lw_xnn_job *job, lw_xnn_source first,
                        lw_xnn_sources *sources, lw_error *error) {
  const lw_value *values = job->weights.sources;
  *sources = (lw_xnn_sources){.job = job, .channels = channels_of(graph, job)};
  sources->depth = count_of(graph, values[LW_XNN_FILTER]) / sources->channels;
  for (size_t i = first; i < LW_XNN_SOURCE_COUNT; i++) {
    if (values[i] == LW_NO_VALUE) continue;
    const void *data;
    LW_TRY(lw_graph_acquire(graph, values[i], &data, error));
    sources->at[i].data = data;
    sources->at[i].dtype = lw_dtype_of(graph, values[i]);
    sources->at[i].count = count_of(graph, values[i]);
  }
  return LW_OK;
}

void lw_xnn_return(const lw_graph *graph, const lw_xnn_sources *sources) {
  for (size_t i = 0; i < LW_XNN_SOURCE_COUNT; i++)
    if (sources->at[i].data)
      lw_graph_release(graph, sources->job->weights.sources[i], sources->at[i].data);
}

// A source of one element serves for all.
static double element(const lw_xnn_sources *sources, lw_xnn_source which, size_t index,
                      double otherwise) {
  if (!sources->at[which].data) return otherwise;
  return lw_load_number(sources->at[which].data, sources->at[which].dtype,
                        sources->at[which].count == 1 ? 0 : (ptrdiff_t)index);
}

float lw_xnn_filter_scale(const lw_xnn_sources *sources, size_t index) {
  return (float)(element(sources, LW_XNN_FILTER_SCALE, index, 1) / sources->job->weights.levels);
}

double lw_xnn_bias(const lw_xnn_sources *sources, size_t channel) {
  const double bias =
      element(sources, LW_XNN_BIAS, channel, 0) * element(sources, LW_XNN_BIAS_SCALE, channel, 1);
  const double input_scale = lw_xnn_scale(&sources->job->inputs[0]);
  if (input_scale != 0) return rint(bias / (input_scale * lw_xnn_filter_scale(sources, channel)));
  if (sources->job->weights.scales_bias) return bias / lw_xnn_filter_scale(sources, channel);
  return bias * element(sources, LW_XNN_GAIN, channel, 1) +
         element(sources, LW_XNN_SHIFT, channel, 0);
}

static void fill_floats(const lw_xnn_sources *sources, lw_dtype dtype, void *filter) {
  const void *from = sources->at[LW_XNN_FILTER].data;
  const lw_dtype stored = sources->at[LW_XNN_FILTER].dtype;
  if (stored == dtype && !sources->at[LW_XNN_GAIN].data) {
    memcpy(filter, from, lw_dtype_bytes(dtype, sources->at[LW_XNN_FILTER].count));
    return;
  }
  ptrdiff_t i = 0;
  for (size_t channel = 0; channel < sources->channels; channel++) {
    const float gain = (float)element(sources, LW_XNN_GAIN, channel, 1);
    for (size_t k = 0; k < sources->depth; k++, i++)
      lw_store_f32(filter, dtype, i, lw_load_f32(from, stored, i) * gain);
  }
}

static void fill_integers(const lw_xnn_sources *sources, lw_dtype dtype, uint8_t *filter) {
  const uint8_t *from = sources->at[LW_XNN_FILTER].data;
  const size_t bytes = lw_dtype_bytes(dtype, sources->at[LW_XNN_FILTER].count);
  if (dtype == LW_I4) {
    for (size_t i = 0; i < bytes; i++) filter[i] = from[i] ^ (INT4_ZERO << 4 | INT4_ZERO);
  } else if (sources->at[LW_XNN_FILTER].dtype == LW_I8) {
    memcpy(filter, from, bytes);
  } else {
    for (size_t i = 0; i < bytes; i++) filter[i] = (uint8_t)(int8_t)lw_load_number(from, LW_I4, i);
  }
}

static void fill_all(const lw_xnn_sources *sources, size_t scales, const lw_xnn_staged *staged) {
  const lw_xnn_format format = sources->job->weights.format;
  const lw_dtype dtype = filter_dtypes[format];
  if (lw_is_float(dtype))
    fill_floats(sources, dtype, staged->filter);
  else
    fill_integers(sources, dtype, staged->filter);
  for (size_t i = 0; i < scales; i++)
    lw_store_f32(staged->scales, format == LW_XNN_QB4W ? LW_BF16 : LW_F32, i,
                 lw_xnn_filter_scale(sources, i));
  for (size_t channel = 0; channel < sources->channels; channel++) {
    const double bias = lw_xnn_bias(sources, channel);
    if (sources->job->dtype == LW_I8)
      ((int32_t *)staged->bias)[channel] = (int32_t)bias;
    else
      lw_store_f32(staged->bias, dtype == LW_F16 ? LW_F16 : LW_F32, channel, (float)bias);
  }
}

lw_status lw_xnn_fill(const lw_graph *graph, const lw_xnn_job *job, const lw_xnn_staged *staged,
                      lw_error *error) {
  lw_xnn_sources sources;
  const lw_status status = lw_xnn_borrow(graph, job, LW_XNN_FILTER, &sources, error);
  if (status == LW_OK) fill_all(&sources, scale_count(graph, job), staged);
  lw_xnn_return(graph, &sources);
  return status;
}

bool lw_xnn_stage(const lw_graph *graph, const lw_xnn_job *job, lw_xnn_staged *staged) {
  const size_t count = count_of(graph, job->weights.sources[LW_XNN_FILTER]);
  const size_t scale_bytes = lw_dtype_bytes(job->weights.format == LW_XNN_QB4W ? LW_BF16 : LW_F32,
                                            scale_count(graph, job));
  // A 4-bit packer reads the bias up to a whole tile of channels.
  const size_t bias_bytes = lw_round_up(channels_of(graph, job), 64) * sizeof(float);
  *staged = (lw_xnn_staged){
      .filter = lw_buffer_allocate(lw_dtype_bytes(filter_dtypes[job->weights.format], count)),
      .bias = lw_buffer_allocate(bias_bytes),
      .scales = lw_buffer_allocate(scale_bytes),
  };
  if (!staged->filter || !staged->bias || !staged->scales) return false;
  memset(staged->bias, 0, bias_bytes);
  memset(staged->scales, 1, scale_bytes); // tiny, but positive and normal in fp32 and in bf16
  return true;
}

void lw_xnn_unstage(lw_xnn_staged *staged) {
  free(staged->filter);
  free(staged->bias);
  free(staged->scales);
  *staged = (lw_xnn_staged){0};
}

static enum xnn_status define_filter(lw_xnn_site *site, const lw_xnn_staged *staged) {
  const lw_xnn_job *job = site->job;
  const lw_type *type = lw_type_of(site->graph, job->weights.sources[LW_XNN_FILTER]);
  size_t dims[XNN_MAX_TENSOR_DIMS];
  const size_t rank = lw_xnn_dims(job, type->rank, type->dims, dims);
  const lw_xnn_format format = job->weights.format;
  if (format == LW_XNN_F32 || format == LW_XNN_F16)
    return xnn_define_tensor_value(
        site->subgraph, format == LW_XNN_F32 ? xnn_datatype_fp32 : xnn_datatype_fp16, rank, dims,
        staged->filter, XNN_INVALID_VALUE_ID, 0, &site->filter);
  if (format == LW_XNN_QB4W)
    return xnn_define_blockwise_quantized_tensor_value(
        site->subgraph, xnn_datatype_qbint4, INT4_ZERO, staged->scales, rank, 0,
        dims[0] * dims[1] / scale_count(site->graph, job), dims, staged->filter,
        XNN_INVALID_VALUE_ID, 0, &site->filter);
  const bool int4 = format == LW_XNN_QC4W;
  return xnn_define_channelwise_quantized_tensor_value_v2(
      site->subgraph, int4 ? xnn_datatype_qcint4 : xnn_datatype_qcint8, int4 ? INT4_ZERO : 0,
      staged->scales, rank, 0, dims, staged->filter, XNN_INVALID_VALUE_ID, 0, &site->filter);
}

enum xnn_status lw_xnn_define_weights(lw_xnn_site *site, const lw_xnn_staged *staged) {
  LW_XNN_TRY(define_filter(site, staged));
  const size_t channels = channels_of(site->graph, site->job);
  if (site->job->dtype == LW_I8) // XNNPACK works out the bias's scales for itself
    return xnn_define_channelwise_quantized_tensor_value(
        site->subgraph, xnn_datatype_qcint32, staged->scales, 1, 0, &channels, staged->bias,
        XNN_INVALID_VALUE_ID, 0, &site->bias);
  const bool fp16 = site->job->weights.format == LW_XNN_F16;
  return xnn_define_tensor_value(site->subgraph, fp16 ? xnn_datatype_fp16 : xnn_datatype_fp32, 1,
                                 &channels, staged->bias, XNN_INVALID_VALUE_ID, 0, &site->bias);
}

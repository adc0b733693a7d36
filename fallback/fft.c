// Fourier transforms, each done as a complex one in float64. An item is a line along the axis.
#include "fallback/fallback.h"
#include "fallback/wide.h"

static lw_work plan(const lw_call *call) {
  const lw_tensor *out = call->outputs[0];
  const size_t length = (size_t)call->attrs->fft.length;
  const size_t lines = lw_tensor_count(out) / (size_t)out->dims[call->attrs->axis] /
                       lw_fft_parts(call->attrs->fn, true);
  const size_t bytes = lw_dft_bytes(length);
  return (lw_work){.items = lines, .cycles = 2 * lines * bytes, .scratch_bytes = bytes};
}

static double window_at(const lw_call *call, size_t index) {
  const lw_tensor *window = lw_optional_input(call, 1);
  if (!window) return 1;
  return lw_load_number(window->data, window->dtype, (ptrdiff_t)index * window->strides[0]);
}

// An inverse transform is the conjugate of the forward one of the conjugate.
static void load_line(const lw_call *call, ptrdiff_t offset, lw_complex *z) {
  const lw_tensor *x = call->inputs[0];
  const lw_fft_kind kind = call->attrs->fn;
  const size_t length = (size_t)call->attrs->fft.length;
  const size_t count =
      LW_MIN(lw_fft_count(kind, false, length), (size_t)x->dims[call->attrs->axis]);
  memset(z, 0, length * sizeof *z);
  for (size_t k = 0; k < count; k++, offset += x->strides[call->attrs->axis]) {
    z[k].re = lw_load_number(x->data, x->dtype, offset);
    if (kind == LW_FFT_REAL) z[k].re *= window_at(call, k);
    if (kind == LW_FFT_REAL || (kind == LW_FFT_HERMITIAN && 2 * k % length == 0)) continue;
    const double im = lw_load_number(x->data, x->dtype, offset + x->strides[x->rank - 1]);
    z[k].im = call->attrs->fft.inverse ? -im : im;
    if (kind == LW_FFT_HERMITIAN) z[length - k] = (lw_complex){z[k].re, -z[k].im};
  }
}

static void store_line(const lw_call *call, ptrdiff_t offset, const lw_complex *z) {
  const lw_tensor *out = call->outputs[0];
  const lw_fft_kind kind = call->attrs->fn;
  const size_t length = (size_t)call->attrs->fft.length;
  const double scale = lw_fft_scale(&call->attrs->fft);
  for (size_t k = 0; k < (size_t)out->dims[call->attrs->axis]; k++) {
    const double im = kind == LW_FFT_REAL && 2 * k % length == 0 ? 0 : z[k].im * scale;
    lw_wide parts[] = {{.real = z[k].re * scale}, {.real = call->attrs->fft.inverse ? -im : im}};
    if (kind == LW_FFT_HERMITIAN) parts[0].real *= window_at(call, k);
    lw_wide_store(out, offset + (ptrdiff_t)k * out->strides[call->attrs->axis],
                  lw_fft_parts(kind, true), parts);
  }
}

static void run(const lw_call *call, size_t begin, size_t end) {
  const lw_tensor *x = call->inputs[0];
  const int32_t axes = x->rank + 1 - (int32_t)lw_fft_parts(call->attrs->fn, false);
  const uint32_t others = lw_axes_before(axes) & ~(1U << call->attrs->axis);
  const lw_dft dft = lw_dft_prepare((size_t)call->attrs->fft.length, call->scratch);
  lw_walk from, to;
  lw_walk_start(&from, x, others, begin);
  lw_walk_start(&to, call->outputs[0], others, begin);
  for (size_t line = begin; line < end; line++) {
    load_line(call, lw_walk_next(&from), dft.x);
    lw_dft_run(&dft);
    store_line(call, lw_walk_next(&to), dft.x);
  }
}

const lw_fallback lw_fallback_fft = {.plan = plan, .run = run};

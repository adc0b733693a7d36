// Fourier and Hadamard transforms. Every result mixes all of its line, so the error follows the
// line's mass.
#include "tests/fuzz/judge/site.h"

// The roundings of one halving of the length, in each of the transforms of Bluestein's method.
enum { ROUNDINGS_PER_LEVEL = 12 };

static double middle(range r, size_t input, size_t index, const void *user) {
  (void)input, (void)index, (void)user;
  return is_finite(r) ? r.low / 2 + r.high / 2 : 0;
}

// Over some elements: sums, or else the greatest.
typedef struct extent {
  double mass, radius;
} extent;

static extent extent_of(range r) {
  return is_finite(r) ? (extent){most(r), r.high / 2 - r.low / 2} : (extent){INFINITY, INFINITY};
}

// The line of the input that an element of either side belongs to.
static size_t line_of(const site *s, const lw_tensor *side, bool is_result, size_t index) {
  const size_t parts = lw_fft_parts(s->attrs.fn, is_result);
  const size_t inner = lw_tensor_span(side, s->attrs.axis + 1, side->rank) / parts;
  index /= parts;
  return index / inner / (size_t)side->dims[s->attrs.axis] * inner + index % inner;
}

void bound_fft(const site *s) {
  const bounded *x = s->in[0], *window = s->input_count > 1 ? s->in[1] : NULL;
  extent *lines = must_allocate(s->arena, x->count, sizeof *lines), weight = {!window, 0};
  for (size_t i = 0; i < x->count; i++) {
    extent *line = &lines[line_of(s, &x->plain, false, i)];
    line->mass += extent_of(x->ranges[i]).mass;
    line->radius += extent_of(x->ranges[i]).radius;
  }
  for (size_t i = 0; window && i < window->count; i++) {
    weight.mass = fmax(weight.mass, extent_of(window->ranges[i]).mass);
    weight.radius = fmax(weight.radius, extent_of(window->ranges[i]).radius);
  }
  const arithmetic a = arithmetic_of(s->dtype);
  const double length = (double)s->attrs.fft.length, *centres = evaluate_with(s, 0, middle, NULL);
  const double gain = lw_fft_scale(&s->attrs.fft) * (s->attrs.fn == LW_FFT_HERMITIAN ? 2 : 1);
  const double roundings = ROUNDINGS_PER_LEVEL * (2 + log2(length));
  const cause why = inherited_cause(s);
  for (size_t i = 0; i < s->out[0]->count; i++) {
    const extent line = lines[line_of(s, &s->out[0]->plain, true, i)];
    const double moved = line.radius * weight.mass + line.mass * weight.radius;
    const double flushed = 64 * length * a.tiny * (1 + weight.mass + line.mass * !!window);
    const double error = gain * (moved + roundings * a.unit * line.mass * weight.mass) + flushed;
    range r = with_either_zero(widened(exactly(centres[i]), 0, error));
    r.cause = why;
    const bool fits = 8 * length * line.mass * fmax(weight.mass, 1) < a.huge && isfinite(error);
    s->out[0]->ranges[i] =
        fits ? settled(r, s->dtype, BY_CANCELLATION) : any_value(LW_MAX(why, BY_OVERFLOW));
  }
}

void bound_hadamard(const site *s) {
  enum { ROUNDINGS = 8 }; // a product, six levels of sums, and one to spare
  const bounded *factors = s->in[1];
  const arithmetic a = arithmetic_of(s->dtype);
  const double *centres = evaluate_with(s, 0, middle, NULL);
  const cause why = inherited_cause(s);
  for (size_t i = 0; i < s->out[0]->count; i++) {
    const size_t first = i - i % LW_HADAMARD_BLOCK;
    double error = 0, largest = 0;
    for (size_t j = first; j < first + LW_HADAMARD_BLOCK; j++) {
      const extent x = extent_of(s->in[0]->ranges[j]),
                   factor =
                       extent_of(factors->ranges[(s->attrs.transposed ? i : j) % factors->count]);
      error += x.radius * factor.mass + x.mass * factor.radius +
               ROUNDINGS * a.unit * x.mass * factor.mass + 2 * a.tiny * (1 + x.mass + factor.mass);
      largest += x.mass * fmax(factor.mass, 1);
    }
    range r = with_either_zero(widened(exactly(centres[i]), 0, error));
    r.cause = why;
    s->out[0]->ranges[i] = 2 * largest < a.huge && isfinite(error)
                               ? settled(r, s->dtype, BY_CANCELLATION)
                               : any_value(LW_MAX(why, BY_OVERFLOW));
  }
}

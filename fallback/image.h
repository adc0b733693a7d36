// Positions in channels-last images of one to three spatial dimensions.
#ifndef LW_FALLBACK_IMAGE_H
#define LW_FALLBACK_IMAGE_H

#include "base/attrs.h"
#include "base/tensor.h"

// Coordinates past the image's own axes are zero.
typedef struct lw_pixel {
  int64_t image;
  int64_t at[LW_MAX_SPATIAL];
} lw_pixel;

static inline int32_t lw_spatial_rank(const lw_tensor *image) { return image->rank - 2; }
static inline ptrdiff_t lw_channel_stride(const lw_tensor *image) {
  return image->strides[image->rank - 1];
}
static inline size_t lw_pixel_count(const lw_tensor *image) {
  return lw_tensor_span(image, 0, image->rank - 1);
}

// The `index`th pixel, counted row-major over all images.
static inline lw_pixel lw_pixel_of(const lw_tensor *image, size_t index) {
  lw_pixel pixel = {0};
  for (int32_t i = lw_spatial_rank(image) - 1; i >= 0; i--) {
    pixel.at[i] = (int64_t)(index % (size_t)image->dims[i + 1]);
    index /= (size_t)image->dims[i + 1];
  }
  pixel.image = (int64_t)index;
  return pixel;
}

static inline ptrdiff_t lw_pixel_offset(const lw_tensor *image, const lw_pixel *pixel,
                                        size_t channel) {
  ptrdiff_t offset = pixel->image * image->strides[0];
  for (int32_t i = 0; i < lw_spatial_rank(image); i++)
    offset += pixel->at[i] * image->strides[i + 1];
  return offset + (ptrdiff_t)channel * lw_channel_stride(image);
}

// Moves `at` row-major through a box of `rank` sides. False once it is back at the first corner.
static inline bool lw_next_in_box(int64_t *at, const int64_t *sides, int32_t rank) {
  for (int32_t i = rank - 1; i >= 0; i--) {
    if (++at[i] < sides[i]) return true;
    at[i] = 0;
  }
  return false;
}

#endif

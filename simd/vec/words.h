// Partial vector accesses through integer registers, for instruction sets without fast masked ones.
#ifndef LW_SIMD_VEC_WORDS_H
#define LW_SIMD_VEC_WORDS_H

typedef struct lw_words {
  uint64_t low, high;
} lw_words;

// `bytes` is 0, 2, 4, 6 or 8.
LW_INLINE uint64_t lw_word_load(const void *p, size_t bytes) {
  uint64_t word = 0;
  if (bytes >= 8) {
    memcpy(&word, p, 8);
    return word;
  }
  if (bytes & 2) {
    uint16_t last;
    memcpy(&last, (const char *)p + (bytes & 4), 2);
    word = last;
  }
  if (bytes & 4) {
    uint32_t first;
    memcpy(&first, p, 4);
    word = word << 32 | first;
  }
  return word;
}

LW_INLINE void lw_word_store(void *p, uint64_t word, size_t bytes) {
  if (bytes >= 8) {
    memcpy(p, &word, 8);
    return;
  }
  if (bytes & 4) {
    memcpy(p, &word, 4);
    word >>= 32;
  }
  if (bytes & 2) memcpy((char *)p + (bytes & 4), &word, 2);
}

// `bytes` is even, and at most 16.
LW_INLINE lw_words lw_words_load(const void *p, size_t bytes) {
  const uint64_t high = bytes > 8 ? lw_word_load((const char *)p + 8, bytes - 8) : 0;
  return (lw_words){lw_word_load(p, bytes), high};
}

LW_INLINE void lw_words_store(void *p, lw_words words, size_t bytes) {
  lw_word_store(p, words.low, bytes);
  if (bytes > 8) lw_word_store((char *)p + 8, words.high, bytes - 8);
}

#endif

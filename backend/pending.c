#include "backend/engines.h"
#include "partitioner/rewrite.h"
__attribute__((weak)) lw_value lw_rewrite_decoder(lw_rewriter *r, const lw_node *n) { (void)r; (void)n; return LW_NO_VALUE; }

#include "backend/weights/budget.h"

static bool count_source(lw_budget *budget, const lw_graph *graph, lw_value source) {
  if (source == LW_NO_VALUE) return true;
  const lw_constant *constant = lw_info(graph, source)->constant;
  if (constant->residence != LW_EXTERNAL) return true;
  lw_lookup *counted = &budget->counted;
  if (!counted->buckets && !lw_lookup_init(counted, graph->values.count)) return false;
  if (lw_lookup_next(counted, constant->key.low, &(int32_t){0}, &(int32_t){0})) return true;
  budget->external_bytes += (double)constant->bytes;
  return lw_lookup_add(counted, constant->key.low, source);
}

lw_status lw_budget_take(const lw_env *env, const lw_value *sources, size_t count, size_t bytes,
                         lw_error *error) {
  lw_budget *budget = env->budget;
  for (size_t i = 0; i < count; i++)
    if (!count_source(budget, env->graph, sources[i])) return lw_no_memory(error);
  const double supplied = env->graph->given_bytes + budget->external_bytes;
  const double most = 0x1p32 + 32 * supplied;
  budget->packed_bytes += (double)bytes;
  if (budget->packed_bytes <= most) return LW_OK;
  return lw_fail(error, LW_UNSUPPORTED,
                 "a graph that supplies %.0f bytes of weights may take at most %.0f to hold them",
                 supplied, most);
}

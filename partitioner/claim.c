#include "partitioner/tagging.h"

static bool is_among(const lw_node *const *nodes, int32_t count, const lw_node *node) {
  for (int32_t i = 0; i < count; i++)
    if (nodes[i] == node) return true;
  return false;
}

static int32_t position_of(const lw_value *values, int32_t count, lw_value value) {
  int32_t position = 0;
  while (position < count && values[position] != value) position++;
  return position;
}

void lw_claim_cover(lw_claim *claim, const lw_node *node) {
  if (is_among(claim->covered, claim->covered_count, node)) return;
  if (claim->covered_count == LW_MAX_COVERED)
    claim->overflowed = true;
  else
    claim->covered[claim->covered_count++] = node;
}

void lw_claim_see_through(lw_claim *claim, const lw_node *node) {
  if (node && claim->seen_count < LW_MAX_COVERED && !is_among(claim->seen, claim->seen_count, node))
    claim->seen[claim->seen_count++] = node;
}

void lw_see_through_input(lw_claim *claim, const lw_quantized *input) {
  lw_claim_see_through(claim, input->choose_scale);
  lw_claim_see_through(claim, input->quantize);
  lw_claim_see_through(claim, input->dequantize);
}

void lw_claim_read(lw_claim *claim, lw_value value, lw_need need) {
  if (value == LW_NO_VALUE) return;
  const int32_t position = position_of(claim->reads, claim->read_count, value);
  if (position == LW_MAX_INPUTS) {
    claim->overflowed = true;
    return;
  }
  // A second reading, as in x[i] = x, would see the step's own writes.
  if (position == 0 && claim->read_count > 0) claim->reads_first_twice = true;
  claim->reads[position] = value;
  claim->needs[position] = (uint8_t)LW_MAX(claim->needs[position], need);
  claim->read_count = LW_MAX(claim->read_count, position + 1);
}

void lw_claim_write(lw_claim *claim, lw_value value) {
  if (position_of(claim->writes, claim->write_count, value) < claim->write_count) return;
  if (claim->write_count == LW_MAX_WRITES)
    claim->overflowed = true;
  else
    claim->writes[claim->write_count++] = value;
}

const lw_node *lw_user(const lw_offer *offer, lw_value value, size_t index) {
  const size_t *first = &offer->tagging->first_user[value];
  return index < first[1] - first[0] ? offer->tagging->users[first[0] + index] : NULL;
}

const lw_node *lw_next_free_user(const lw_offer *offer, lw_value value, size_t *cursor) {
  while (offer->target->fusion) {
    const lw_node *user = lw_user(offer, value, (*cursor)++);
    // Sizes in a later segment are not known when this step is planned.
    const int32_t *segments = offer->tagging->segments;
    if (!user || segments[user->index] > segments[offer->node->index]) break;
    if (segments[user->index] < segments[offer->node->index]) continue;
    if (user != offer->node && user->op != LW_OP_IDENTITY && !offer->tagging->taken[user->index])
      return user;
  }
  return NULL;
}

const lw_node *lw_free_user(const lw_offer *offer, lw_value value, lw_op op) {
  size_t cursor = 0;
  const lw_node *user = lw_next_free_user(offer, value, &cursor);
  while (user && user->op != op) user = lw_next_free_user(offer, value, &cursor);
  return user;
}

const lw_node *lw_sole_user(const lw_offer *offer, lw_value value) {
  if (lw_info(offer->graph, value)->uses != 1 || offer->tagging->wanted[value]) return NULL;
  return lw_next_free_user(offer, value, &(size_t){0});
}

static bool is_needed_outside(const lw_offer *offer, const lw_claim *claim, lw_value value) {
  for (size_t i = 0; lw_user(offer, value, i); i++)
    if (!is_among(claim->covered, claim->covered_count, lw_user(offer, value, i))) return true;
  return offer->tagging->wanted[value];
}

bool lw_claim_is_sound(const lw_offer *offer, const lw_claim *claim) {
  const lw_tagging *tagging = offer->tagging;
  for (int32_t i = 0; i < claim->read_count; i++) {
    const lw_node *producer = lw_info(offer->graph, claim->reads[i])->producer;
    if (producer && (is_among(claim->covered, claim->covered_count, producer) ||
                     (tagging->taken[producer->index] && !tagging->written[claim->reads[i]])))
      return false;
  }
  for (int32_t i = 0; i < claim->covered_count; i++) {
    const lw_node *node = claim->covered[i];
    if (tagging->taken[node->index]) return false;
    for (int32_t k = 0; k < node->output_count; k++)
      if (position_of(claim->writes, claim->write_count, node->outputs[k]) == claim->write_count &&
          is_needed_outside(offer, claim, node->outputs[k]))
        return false;
  }
  return !claim->overflowed;
}

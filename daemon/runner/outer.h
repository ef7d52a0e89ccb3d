/* What a rank that takes local steps does to its own memory (docs/slow-links.md), and what any rank
 * does with its residuals. Each of these may be repeated, by this runner or by its successor.
 * Weights in a GPU's pool come to the host for it. The main thread only. */
#pragma once

#include "daemon/runner/device.h"
#include "daemon/runner/exchange/own.h"

/* Gives each "anchor" and "snapshot" that has no value, and so starts with NaN, the weights. */
gradd_code outer_take_anchors(struct device *device, gradd_error *error);
/* Takes those values away from these tensors. */
gradd_code outer_drop_anchors(const struct memory *memory, uint32_t first, uint32_t end,
                              gradd_error *error);
gradd_code outer_take_snapshot(struct device *device, gradd_error *error);

/* Fills "staged" with this member's term of the mean: of the weights, or of how far they have moved
 * from the anchor. Fails with GRADD_INVALID_ARGUMENT if that is not finite. */
gradd_code outer_stage(struct device *device, const struct own *own, bool weights,
                       gradd_error *error);

/* Makes "reduced" the weights of these tensors. */
gradd_code outer_adopt_mean(struct device *device, uint32_t first, uint32_t end,
                            gradd_error *error);
/* The outer optimizer's step on "reduced". It goes on from the job's `outer_log`, which is emptied
 * for a new one. */
gradd_code outer_update(struct device *device, gradd_error *error);

/* Makes "staged" the residual of each tensor that has MARK_STAGED, and notes their norm. */
gradd_code residuals_commit(struct device *device, enum isa isa, gradd_error *error);

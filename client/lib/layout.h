/* Where a job's buffers lie in this process. Private to libgradd. */
#pragma once

#include "client/lib/mapping.h"
#include "common/wire.h"

struct layout {
    int fds[REGION_COUNT]; /* -1 when streaming */
    struct declaration *declarations;
    size_t declaration_count;
    uint32_t tensor_count;
};

void layout_init(struct layout *layout);
void layout_free(struct layout *layout);

/* Maps newly declared tensors. On success it has taken over `arena`, which holds `declared`. */
gradd_code layout_add(struct layout *layout, const Gradd__V1__Declared *declared,
                      struct wire_arena *arena, gradd_error *error);

/* Where that part of the state region is mapped; null if it is not. */
void *layout_state_at(const struct layout *layout, struct span span);

gradd_code layout_find(const struct layout *layout, uint32_t tensor, const char *name,
                       gradd_buffer *out, gradd_error *error);

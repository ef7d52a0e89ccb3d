#include "daemon/runner/rows/room.h"

#include <inttypes.h>
#include <sys/mman.h>

#include "common/channel.h"
#include "daemon/runner/paging/pager.h"
#include "daemon/runner/rows/sort.h"

_Static_assert(2 * sizeof(struct row) == ROW_BOOKKEEPING, "the job is charged for `sorted`");

static void release(const struct room_for_rows *room) {
    free(room->sorted);
    if (!room->base)
        return;
    munmap(room->base, room->bounds.span.size);
    file_discard(RUNNER_REGION_FD + REGION_STATE, room->bounds.span);
}

static gradd_code take(struct room_for_rows *room, struct workers *workers, gradd_error *error) {
    void *base;
    if (!(room->sorted = reallocarray(NULL, room->bounds.rows + 1, ROW_BOOKKEEPING)))
        return FAIL_NO_MEMORY(error);
    TRY(memory_grow(REGION_STATE, room->bounds.span, error));
    TRY(region_map(RUNNER_REGION_FD + REGION_STATE, room->bounds.span, &base, error));
    room->base = base;
    return memory_take_pages(base, room->bounds.span.size, workers, error);
}

gradd_code room_open(struct room_for_rows *room, struct row_room bounds, struct workers *workers,
                     gradd_error *error) {
    struct room_for_rows opened = {.bounds = bounds};
    const gradd_code code = bounds.span.size ? take(&opened, workers, error) : GRADD_OK;
    release(code == GRADD_OK ? room : &opened);
    if (code == GRADD_OK)
        *room = opened;
    return code;
}

/* How a list's indices lead to elements. */
struct geometry {
    uint64_t strides[MAX_DIMENSIONS];
    uint64_t width;
};

static gradd_code find_geometry(const struct tensor_label *label, uint64_t dimensions,
                                struct geometry *out, gradd_error *error) {
    if (dimensions > label->dimensions)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "the rows of \"%s\" have %" PRIu64 " indices each, but it has %" PRIu64
                    " dimensions; check the gradient's shape",
                    label->name, dimensions, label->dimensions);
    uint64_t elements = 1;
    for (uint64_t i = label->dimensions; i-- > 0;) {
        out->strides[label->order[i]] = elements;
        elements *= label->shape[label->order[i]];
    }
    out->width = 1;
    for (uint64_t i = label->dimensions; i-- > dimensions;) {
        if (elements && label->shape[i] > 1 && out->strides[i] != out->width)
            return FAIL(error, GRADD_INVALID_ARGUMENT,
                        "a row of \"%s\" does not lie in one piece and in order in its memory; "
                        "give an index for each of its dimensions",
                        label->name);
        out->width *= label->shape[i];
    }
    return GRADD_OK;
}

static gradd_code check_size(const struct tensor_label *label, struct row_list list, uint64_t width,
                             enum dtype dtype, gradd_error *error) {
    const uint64_t each = list.dimensions * sizeof(int64_t) + width * dtype_size(dtype);
    uint64_t size;
    if (__builtin_mul_overflow(list.count, each, &size) || size != list.bytes.size)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "a row of \"%s\" takes %" PRIu64 " bytes with its indices, so %" PRIu64
                    " of them cannot be %" PRIu64 " bytes; check the gradient's shape and dtype",
                    label->name, each, list.count, list.bytes.size);
    return GRADD_OK;
}

/* `used` rows belong to the step's earlier lists. */
static gradd_code check_place(const struct room_for_rows *room, const struct tensor_label *label,
                              struct row_list list, uint64_t arrived, uint64_t used,
                              gradd_error *error) {
    const struct span bytes = list.bytes;
    const uint64_t end = min_u64(arrived, room->bounds.span.size);
    if (list.count > room->bounds.rows - used)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "with those of \"%s\", the step has more rows than the %" PRIu64
                    " that it has room for; send ReserveRows first",
                    label->name, room->bounds.rows);
    if (bytes.offset % sizeof(int64_t) || bytes.offset > end || bytes.size > end - bytes.offset)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "the rows of \"%s\", %" PRIu64 " bytes at offset %" PRIu64
                    ", are not within the step's %" PRIu64
                    " bytes of rows; write all of them first, at a multiple of 8",
                    label->name, bytes.size, bytes.offset, end);
    return GRADD_OK;
}

static gradd_code read_indices(const struct tensor_label *label, struct row_list list,
                               const struct geometry *geometry, const volatile int64_t *indices,
                               struct row *out, gradd_error *error) {
    for (uint64_t i = 0; i < list.count; i++) {
        out[i] = (struct row){0, i};
        for (uint64_t d = 0; d < list.dimensions; d++) {
            const int64_t index = indices[d * list.count + i];
            if ((uint64_t)index >= label->shape[d])
                return FAIL(error, GRADD_INVALID_ARGUMENT,
                            "the gradient of \"%s\" has the index %" PRId64 " (its entry %" PRIu64
                            "), but dimension %" PRIu64 " has the size %" PRIu64
                            "; check the indices that were looked up",
                            label->name, index, i, d, label->shape[d]);
            out[i].first += (uint64_t)index * geometry->strides[d];
        }
    }
    return GRADD_OK;
}

static gradd_code read_list(const struct room_for_rows *room, struct job_control *control,
                            struct part *part, uint64_t used, gradd_error *error) {
    const struct row_list list = control->row_lists[part->tensor - control->tensors];
    const struct tensor_label *label = &control->labels[part->tensor - control->tensors];
    struct geometry geometry = {0};
    TRY(find_geometry(label, list.dimensions, &geometry, error));
    part->rows = (struct rows){.width = geometry.width};
    TRY(check_size(label, list, geometry.width, part->tensor->gradient_dtype, error));
    if (!list.count)
        return GRADD_OK;
    TRY(check_place(room, label, list, control->request.row_bytes, used, error));

    struct row *all = room->sorted + used;
    const char *start = room->base + list.bytes.offset;
    TRY(read_indices(label, list, &geometry, (const int64_t *)start, all, error));
    part->rows.all = all;
    part->rows.count = list.count;
    part->rows.distinct =
        sort_rows(all, list.count, room->sorted + room->bounds.rows, &control->heartbeat);
    part->rows.values = start + list.count * list.dimensions * sizeof(int64_t);
    return GRADD_OK;
}

gradd_code room_read_lists(const struct room_for_rows *room, struct work *work,
                           gradd_error *error) {
    uint64_t used = 0;
    for (struct part *part = work->parts; part < work->parts + work->part_count; part++) {
        if (!part->as_rows)
            continue;
        TRY(read_list(room, work->memory->control, part, used, error));
        used += part->rows.count;
    }
    return GRADD_OK;
}

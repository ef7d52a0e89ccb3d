/* Rebuilds a catalog from the memory of a job whose daemon has gone. Each record is copied before
 * it is checked, because its owner may be writing it. */
#include <string.h>

#include "common/text.h"
#include "daemon/jobs/catalog.h"

static bool is_within(uint64_t offset, uint64_t size, uint64_t end) {
    return offset <= end && size <= end - offset;
}

static bool extent_is_sound(const struct catalog *catalog, const struct extent *extent,
                            const uint64_t *file_sizes) {
    for (enum region region = 0; region < REGION_COUNT; region++) {
        const struct span span = extent->span[region];
        if (span.offset % HUGE_PAGE || span.offset < catalog->region_end[region] || !span.size ||
            !is_within(span.offset, span.size, file_sizes[region]))
            return false;
    }
    return extent->first_tensor == catalog->count && extent->tensor_count > 0 &&
           extent->tensor_count <= min_u64(GRADD_MAX_DECLARED, MAX_TENSORS - catalog->count) &&
           extent->home <= HOME_POOL;
}

static bool label_is_sound(const struct tensor_label *label, uint64_t elements) {
    if (!memchr(label->name, '\0', sizeof label->name) || !text_is_utf8(label->name) ||
        label->dimensions > MAX_DIMENSIONS)
        return false;
    uint64_t product = 1;
    unsigned seen = 0;
    for (uint64_t i = 0; i < label->dimensions; i++) {
        if (__builtin_mul_overflow(product, label->shape[i], &product) ||
            label->order[i] >= label->dimensions)
            return false;
        seen |= 1U << label->order[i];
    }
    return product == elements && seen + 1 == 1U << label->dimensions;
}

static bool record_is_sound(const struct catalog *catalog, const struct tensor_record *record) {
    const struct extent *extent = &catalog->staged;
    if (record->dtype >= DTYPE_COUNT || record->gradient_dtype >= DTYPE_COUNT ||
        record->elements > MAX_TENSOR_ELEMENTS || record->group >= MAX_GROUPS ||
        record->extent != catalog->extent_count || record->home != extent->home ||
        record->state != catalog->state || record->placed >> BUFFER_COUNT ||
        record->in_use & ~record->placed)
        return false;
    if (record->held_first % CHUNK_ELEMENTS ||
        !is_within(record->held_first, record->held_count, record->elements) ||
        (!catalog->reduces && record->held_count != record->elements))
        return false;
    const unsigned slots = record->in_use >> BUFFER_SLOT & ((1U << RULE_MAX_SLOTS) - 1);
    if (record->state == STATE_INT8 && (unsigned)record->in_use >> BUFFER_SCALES != slots)
        return false;
    for (enum buffer buffer = 0; buffer < BUFFER_COUNT; buffer++) {
        const bool placed = buffer_in(record->placed, buffer);
        if (placed != (catalog_buffer_name(catalog, record, buffer) != NULL))
            return false;
        if (placed && ((buffer < BUFFER_SLOT && !buffer_in(record->in_use, buffer)) ||
                       record->offset[buffer] % (buffer_is_count(buffer) ? sizeof(double) : 64) ||
                       !is_within(record->offset[buffer], buffer_size(record, buffer),
                                  extent->span[buffer_region(buffer)].size)))
            return false;
    }
    return true;
}

/* In each region, the arrays are in the order of their buffers, and then of their tensors. */
static gradd_code check_disjoint(const struct catalog *catalog, gradd_error *error) {
    uint64_t ends[REGION_COUNT] = {0};
    for (enum buffer buffer = 0; buffer < BUFFER_COUNT; buffer++) {
        uint64_t *end = &ends[buffer_region(buffer)];
        for (uint32_t i = catalog->count; i < catalog->count + catalog->staged.tensor_count; i++) {
            const struct tensor_record *record = &catalog->tensors[i].record;
            if (!buffer_in(record->placed, buffer))
                continue;
            if (record->offset[buffer] < *end)
                return FAIL(error, GRADD_INVALID_ARGUMENT, "an array of \"%s\" overlaps another",
                            catalog->tensors[i].name);
            *end = record->offset[buffer] + buffer_size(record, buffer);
        }
    }
    return GRADD_OK;
}

static gradd_code adopt_tensors(struct catalog *catalog, const struct job_control *control,
                                uint32_t count, uint64_t *bytes, gradd_error *error) {
    for (uint32_t i = catalog->count; i < catalog->count + count; i++) {
        const struct tensor_record record = control->tensors[i];
        const struct tensor_label label = control->labels[i];
        atomic_signal_fence(memory_order_seq_cst); /* so that the copies are what is checked */
        if (!record_is_sound(catalog, &record) || !label_is_sound(&label, record.elements))
            return FAIL(error, GRADD_INVALID_ARGUMENT, "the record of its tensor %u is damaged", i);
        TRY(catalog_stage_record(catalog, &record, &label, bytes, error));
    }
    return check_disjoint(catalog, error);
}

gradd_code catalog_adopt(struct catalog *catalog, const struct job_control *control,
                         const uint64_t *file_sizes, uint64_t *bytes, gradd_error *error) {
    const struct extent extent = control->extents[catalog->extent_count];
    atomic_signal_fence(memory_order_seq_cst);
    if (!extent_is_sound(catalog, &extent, file_sizes))
        return FAIL(error, GRADD_INVALID_ARGUMENT, "its declaration %u is damaged",
                    catalog->extent_count);
    if (extent.home == HOME_POOL)
        return FAIL(error, GRADD_ABORTED,
                    "its memory was on a GPU, and went with its runner; restart the trainer, which "
                    "resumes from a checkpoint if it has a checkpoint_dir");
    TRY(catalog_make_room(catalog, extent.tensor_count, error));
    catalog->staged = extent;
    catalog->staged.tensor_count = 0;
    const gradd_code code = adopt_tensors(catalog, control, extent.tensor_count, bytes, error);
    if (code != GRADD_OK) {
        catalog_discard(catalog);
        return code;
    }
    catalog_commit(catalog);
    catalog_note_loaded(catalog);
    return GRADD_OK;
}

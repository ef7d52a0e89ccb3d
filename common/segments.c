#include "common/segments.h"

#include "common/bounds.h"
#include "common/util.h"
#include "kernels/kernels.h"

/* In elements, so that a slice of 16-bit values starts a 128-byte line of the GPU's cache. */
enum { SLICE_ALIGNMENT = 64 };
_Static_assert(SLICE_ALIGNMENT % STATE_BLOCK == 0, "no two slices share a scale");

/* Makes room for `count` items and two more. */
static bool grow(void *array, uint32_t count, uint32_t *room, size_t size) {
    if (count + 2 <= *room)
        return true;
    void *larger = reallocarray(*(void **)array, 2 * (size_t)count + 2, size);
    if (larger) {
        *(void **)array = larger;
        *room = 2 * count + 2;
    }
    return larger != NULL;
}

static gradd_code start_segment(struct cuts *cuts, gradd_error *error) {
    if (cuts->count.segments == MAX_SEGMENTS)
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                    "a job has at most %d segments on a GPU; raise gpu.segment_elements",
                    MAX_SEGMENTS);
    if (!grow(&cuts->segments, cuts->count.segments, &cuts->room.segments, sizeof *cuts->segments))
        return FAIL_NO_MEMORY(error);
    cuts->segments[cuts->count.segments++] =
        (struct segment){cuts->count.slices, cuts->count.slices, 0};
    return GRADD_OK;
}

/* How many of `wanted` elements the last segment still takes. */
static uint64_t room_for(const struct cuts *cuts, uint64_t wanted, uint64_t capacity) {
    const uint64_t room = capacity - cuts->segments[cuts->count.segments - 1].elements;
    return wanted <= room ? wanted : room / CHUNK_ELEMENTS * CHUNK_ELEMENTS;
}

static gradd_code place_slice(struct cuts *cuts, struct slice *slice, uint64_t capacity,
                              gradd_error *error) {
    if (!room_for(cuts, slice->count, capacity))
        TRY(start_segment(cuts, error));
    slice->segment = cuts->count.segments - 1;
    slice->count = room_for(cuts, slice->count, capacity);
    struct segment *segment = &cuts->segments[slice->segment];
    slice->place = segment->elements;
    segment->elements += round_up(slice->count, SLICE_ALIGNMENT);
    segment->end_slice++;
    return GRADD_OK;
}

gradd_code cuts_add(struct cuts *cuts, uint64_t elements, uint64_t segment_elements, bool first,
                    gradd_error *error) {
    struct cut_counts *count = &cuts->count;
    if (!grow(&cuts->first_slice, count->tensors, &cuts->room.tensors, sizeof *cuts->first_slice))
        return FAIL_NO_MEMORY(error);
    if (segment_elements && first)
        TRY(start_segment(cuts, error));
    cuts->first_slice[count->tensors] = count->slices;
    for (uint64_t done = 0; done < elements; done += cuts->slices[count->slices++].count) {
        if (!grow(&cuts->slices, count->slices, &cuts->room.slices, sizeof *cuts->slices))
            return FAIL_NO_MEMORY(error);
        struct slice *slice = &cuts->slices[count->slices];
        *slice = (struct slice){count->tensors, NO_SEGMENT, done, elements - done, 0};
        if (segment_elements)
            TRY(place_slice(cuts, slice, round_up(segment_elements, CHUNK_ELEMENTS), error));
    }
    cuts->first_slice[++count->tensors] = count->slices;
    return GRADD_OK;
}

void cuts_free(struct cuts *cuts) {
    free(cuts->slices);
    free(cuts->segments);
    free(cuts->first_slice);
    *cuts = (struct cuts){0};
}

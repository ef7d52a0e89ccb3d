#include "common/movable.h"

static const struct tensor_record *record_at(struct extent_records records, uint32_t index) {
    return (const void *)((const char *)records.first + index * records.stride);
}

uint64_t movable_pages(struct extent_records records, enum region region, run_visitor *visit,
                       void *context) {
    const struct extent *extent = records.extent;
    const uint64_t origin = extent->span[region].offset;
    uint64_t pages = 0;
    for (enum buffer buffer = 0; buffer < BUFFER_COUNT && extent->home != HOME_POOL; buffer++) {
        if (buffer_region(buffer) != region || !buffer_may_spill(buffer))
            continue;
        for (uint32_t i = 0; i < extent->tensor_count; i++) {
            if (!buffer_in(record_at(records, i)->in_use, buffer))
                continue;
            const uint64_t begin = origin + record_at(records, i)->offset[buffer];
            while (i + 1 < extent->tensor_count &&
                   buffer_in(record_at(records, i + 1)->in_use, buffer))
                i++;
            const struct tensor_record *last = record_at(records, i);
            const uint64_t end = origin + last->offset[buffer] + buffer_size(last, buffer);
            const uint64_t first_page = divide_up(begin, PAGE_BYTES);
            const uint64_t end_page = min_u64(end / PAGE_BYTES, MAX_PAGES);
            pages += excess(end_page, first_page);
            if (visit && first_page < end_page)
                visit(context, first_page, end_page);
        }
    }
    return pages;
}

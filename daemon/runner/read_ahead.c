#include "daemon/runner/read_ahead.h"

#include <fcntl.h>

#include "common/channel.h"

/* The kernel cuts longer advice down to its own read-ahead, which is this by default. */
#define ADVICE_BYTES (128 * KIB)

void read_ahead(struct read_ahead *ahead, const struct memory *memory,
                const struct tensor_record *tensor, enum buffer buffer, struct span bytes) {
    const enum region region = buffer_region(buffer);
    const uint64_t page = memory->config.page_size;
    const uint64_t begin = memory->control->extents[tensor->extent].span[region].offset +
                           tensor->offset[buffer] + bytes.offset;
    const uint64_t end = round_up(begin + bytes.size, page) + page;
    uint64_t asked = ahead->asked_until[region];
    while (asked < end && !atomic_compare_exchange_weak(&ahead->asked_until[region], &asked, end)) {
    }
    for (uint64_t at = max_u64(asked, begin / page * page); at < end; at += ADVICE_BYTES)
        posix_fadvise(RUNNER_REGION_FD + (int)region, (off_t)at,
                      (off_t)min_u64(ADVICE_BYTES, end - at), POSIX_FADV_WILLNEED);
}

/* Copying to and from arrays that may be spilled, a page at a time. */
#include <string.h>

#include "daemon/runner/paging/parts.h"

/* No pages for an address that is not in the regions. */
static struct pages pages_at(const struct pager *pager, const char *address, uint64_t size) {
    const struct memory *memory = pager->memory;
    for (uint32_t extent = 0; extent < MAX_EXTENTS && memory->extents[extent][0]; extent++)
        for (enum region region = 0; region < REGION_COUNT; region++)
            if (region != REGION_GRADIENTS &&
                (uintptr_t)address - (uintptr_t)memory->extents[extent][region] <
                    memory->control->extents[extent].span[region].size)
                return pages_of(memory, extent, region, address, size);
    return (struct pages){0};
}

struct copy {
    char *out;
    const char *data;
    uint32_t pattern;
};

/* Bytes [done, done + size) of the whole. */
static void copy_part(struct copy copy, char *address, uint64_t done, uint64_t size) {
    if (copy.out)
        memcpy(copy.out + done, address + done, size);
    else if (copy.data)
        memcpy(address + done, copy.data + done, size);
    else
        memory_fill(address + done, copy.pattern, size);
}

static bool copy_all(struct pager *pager, struct copy copy, char *address, uint64_t size) {
    struct pages pages =
        pager_has_pages(pager) ? pages_at(pager, address, size) : (struct pages){0};
    uint64_t done = 0;
    for (; pages.first < pages.end; pages.first++, pages.home += PAGE_BYTES) {
        const struct pages page = {pages.first, pages.first + 1, pages.home};
        const uint64_t end = min_u64(size, (uint64_t)(page.home + PAGE_BYTES - address));
        if (pager->table[page.first].place && !pager_hold_now(pager, page, !copy.out))
            return false;
        copy_part(copy, address, done, end - done);
        pager_release(pager, page);
        done = end;
    }
    if (done < size)
        copy_part(copy, address, done, size - done);
    return true;
}

bool pager_read(struct pager *pager, void *out, const void *address, uint64_t size) {
    return copy_all(pager, (struct copy){.out = out}, (char *)address, size);
}

bool pager_write(struct pager *pager, void *address, const void *data, uint64_t size) {
    return copy_all(pager, (struct copy){.data = data}, address, size);
}

bool pager_fill(struct pager *pager, void *address, uint32_t pattern, uint64_t size) {
    return copy_all(pager, (struct copy){.pattern = pattern}, address, size);
}

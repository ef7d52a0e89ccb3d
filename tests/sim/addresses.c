/* Device addresses. They come from one arena that the host cannot touch, and none is handed out
 * twice, so a stale pointer always faults. Copies use a second mapping of each allocation, in a
 * mirror of the arena. Kernels cannot, so a mapping is opened while a kernel uses it. */
#include <sys/mman.h>

#include "tests/sim/parts.h"

/* A reservation, or a mapping within one. */
struct span {
    struct range range;
    CUmemAccess_flags access[DEVICES];
    bool open;
    struct span *next;
};

static struct range arena; /* the mirror follows it */
static uint64_t first_unused;
static struct span *reservations, *mappings;

static void *mirror_of(uint64_t address) { return as_pointer(address + arena.size); }

static void *map_nothing(void *address, uint64_t size) {
    return mmap(address, size, PROT_NONE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1, 0);
}

CUresult addresses_init(void) {
    for (uint64_t size = 4 * MIB * MIB; size >= KIB * MIB; size /= 2) {
        const void *start = map_nothing(NULL, 2 * size + GRANULE);
        if (start != MAP_FAILED) {
            arena = (struct range){round_up((uintptr_t)start, GRANULE), size};
            first_unused = arena.start;
            return CUDA_SUCCESS;
        }
    }
    return CUDA_ERROR_OUT_OF_MEMORY;
}

/* The link to a span that overlaps the range, or else the null one at the end. */
static struct span **find(struct span **list, struct range range) {
    while (*list && !ranges_overlap((*list)->range, range))
        list = &(*list)->next;
    return list;
}

static struct span *mapping_at(uint64_t address) {
    return *find(&mappings, (struct range){address, 1});
}

static void add(struct span **list, struct range range) {
    struct span *span = allocate(sizeof *span);
    *span = (struct span){.range = range, .next = *list};
    *list = span;
}

static CUresult remove_exactly(struct span **list, struct range range) {
    struct span **link = find(list, range);
    struct span *span = *link;
    REQUIRE(span && span->range.start == range.start && span->range.size == range.size,
            CUDA_ERROR_INVALID_VALUE);
    *link = span->next;
    free(span);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
                             unsigned long long flags) {
    ENTER(NEEDS_HEALTH);
    const uint64_t page = getpagesize();
    REQUIRE(ptr && size && size % page == 0 && addr % page == 0 && !(alignment & (alignment - 1)) &&
                !flags,
            CUDA_ERROR_INVALID_VALUE);
    /* The gap keeps an overrun out of the neighbours. */
    const struct range range = {
        round_up(first_unused + GRANULE, alignment > GRANULE ? alignment : GRANULE), size};
    REQUIRE(range_holds(arena, range), CUDA_ERROR_OUT_OF_MEMORY);
    add(&reservations, range);
    first_unused = range_end(range);
    *ptr = range.start;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
    ENTER(NEEDS_INIT);
    const struct range range = {ptr, size};
    REQUIRE(!*find(&mappings, range), CUDA_ERROR_INVALID_VALUE);
    return remove_exactly(&reservations, range);
}

/* As with the driver, a forked child does not get the mapping. */
static void map_file(void *address, uint64_t size, int protection, int fd) {
    if (mmap(address, size, protection, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED ||
        madvise(address, size, MADV_DONTFORK) != 0)
        die("the host cannot map the device's memory");
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    ENTER(NEEDS_HEALTH);
    const struct range range = {ptr, size};
    const struct span *reservation = *find(&reservations, range);
    int fd;
    uint64_t whole;
    REQUIRE(allocation_file(handle, &fd, &whole) && size <= whole && !flags &&
                (ptr | size | offset) % GRANULE == 0 && reservation &&
                range_holds(reservation->range, range) && !*find(&mappings, range),
            CUDA_ERROR_INVALID_VALUE);
    REQUIRE(offset == 0 && size == whole, CUDA_ERROR_NOT_SUPPORTED);
    map_file(as_pointer(ptr), size, controls.posing ? PROT_READ | PROT_WRITE : PROT_NONE, fd);
    map_file(mirror_of(ptr), size, PROT_READ | PROT_WRITE, fd);
    add(&mappings, range);
    return CUDA_SUCCESS;
}

/* A queued kernel's addresses are not known yet. It faults when it runs. */
CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
    ENTER(NEEDS_INIT);
    const struct range range = {ptr, size};
    PROPAGATE(remove_exactly(&mappings, range));
    if (queue_uses(range))
        die("cuMemUnmap took away memory that queued work will use");
    map_nothing(as_pointer(ptr), size);
    map_nothing(mirror_of(ptr), size);
    return CUDA_SUCCESS;
}

static bool is_whole_mappings(struct range range) {
    uint64_t at = range.start;
    for (const struct span *mapping;
         at < range_end(range) && (mapping = mapping_at(at)) && mapping->range.start == at;)
        at = range_end(mapping->range);
    return range.size && at == range_end(range);
}

static CUresult check_access(const CUmemAccessDesc *access) {
    REQUIRE(access->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                (access->flags == CU_MEM_ACCESS_FLAGS_PROT_NONE ||
                 access->flags == CU_MEM_ACCESS_FLAGS_PROT_READ ||
                 access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE),
            CUDA_ERROR_INVALID_VALUE);
    return device_index(access->location.id) >= 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count) {
    ENTER(NEEDS_HEALTH);
    const struct range range = {ptr, size};
    REQUIRE(desc && count && is_whole_mappings(range), CUDA_ERROR_INVALID_VALUE);
    for (size_t i = 0; i < count; i++)
        PROPAGATE(check_access(&desc[i]));
    for (struct span *mapping = mappings; (mapping = *find(&mapping, range));
         mapping = mapping->next)
        for (size_t i = 0; i < count; i++)
            mapping->access[device_index(desc[i].location.id)] = desc[i].flags;
    return CUDA_SUCCESS;
}

bool is_device_range(struct range range) { return ranges_overlap(arena, range); }

static bool poses_as_device(struct range range) {
    return controls.posing && range.start >= GRANULE && !is_device_range(range);
}

static bool allows(const struct span *mapping, int device, bool write) {
    return mapping && (write ? mapping->access[device] == CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                             : mapping->access[device] != CU_MEM_ACCESS_FLAGS_PROT_NONE);
}

void *device_view(int device, struct range range, bool write) {
    if (poses_as_device(range))
        return as_pointer(range.start);
    if (!range_holds(arena, range))
        return NULL;
    for (uint64_t at = range.start; at < range_end(range);) {
        const struct span *mapping = mapping_at(at);
        if (!allows(mapping, device, write))
            return NULL;
        at = range_end(mapping->range);
    }
    return mirror_of(range.start);
}

static void set_open(struct span *mapping, bool open) {
    if (mapping->open == open || controls.posing)
        return;
    mapping->open = open;
    if (mprotect(as_pointer(mapping->range.start), mapping->range.size,
                 open ? PROT_READ | PROT_WRITE : PROT_NONE) != 0)
        die("the host cannot protect the device's memory");
}

bool granule_open(int device, uint64_t address, bool write) {
    if (poses_as_device((struct range){address, 1}))
        return true;
    struct span *mapping = mapping_at(address);
    if (!allows(mapping, device, write))
        return false;
    set_open(mapping, true);
    return true;
}

void granules_close(void) {
    for (struct span *mapping = mappings; mapping; mapping = mapping->next)
        set_open(mapping, false);
}

/* Physical memory. An allocation is a file in the shared directory, whose one open description
 * holds a lock. Handles, exported fds and mappings all refer to that description, so the lock ends
 * with the last of them, however its process ends. A file without a lock is free memory. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "tests/sim/parts.h"

/* A NaN in every floating-point type, and no valid pointer. */
#define GARBAGE UINT64_C(0x7fa57fa57fa57fa5)
#define MAGIC UINT64_C(0x67726164642d7369)

/* Follows the memory in its file. */
struct trailer {
    uint64_t magic;
    int32_t device;
    uint32_t handle_types;
};

struct allocation {
    struct object object;
    int fd;
    uint64_t size;
    struct trailer trailer;
};

static struct allocation *allocation_of(CUmemGenericAllocationHandle handle) {
    return object_is(as_pointer(handle), KIND_ALLOCATION) ? as_pointer(handle) : NULL;
}

static CUmemGenericAllocationHandle make_handle(int fd, uint64_t size, struct trailer trailer) {
    struct allocation *allocation = object_create(KIND_ALLOCATION, NULL, sizeof *allocation);
    *allocation = (struct allocation){allocation->object, fd, size, trailer};
    return (uintptr_t)allocation;
}

bool allocation_file(CUmemGenericAllocationHandle handle, int *fd, uint64_t *size) {
    const struct allocation *allocation = allocation_of(handle);
    if (!allocation)
        return false;
    *fd = allocation->fd;
    *size = allocation->size;
    return true;
}

/* While it is locked, no other process counts or takes memory. */
static DIR *lock_directory(void) {
    DIR *directory = opendir(controls.directory);
    if (!directory)
        die("GRADD_SIM_DIR cannot be opened any more");
    while (flock(dirfd(directory), LOCK_EX) != 0)
        continue; /* a signal */
    return directory;
}

/* Closing is not enough, if another thread has forked meanwhile. */
static void unlock_directory(DIR **directory) {
    flock(dirfd(*directory), LOCK_UN);
    closedir(*directory);
}
#define AUTO_UNLOCK __attribute__((cleanup(unlock_directory)))

/* Removes the file if nothing holds it. */
static uint64_t bytes_held(int directory, const char *name) {
    AUTO_CLOSE const int fd = openat(directory, name, O_RDONLY | O_CLOEXEC);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) != 0)
        return 0;
    if (flock(fd, LOCK_EX | LOCK_NB) != 0)
        return status.st_size - sizeof(struct trailer);
    unlinkat(directory, name, 0);
    return 0;
}

static uint64_t free_bytes(DIR *directory, int device) {
    char prefix[32];
    const int length = snprintf(prefix, sizeof prefix, "memory.%d.", device);
    uint64_t used = 0;
    for (const struct dirent *entry; (entry = readdir(directory));)
        if (strncmp(entry->d_name, prefix, length) == 0)
            used += bytes_held(dirfd(directory), entry->d_name);
    return controls.memory_bytes - min_u64(used, controls.memory_bytes);
}

static CUresult take_memory(uint64_t size, struct trailer trailer, int *out) {
    AUTO_UNLOCK DIR *directory = lock_directory();
    REQUIRE(size <= free_bytes(directory, trailer.device), CUDA_ERROR_OUT_OF_MEMORY);
    char name[32];
    (void)snprintf(name, sizeof name, "memory.%d.XXXXXX", trailer.device);
    struct path path = path_of(name);
    AUTO_CLOSE int fd = mkostemp(path.text, O_CLOEXEC);
    REQUIRE(fd >= 0 && fchmod(fd, 0644) == 0 && flock(fd, LOCK_SH) == 0 &&
                pwrite(fd, &trailer, sizeof trailer, (off_t)size) == sizeof trailer,
            CUDA_ERROR_OPERATING_SYSTEM);
    *out = take_fd(&fd);
    return CUDA_SUCCESS;
}

static void fill_with_garbage(int fd, uint64_t size) {
    static uint64_t garbage[GRANULE / 8 / sizeof(uint64_t)];
    for (size_t i = 0; i < COUNT_OF(garbage); i++)
        garbage[i] = GARBAGE;
    for (uint64_t done = 0; done < size; done += sizeof garbage)
        if (pwrite(fd, garbage, sizeof garbage, (off_t)done) != sizeof garbage)
            die("GRADD_SIM_DIR has no room for the device's memory");
}

static CUresult check_properties(const CUmemAllocationProp *properties) {
    REQUIRE(properties && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
                properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                !properties->win32HandleMetaData,
            CUDA_ERROR_INVALID_VALUE);
    REQUIRE(device_index(properties->location.id) >= 0, CUDA_ERROR_INVALID_DEVICE);
    REQUIRE(!(properties->requestedHandleTypes & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
            CUDA_ERROR_NOT_SUPPORTED);
    return CUDA_SUCCESS;
}

bool device_is_full(void) {
    AUTO_UNLOCK DIR *directory = lock_directory();
    return free_bytes(directory, context_current()->device) == 0;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    REQUIRE(free && total, CUDA_ERROR_INVALID_VALUE);
    AUTO_UNLOCK DIR *directory = lock_directory();
    *free = free_bytes(directory, context_current()->device);
    *total = controls.memory_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
                                       CUmemAllocationGranularity_flags option) {
    ENTER(NEEDS_INIT);
    REQUIRE(granularity && option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED,
            CUDA_ERROR_INVALID_VALUE);
    PROPAGATE(check_properties(prop));
    *granularity = GRANULE;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *prop, unsigned long long flags) {
    ENTER(NEEDS_HEALTH);
    REQUIRE(handle && size && size % GRANULE == 0 && !flags, CUDA_ERROR_INVALID_VALUE);
    PROPAGATE(check_properties(prop));
    const struct trailer trailer = {MAGIC, device_index(prop->location.id),
                                    prop->requestedHandleTypes};
    int fd;
    PROPAGATE(take_memory(size, trailer, &fd));
    fill_with_garbage(fd, size);
    *handle = make_handle(fd, size, trailer);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER(NEEDS_INIT);
    struct allocation *allocation = allocation_of(handle);
    if (!allocation)
        die("cuMemRelease got an invalid handle, which is undefined behaviour");
    close(allocation->fd);
    allocation->object.kind = KIND_DESTROYED;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *prop,
                                                CUmemGenericAllocationHandle handle) {
    ENTER(NEEDS_INIT);
    const struct allocation *allocation = allocation_of(handle);
    REQUIRE(prop && allocation, CUDA_ERROR_INVALID_VALUE);
    *prop = (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = allocation->trailer.handle_types,
        .location = {CU_MEM_LOCATION_TYPE_DEVICE, device_ordinal(allocation->trailer.device)},
    };
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType,
                                      unsigned long long flags) {
    ENTER(NEEDS_HEALTH);
    const struct allocation *allocation = allocation_of(handle);
    REQUIRE(shareableHandle && allocation && !flags && handleType != CU_MEM_HANDLE_TYPE_NONE &&
                handleType == allocation->trailer.handle_types,
            CUDA_ERROR_INVALID_VALUE);
    const int fd = fcntl(allocation->fd, F_DUPFD_CLOEXEC, 0);
    REQUIRE(fd >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    *(int *)shareableHandle = fd;
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
                                        CUmemAllocationHandleType shHandleType) {
    ENTER(NEEDS_HEALTH);
    REQUIRE(shHandleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED);
    REQUIRE(handle && (uintptr_t)osHandle <= INT_MAX, CUDA_ERROR_INVALID_VALUE);
    AUTO_CLOSE int fd = fcntl((int)(uintptr_t)osHandle, F_DUPFD_CLOEXEC, 0);
    struct stat status;
    REQUIRE(fd >= 0 && fstat(fd, &status) == 0, CUDA_ERROR_INVALID_VALUE);
    struct trailer trailer;
    const off_t size = status.st_size - (off_t)sizeof trailer;
    REQUIRE(size > 0 && pread(fd, &trailer, sizeof trailer, size) == sizeof trailer &&
                trailer.magic == MAGIC,
            CUDA_ERROR_INVALID_VALUE);
    REQUIRE(device_ordinal(trailer.device) >= 0, CUDA_ERROR_NOT_SUPPORTED);
    *handle = make_handle(take_fd(&fd), size, trailer);
    return CUDA_SUCCESS;
}

/* Device memory, on CUDA's virtual memory API, and pinned host memory. */
#include <fcntl.h>
#include <sys/mman.h>

#include "common/text.h"
#include "common/util.h"
#include "gpu/context.h"

uint64_t gpu_free_bytes(struct gpu *gpu) {
    size_t unused = 0;
    size_t total;
    (void)CALL(gpu, cuMemGetInfo, &unused, &total);
    return unused;
}

/* A full GPU is no fault: the context works on. */
static gradd_code check_room(struct gpu *gpu, CUresult result, const char *call, uint64_t size,
                             gradd_error *error) {
    if (result != CUDA_ERROR_OUT_OF_MEMORY) {
        gpu_note(gpu, result, call);
        return gpu_check(gpu, error);
    }
    return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                "%s is out of memory: %s more is needed, and %s of %s is free", gpu->info.uuid,
                text_bytes(size).text, text_bytes(gpu_free_bytes(gpu)).text,
                text_bytes(gpu->info.total_bytes).text);
}

#define ALLOCATE(gpu, size, error, name, ...)                                                      \
    check_room((gpu), driver.name(__VA_ARGS__), #name, (size), (error))

/* The driver takes memory for streams and events in batches, so any one may be refused. */
gradd_code gpu_stream_reserve(struct gpu *gpu, gpu_stream *stream, gradd_error *error) {
    TRY(gpu_check(gpu, error));
    CUstream created = *stream;
    if (!created)
        TRY(ALLOCATE(gpu, gpu->info.granule, error, cuStreamCreate, &created,
                     CU_STREAM_NON_BLOCKING));
    *stream = created;
    return GRADD_OK;
}

gradd_code gpu_event_reserve(struct gpu *gpu, gpu_event *event, bool timed, gradd_error *error) {
    TRY(gpu_check(gpu, error));
    const unsigned flags = timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING;
    CUevent created = *event;
    if (!created)
        TRY(ALLOCATE(gpu, gpu->info.granule, error, cuEventCreate, &created, flags));
    *event = created;
    return GRADD_OK;
}

/* The mapping keeps the allocation alive, so the caller may release the handle at once. */
static gradd_code map(struct gpu *gpu, CUmemGenericAllocationHandle handle, uint64_t size,
                      struct gpu_block *out, gradd_error *error) {
    CUdeviceptr address;
    TRY(ALLOCATE(gpu, size, error, cuMemAddressReserve, &address, size, gpu->info.granule, 0, 0));
    gradd_code code = ALLOCATE(gpu, size, error, cuMemMap, address, size, 0, handle, 0);
    if (code == GRADD_OK) {
        const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, gpu->device},
                                        CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        code = ALLOCATE(gpu, size, error, cuMemSetAccess, address, size, &access, 1);
        if (code != GRADD_OK)
            driver.cuMemUnmap(address, size);
    }
    if (code == GRADD_OK)
        *out = (struct gpu_block){(char *)address, size}; /* NOLINT(performance-no-int-to-ptr) */
    else
        driver.cuMemAddressFree(address, size);
    return code;
}

gradd_code gpu_block_create(struct gpu *gpu, uint64_t size, struct gpu_block *out, int *fd,
                            gradd_error *error) {
    TRY(gpu_check(gpu, error));
    size = round_up(size ? size : 1, gpu->info.granule);
    const CUmemAllocationProp properties = block_properties(gpu->device, fd != NULL);
    CUmemGenericAllocationHandle handle;
    TRY(ALLOCATE(gpu, size, error, cuMemCreate, &handle, size, &properties, 0));
    gradd_code code = map(gpu, handle, size, out, error);
    if (code == GRADD_OK && fd) {
        if (CALL(gpu, cuMemExportToShareableHandle, fd, handle,
                 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0))
            fcntl(*fd, F_SETFD, FD_CLOEXEC);
        else
            gpu_block_free(gpu, out);
        code = gpu_check(gpu, error);
    }
    driver.cuMemRelease(handle);
    return code;
}

/* An fd is passed as a pointer's value. */
static CUresult import(int fd, CUmemGenericAllocationHandle *out) {
    void *value = (void *)(uintptr_t)fd; /* NOLINT(performance-no-int-to-ptr) */
    return driver.cuMemImportFromShareableHandle(out, value,
                                                 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
}

/* Enabling peer access, as PyTorch does, does not cover mapped memory, so a kernel on another GPU
 * would fault on it. A GPU that cannot reach this one refuses, and copies through the host. */
static void open_to_peers(const struct gpu *gpu, const struct gpu_block *block) {
    int count = 0;
    driver.cuDeviceGetCount(&count);
    for (int peer = 0; peer < count; peer++) {
        const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, peer},
                                        CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        if (peer != gpu->device)
            driver.cuMemSetAccess(device_address(block->base), block->size, &access, 1);
    }
}

gradd_code gpu_block_import(struct gpu *gpu, int fd, uint64_t size, struct gpu_block *out,
                            gradd_error *error) {
    TRY(gpu_check(gpu, error));
    size = round_up(size ? size : 1, gpu->info.granule);
    CUmemGenericAllocationHandle handle;
    TRY(check_room(gpu, import(fd, &handle), "cuMemImportFromShareableHandle", size, error));
    const gradd_code code = map(gpu, handle, size, out, error);
    driver.cuMemRelease(handle);
    if (code == GRADD_OK)
        open_to_peers(gpu, out);
    return code;
}

/* Unlike cuMemFree, cuMemUnmap does not promise to wait for work that uses the memory. */
void gpu_block_free(struct gpu *gpu, struct gpu_block *block) {
    if (!block->base)
        return;
    gpu_note(gpu, driver.cuCtxSynchronize(), "cuCtxSynchronize");
    driver.cuMemUnmap(device_address(block->base), block->size);
    driver.cuMemAddressFree(device_address(block->base), block->size);
    *block = (struct gpu_block){0};
}

bool gpu_owns(struct gpu *gpu, int fd) {
    CUmemGenericAllocationHandle handle;
    if (import(fd, &handle) != CUDA_SUCCESS)
        return false;
    CUmemAllocationProp properties;
    const CUresult result = driver.cuMemGetAllocationPropertiesFromHandle(&properties, handle);
    driver.cuMemRelease(handle);
    return result == CUDA_SUCCESS && properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
           properties.location.id == gpu->device;
}

gradd_code gpu_pin(struct gpu *gpu, void *start, uint64_t size, gradd_error *error) {
    TRY(gpu_check(gpu, error));
    const CUresult result = driver.cuMemHostRegister(start, size, 0);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return FAIL(error, GRADD_RESOURCE_EXHAUSTED,
                    "the driver cannot pin %s of host memory; free some", text_bytes(size).text);
    gpu_note(gpu, result, "cuMemHostRegister");
    return gpu_check(gpu, error);
}

void gpu_unpin(struct gpu *gpu, void *start) {
    (void)gpu;
    driver.cuMemHostUnregister(start);
}

gradd_code gpu_table_reserve(struct gpu *gpu, struct gpu_table *table, uint64_t size,
                             gradd_error *error) {
    if (size <= table->size)
        return GRADD_OK;
    struct gpu_table larger = {.size = round_up(size, (uint64_t)sysconf(_SC_PAGESIZE))};
    /* Shared, because a fork would copy private pages away from under the GPU. */
    larger.host =
        mmap(NULL, larger.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (larger.host == MAP_FAILED)
        return FAIL_NO_MEMORY(error);
    gradd_code code = gpu_block_create(gpu, size, &larger.device, NULL, error);
    if (code == GRADD_OK)
        code = gpu_pin(gpu, larger.host, larger.size, error);
    if (code != GRADD_OK) {
        gpu_block_free(gpu, &larger.device);
        munmap(larger.host, larger.size);
        return code;
    }
    gpu_table_free(gpu, table);
    *table = larger;
    return GRADD_OK;
}

void gpu_table_free(struct gpu *gpu, struct gpu_table *table) {
    if (!table->host)
        return;
    gpu_block_free(gpu, &table->device);
    gpu_unpin(gpu, table->host);
    munmap(table->host, table->size);
    *table = (struct gpu_table){0};
}

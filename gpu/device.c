/* Finding, opening and closing GPUs. */
#include <stdio.h>

#include "gpu/context.h"

enum { OLDEST_MAJOR = 8 };

#define ASK(name, ...)                                                                             \
    do {                                                                                           \
        const CUresult result = driver.name(__VA_ARGS__);                                          \
        if (result != CUDA_SUCCESS) {                                                              \
            const gradd_code code = result == CUDA_ERROR_OUT_OF_MEMORY ? GRADD_RESOURCE_EXHAUSTED  \
                                                                       : GRADD_UNIMPLEMENTED;      \
            driver_describe(result, #name, code, error);                                           \
            return code;                                                                           \
        }                                                                                          \
    } while (0)

gradd_code gpu_count(int *count, gradd_error *error) {
    TRY(driver_load(error));
    ASK(cuDeviceGetCount, count);
    return GRADD_OK;
}

static void spell_uuid(const CUuuid *uuid, char out[GPU_UUID_SIZE]) {
    out += sprintf(out, "GPU");
    for (int i = 0; i < 16; i++) {
        const bool dash = i == 0 || (i >= 4 && i <= 10 && i % 2 == 0);
        out += sprintf(out, dash ? "-%02x" : "%02x", (unsigned char)uuid->bytes[i]);
    }
}

static gradd_code check_abilities(CUdevice device, const char *name, gradd_error *error) {
    int major;
    int maps;
    int shares;
    ASK(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    ASK(cuDeviceGetAttribute, &maps, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
        device);
    ASK(cuDeviceGetAttribute, &shares,
        CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, device);
    if (major < OLDEST_MAJOR)
        return FAIL(error, GRADD_UNIMPLEMENTED,
                    "%s has compute capability %d, and gradd's kernels need %d or newer", name,
                    major, OLDEST_MAJOR);
    if (!maps || !shares)
        return FAIL(error, GRADD_UNIMPLEMENTED,
                    "%s cannot share memory between processes through CUDA's virtual memory API",
                    name);
    return GRADD_OK;
}

gradd_code gpu_describe(int ordinal, struct gpu_info *out, gradd_error *error) {
    int count;
    TRY(gpu_count(&count, error));
    if (ordinal < 0 || ordinal >= count)
        return FAIL(error, GRADD_UNIMPLEMENTED,
                    "there is no GPU %d: this process sees %d; check CUDA_VISIBLE_DEVICES", ordinal,
                    count);
    *out = (struct gpu_info){0};
    CUdevice device;
    ASK(cuDeviceGet, &device, ordinal);
    ASK(cuDeviceGetName, out->name, sizeof out->name - 1, device);
    TRY(check_abilities(device, out->name, error));
    CUuuid uuid;
    size_t total;
    size_t granule;
    const CUmemAllocationProp properties = block_properties(device, true);
    ASK(cuDeviceGetUuid, &uuid, device);
    ASK(cuDeviceTotalMem, &total, device);
    ASK(cuMemGetAllocationGranularity, &granule, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    spell_uuid(&uuid, out->uuid);
    out->total_bytes = total;
    out->granule = granule;
    return GRADD_OK;
}

static gradd_code take_context(struct gpu *gpu, int ordinal, gradd_error *error) {
    TRY(gpu_describe(ordinal, &gpu->info, error));
    ASK(cuDeviceGet, &gpu->device, ordinal);
    ASK(cuDevicePrimaryCtxRetain, &gpu->context, gpu->device);
    gpu_enter(gpu);
    const gradd_code code = gpu->failure.code == GRADD_OK
                                ? gpu_load_kernels(gpu, error)
                                : FAIL(error, GRADD_UNIMPLEMENTED, "%s", gpu->failure.message);
    gpu_leave(gpu);
    if (code != GRADD_OK)
        driver.cuDevicePrimaryCtxRelease(gpu->device);
    return code;
}

gradd_code gpu_open(int ordinal, struct gpu **out, gradd_error *error) {
    struct gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return FAIL_NO_MEMORY(error);
    gpu->references = 1;
    const gradd_code code = take_context(gpu, ordinal, error);
    if (code == GRADD_OK)
        *out = gpu;
    else
        free(gpu);
    return code;
}

void gpu_retain(struct gpu *gpu) { atomic_fetch_add(&gpu->references, 1); }

void gpu_release(struct gpu *gpu) {
    if (atomic_fetch_sub(&gpu->references, 1) != 1)
        return;
    gpu_enter(gpu);
    driver.cuModuleUnload(gpu->module);
    gpu_leave(gpu);
    driver.cuDevicePrimaryCtxRelease(gpu->device);
    free(gpu);
}

const struct gpu_info *gpu_info(const struct gpu *gpu) { return &gpu->info; }

/* Entries that failed, and so must not take another's context off this thread when they leave. */
static _Thread_local unsigned failed_entries;

void gpu_enter(struct gpu *gpu) {
    failed_entries += !gpu_note(gpu, driver.cuCtxPushCurrent(gpu->context), "cuCtxPushCurrent");
}

void gpu_leave(struct gpu *gpu) {
    CUcontext left;
    if (failed_entries)
        failed_entries--;
    else
        gpu_note(gpu, driver.cuCtxPopCurrent(&left), "cuCtxPopCurrent");
}

bool gpu_note(struct gpu *gpu, CUresult result, const char *call) {
    if (result != CUDA_SUCCESS && gpu->failure.code == GRADD_OK)
        driver_describe(result, call, GRADD_ABORTED, &gpu->failure);
    return result == CUDA_SUCCESS;
}

gradd_code gpu_check(const struct gpu *gpu, gradd_error *error) {
    if (gpu->failure.code == GRADD_OK)
        return GRADD_OK;
    return FAIL(error, GRADD_ABORTED, "on %s, %s", gpu->info.uuid, gpu->failure.message);
}

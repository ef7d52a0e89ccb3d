/* What a struct gpu holds. Private to gpu/. */
#pragma once

#include <stdatomic.h>

#include "gpu/driver.h"
#include "gpu/gpu.h"

enum { MAX_KERNELS = 48 };

struct gpu {
    atomic_uint references;
    struct gpu_info info;
    CUdevice device;
    CUcontext context;
    CUmodule module;
    CUfunction kernels[MAX_KERNELS];
    gradd_error failure;
};

/* Loads the module and each of its kernels, or else nothing. */
gradd_code gpu_load_kernels(struct gpu *gpu, gradd_error *error);

/* Keeps the first failure. Returns whether `result` is success. */
bool gpu_note(struct gpu *gpu, CUresult result, const char *call);

/* Makes a driver call unless one has failed before. Yields whether it succeeded. */
#define CALL(gpu, name, ...)                                                                       \
    ((gpu)->failure.code == GRADD_OK && gpu_note((gpu), driver.name(__VA_ARGS__), #name))

static inline CUdeviceptr device_address(const void *pointer) { return (uintptr_t)pointer; }

/* Pinned memory on the device, which can be shared as an fd if `shared` is set. */
static inline CUmemAllocationProp block_properties(CUdevice device, bool shared) {
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes =
            shared ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE,
        .location = {CU_MEM_LOCATION_TYPE_DEVICE, device},
    };
}

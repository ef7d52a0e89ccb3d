/* Modules and launches. Whatever fatbin is loaded, its kernels are those of shim.cc. */
#include <string.h>

#include "tests/sim/parts.h"

#define FATBIN_MAGIC UINT32_C(0xba55ed50)

struct CUmod_st {
    struct object object;
};

struct CUfunc_st {
    struct object object;
    CUmodule module;
    const struct kernel *kernel;
};

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    REQUIRE(module && image, CUDA_ERROR_INVALID_VALUE);
    uint32_t magic;
    memcpy(&magic, image, sizeof magic);
    REQUIRE(magic == FATBIN_MAGIC, CUDA_ERROR_INVALID_IMAGE);
    *module = object_create(KIND_MODULE, context_current(), sizeof **module);
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(object_is_here(hmod, KIND_MODULE), CUDA_ERROR_INVALID_VALUE);
    hmod->object.kind = KIND_DESTROYED;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    REQUIRE(hfunc && name && object_is_here(hmod, KIND_MODULE), CUDA_ERROR_INVALID_VALUE);
    const struct kernel *kernel = kernels;
    while (kernel->name && strcmp(kernel->name, name) != 0)
        kernel++;
    REQUIRE(kernel->name, CUDA_ERROR_NOT_FOUND);
    *hfunc = object_create(KIND_FUNCTION, context_current(), sizeof **hfunc);
    (*hfunc)->module = hmod;
    (*hfunc)->kernel = kernel;
    return CUDA_SUCCESS;
}

static void run_launch(const struct work *work, CUstream stream) {
    grid_run(&work->launch, work->data, stream->object.context->device);
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void **kernelParams,
                        void **extra) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    PROPAGATE(stream_resolve(&hStream));
    REQUIRE(object_is_here(f, KIND_FUNCTION) && object_is(f->module, KIND_MODULE),
            CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(gridDimX && gridDimX <= INT32_MAX && blockDimX && blockDimX <= MAX_BLOCK_THREADS &&
                kernelParams && kernelParams[0] && !extra,
            CUDA_ERROR_INVALID_VALUE);
    REQUIRE(gridDimY == 1 && gridDimZ == 1 && blockDimY == 1 && blockDimZ == 1 && !sharedMemBytes,
            CUDA_ERROR_NOT_SUPPORTED);
    const size_t size = f->kernel->argument_size;
    count_launch(f->kernel->name);
    queue_add(hStream, (struct work){.run = run_launch,
                                     .launch = {f->kernel, gridDimX, blockDimX},
                                     .data = memcpy(allocate(size), kernelParams[0], size)});
    return CUDA_SUCCESS;
}

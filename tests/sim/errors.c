/* Errors' names and sentences, and which of them are sticky. */
#include "tests/sim/parts.h"

struct row {
    CUresult result;
    bool sticky; /* cuda.h says that the process must be relaunched */
    const char *name, *sentence;
};

#define PASSING(name, sentence)                                                                    \
    { CUDA_ERROR_##name, false, "CUDA_ERROR_" #name, sentence }
#define STICKY(name, sentence)                                                                     \
    { CUDA_ERROR_##name, true, "CUDA_ERROR_" #name, sentence }

static const struct row rows[] = {
    {CUDA_SUCCESS, false, "CUDA_SUCCESS", "no error"},
    PASSING(INVALID_VALUE, "invalid argument"),
    PASSING(OUT_OF_MEMORY, "out of memory"),
    PASSING(NOT_INITIALIZED, "initialization error"),
    PASSING(DEINITIALIZED, "driver shutting down"),
    PASSING(STUB_LIBRARY, "CUDA driver is a stub library"),
    PASSING(DEVICE_UNAVAILABLE, "the device is busy or unavailable"),
    PASSING(NO_DEVICE, "no CUDA-capable device is detected"),
    PASSING(INVALID_DEVICE, "invalid device ordinal"),
    PASSING(INVALID_IMAGE, "device kernel image is invalid"),
    PASSING(INVALID_CONTEXT, "invalid device context"),
    PASSING(NO_BINARY_FOR_GPU, "no kernel image is available for execution on the device"),
    PASSING(ECC_UNCORRECTABLE, "uncorrectable ECC error encountered"),
    PASSING(OPERATING_SYSTEM, "OS call failed or operation not supported on this OS"),
    PASSING(INVALID_HANDLE, "invalid resource handle"),
    PASSING(NOT_FOUND, "named symbol not found"),
    PASSING(NOT_READY, "device not ready"),
    PASSING(LAUNCH_OUT_OF_RESOURCES, "too many resources requested for launch"),
    PASSING(HOST_MEMORY_ALREADY_REGISTERED, "part or all of the memory range is already mapped"),
    PASSING(HOST_MEMORY_NOT_REGISTERED, "pointer does not correspond to a registered region"),
    PASSING(NOT_PERMITTED, "operation not permitted"),
    PASSING(NOT_SUPPORTED, "operation not supported"),
    PASSING(SYSTEM_DRIVER_MISMATCH, "the display driver and the CUDA driver do not match"),
    PASSING(UNKNOWN, "unknown error"),
    STICKY(ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    STICKY(LAUNCH_TIMEOUT, "the launch timed out and was terminated"),
    STICKY(ASSERT, "device-side assert triggered"),
    STICKY(HARDWARE_STACK_ERROR, "hardware stack error"),
    STICKY(ILLEGAL_INSTRUCTION, "an illegal instruction was encountered"),
    STICKY(MISALIGNED_ADDRESS, "misaligned address"),
    STICKY(INVALID_ADDRESS_SPACE, "operation not supported on this address space"),
    STICKY(INVALID_PC, "invalid program counter"),
    STICKY(LAUNCH_FAILED, "unspecified launch failure"),
    STICKY(MPS_CLIENT_TERMINATED, "the MPS client was terminated by the server"),
    STICKY(EXTERNAL_DEVICE, "an error occurred in a device outside of CUDA"),
#if CUDA_VERSION >= 12080
    STICKY(CONTAINED, "an error was contained by the GPU"),
    STICKY(TENSOR_MEMORY_LEAK, "tensor memory was not freed"),
#endif
};

static struct row row_of(CUresult result) {
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        if (rows[i].result == result)
            return rows[i];
    return (struct row){0};
}

bool error_is_sticky(CUresult result) { return row_of(result).sticky; }

CUresult cuGetErrorName(CUresult error, const char **pStr) {
    REQUIRE(pStr, CUDA_ERROR_INVALID_VALUE);
    *pStr = row_of(error).name;
    return *pStr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **pStr) {
    REQUIRE(pStr, CUDA_ERROR_INVALID_VALUE);
    *pStr = row_of(error).sentence;
    return *pStr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

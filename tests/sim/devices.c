/* Initialisation, and the devices that a process sees. */
#include <stdio.h>
#include <string.h>

#include "tests/sim/parts.h"

static const char *const uuids[DEVICES] = {
    "GPU-a0c1e2f3-0405-4607-8809-0a0b0c0d0e00",
    "GPU-b1d2f304-1415-4617-9819-1a1b1c1d1e01",
};

static int visible[DEVICES]; /* indices, by ordinal */
static int visible_count;

int device_index(CUdevice ordinal) {
    return ordinal >= 0 && ordinal < visible_count ? visible[ordinal] : -1;
}

CUdevice device_ordinal(int index) {
    for (int ordinal = 0; ordinal < visible_count; ordinal++)
        if (visible[ordinal] == index)
            return ordinal;
    return -1;
}

/* The start of a UUID is enough. */
static int device_named(const char *name, size_t length) {
    for (int index = 0; index < DEVICES; index++)
        if ((length == 1 && *name == '0' + index) ||
            (length > strlen("GPU-") && strncmp(name, uuids[index], length) == 0))
            return index;
    return -1;
}

/* The list ends at its first entry that names no device. */
static CUresult read_visible(const char *list) {
    visible_count = 0;
    for (;;) {
        const size_t length = strcspn(list, ",");
        const int index = device_named(list, length);
        if (index < 0)
            return visible_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
        REQUIRE(device_ordinal(index) < 0, CUDA_ERROR_INVALID_DEVICE);
        visible[visible_count++] = index;
        list += length + (list[length] == ',');
    }
}

CUresult cuInit(unsigned Flags) {
    ENTER(0);
    static bool done;
    REQUIRE(Flags == 0, CUDA_ERROR_INVALID_VALUE);
    if (done)
        return CUDA_SUCCESS;
    if (!controls.directory[0]) {
        (void)fputs("simulated driver: GRADD_SIM_DIR must name a directory\n", stderr);
        return CUDA_ERROR_NO_DEVICE;
    }
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    PROPAGATE(read_visible(list ? list : "0,1"));
    PROPAGATE(addresses_init());
    mark_initialised();
    done = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *driverVersion) {
    ENTER(0);
    REQUIRE(driverVersion, CUDA_ERROR_INVALID_VALUE);
    *driverVersion = controls.driver_version;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER(NEEDS_INIT);
    REQUIRE(count, CUDA_ERROR_INVALID_VALUE);
    *count = visible_count;
    return CUDA_SUCCESS;
}

static CUresult check_query(const void *out, CUdevice ordinal) {
    REQUIRE(out, CUDA_ERROR_INVALID_VALUE);
    return device_index(ordinal) >= 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER(NEEDS_INIT);
    PROPAGATE(check_query(device, ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev) {
    ENTER(NEEDS_INIT);
    PROPAGATE(check_query(name, dev));
    REQUIRE(len > 0, CUDA_ERROR_INVALID_VALUE);
    (void)snprintf(name, len, "Simulated GPU");
    return CUDA_SUCCESS;
}

CUuuid device_uuid(int index) {
    CUuuid uuid;
    const char *text = uuids[index] + strlen("GPU");
    for (size_t i = 0; i < sizeof uuid.bytes; i++, text += 2) {
        text += *text == '-';
        uuid.bytes[i] = (char)strtol((char[]){text[0], text[1], '\0'}, NULL, 16);
    }
    uuid.bytes[sizeof uuid.bytes - 1] = (char)(controls.node * DEVICES + index);
    return uuid;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice dev) {
    ENTER(NEEDS_INIT);
    PROPAGATE(check_query(uuid, dev));
    *uuid = device_uuid(device_index(dev));
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice dev) {
    ENTER(NEEDS_INIT);
    PROPAGATE(check_query(bytes, dev));
    *bytes = controls.memory_bytes;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev) {
    ENTER(NEEDS_INIT);
    PROPAGATE(check_query(pi, dev));
    switch (attrib) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        *pi = controls.major;
        return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        *pi = 0;
        return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        *pi = 10;
        return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
        *pi = 1500000; /* kHz */
        return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
        *pi = 1;
        return CUDA_SUCCESS;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

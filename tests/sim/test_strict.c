/* The simulated driver refuses what it should, and runs work when it says that it does. */
#include <cuda.h>
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "kernels/cuda/launch.h"
#include "tests/c/testing.h"
#include "tests/sim/sim.h"

#define GRANULE (2 * MIB)
#define SHAREABLE CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

#define succeeds(call) assert_int_equal((call), CUDA_SUCCESS)
#define fails(error, call) assert_int_equal((call), CUDA_ERROR_##error)

/* ---- Processes. The driver reads its settings once, and some errors last, so the test's own
 * process never calls it. ---- */

/* Returns 0 in the child, which a failed assertion aborts. */
static pid_t spawn(void) {
    (void)fflush(NULL);
    const pid_t pid = fork();
    assert_true(pid >= 0);
    if (pid == 0) {
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        prctl(PR_SET_DUMPABLE, 0);
        (void)signal(SIGSEGV, SIG_DFL);
    }
    return pid;
}

/* The exit status, or minus the signal. */
static int ending_of(pid_t pid) {
    int status;
    assert_int_equal(waitpid(pid, &status, 0), pid);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

#define ENDING(...)                                                                                \
    ({                                                                                             \
        const pid_t child = spawn();                                                               \
        if (child == 0) {                                                                          \
            __VA_ARGS__;                                                                           \
            _exit(0);                                                                              \
        }                                                                                          \
        ending_of(child);                                                                          \
    })

#define IN_CHILD(...) assert_int_equal(ENDING(__VA_ARGS__), 0)

/* A test whose body runs in a new process, with device 0 current. */
#define GPU_TEST(name)                                                                             \
    static void name##_body(void);                                                                 \
    TEST(name) { IN_CHILD(enter(0), name##_body()); }                                              \
    static void name##_body(void)

/* ---- The driver, in short ---- */

static void *pointer(uint64_t address) {
    return (void *)address; /* NOLINT(performance-no-int-to-ptr) */
}

static CUcontext enter(CUdevice device) {
    CUcontext context;
    succeeds(cuInit(0));
    succeeds(cuDevicePrimaryCtxRetain(&context, device));
    succeeds(cuCtxPushCurrent(context));
    return context;
}

static CUresult create(CUmemGenericAllocationHandle *out, size_t size, CUdevice device,
                       CUmemAllocationHandleType types) {
    const CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                            .requestedHandleTypes = types,
                                            .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
    return cuMemCreate(out, size, &properties, 0);
}

static CUresult grant(CUdeviceptr address, size_t size, CUdevice device, CUmemAccess_flags flags) {
    const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, device}, flags};
    return cuMemSetAccess(address, size, &access, 1);
}

/* Maps one granule, and releases the handle. */
static CUdeviceptr map(CUmemGenericAllocationHandle handle, CUdevice device) {
    CUdeviceptr address;
    succeeds(cuMemAddressReserve(&address, GRANULE, 0, 0, 0));
    succeeds(cuMemMap(address, GRANULE, 0, handle, 0));
    succeeds(grant(address, GRANULE, device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
    succeeds(cuMemRelease(handle));
    return address;
}

static CUdeviceptr block(CUdevice device) {
    CUmemGenericAllocationHandle handle;
    succeeds(create(&handle, GRANULE, device, CU_MEM_HANDLE_TYPE_NONE));
    return map(handle, device);
}

static size_t used_bytes(void) {
    size_t unused;
    size_t total;
    succeeds(cuMemGetInfo(&unused, &total));
    return total - unused;
}

static uint32_t *host_memory(void) {
    void *memory = mmap(NULL, GRANULE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(memory != MAP_FAILED);
    return memory;
}

/* The first half of it. */
static uint32_t *pinned_memory(void) {
    uint32_t *memory = host_memory();
    succeeds(cuMemHostRegister(memory, MIB, 0));
    return memory;
}

static CUstream stream_with(unsigned flags) {
    CUstream stream;
    succeeds(cuStreamCreate(&stream, flags));
    return stream;
}

static CUstream side_stream(void) { return stream_with(CU_STREAM_NON_BLOCKING); }

static CUevent record(CUstream stream) {
    CUevent event;
    succeeds(cuEventCreate(&event, CU_EVENT_DEFAULT));
    succeeds(cuEventRecord(event, stream));
    return event;
}

static void set(CUdeviceptr address, uint32_t value, CUstream stream) {
    succeeds(cuMemsetD32Async(address, value, 1, stream));
}

/* Runs the stream's work first. */
static uint32_t get(CUdeviceptr address, CUstream stream) {
    uint32_t value;
    succeeds(cuMemcpyDtoHAsync(&value, address, sizeof value, stream));
    return value;
}

static CUdeviceptr zeroed_block(void) {
    const CUdeviceptr address = block(0);
    succeeds(cuMemsetD32Async(address, 0, GRANULE / 4, NULL));
    succeeds(cuStreamSynchronize(NULL));
    return address;
}

static CUfunction function_named(const char *name) {
    static const uint64_t fatbin[2] = {0xba55ed50};
    CUmodule module;
    CUfunction function;
    succeeds(cuModuleLoadData(&module, fatbin));
    succeeds(cuModuleGetFunction(&function, module, name));
    return function;
}

static CUresult launch(CUfunction function, unsigned blocks, void *argument) {
    return cuLaunchKernel(function, blocks, 1, 1, CUDA_BLOCK_THREADS, 1, 1, 0, NULL, &argument,
                          NULL);
}

enum { STAGED_BYTES = 3 * CUDA_RANGE_BLOCK_BYTES };

/* Queues a kernel that copies, on the null stream. Returns where its fingerprint goes. */
static CUdeviceptr stage(CUdeviceptr to, CUdeviceptr from) {
    const CUdeviceptr print = block(0);
    succeeds(cuMemsetD32Async(print, 0, 2, NULL));
    struct cuda_staging staging = {
        {pointer(from), STAGED_BYTES, 0, pointer(print)}, pointer(to), DTYPE_F32, false};
    succeeds(launch(function_named("gradd_stage"), cuda_range_blocks(STAGED_BYTES), &staging));
    return print;
}

static int open_in_directory(const char *name, int flags) {
    AUTO_CLOSE const int directory = open(getenv("GRADD_SIM_DIR") ?: "", O_DIRECTORY);
    assert_true(directory >= 0);
    return openat(directory, name, flags, 0600);
}

/* ---- Devices and contexts ---- */

static unsigned char first_uuid_byte(CUdevice device) {
    CUuuid uuid;
    succeeds(cuDeviceGetUuid(&uuid, device));
    return uuid.bytes[0];
}

static void expect_only_second_device(const char *list) {
    setenv("CUDA_VISIBLE_DEVICES", list, 1);
    int count;
    CUdevice device;
    succeeds(cuInit(0));
    succeeds(cuDeviceGetCount(&count));
    assert_int_equal(count, 1);
    assert_int_equal(first_uuid_byte(0), 0xb1);
    fails(INVALID_DEVICE, cuDeviceGet(&device, 1));
}

TEST(devices_can_be_hidden) {
    IN_CHILD(enter(0); assert_int_not_equal(first_uuid_byte(0), first_uuid_byte(1)));
    IN_CHILD(expect_only_second_device("1"));
    IN_CHILD(expect_only_second_device("1,7,0"));
    IN_CHILD(expect_only_second_device("GPU-b1d2f304-1415-4617-9819-1a1b1c1d1e01"));
    IN_CHILD(setenv("CUDA_VISIBLE_DEVICES", "", 1); fails(NO_DEVICE, cuInit(0)));
    IN_CHILD(unsetenv("GRADD_SIM_DIR"); fails(NO_DEVICE, cuInit(0)));
    IN_CHILD(fails(NOT_INITIALIZED, cuDeviceGetCount(&(int){0})));
}

static void expect_old_machine(void) {
    setenv("GRADD_SIM_DRIVER_VERSION", "11080", 1);
    setenv("GRADD_SIM_MAJOR", "7", 1);
    int value;
    succeeds(cuDriverGetVersion(&value));
    assert_int_equal(value, 11080);
    succeeds(cuInit(0));
    succeeds(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0));
    assert_int_equal(value, 7);
}

TEST(the_machine_can_be_old) { IN_CHILD(expect_old_machine()); }

GPU_TEST(a_forked_child_gets_errors) {
    IN_CHILD(fails(NOT_INITIALIZED, cuInit(0)); fails(NOT_INITIALIZED, cuCtxSynchronize()));
}

static void *synchronise(void *result) {
    *(CUresult *)result = cuCtxSynchronize();
    return NULL;
}

GPU_TEST(a_context_is_current_to_one_thread) {
    pthread_t thread;
    CUresult result;
    assert_int_equal(pthread_create(&thread, NULL, synchronise, &result), 0);
    pthread_join(thread, NULL);
    fails(INVALID_CONTEXT, result);
    succeeds(cuCtxPopCurrent(NULL));
    fails(INVALID_CONTEXT, cuCtxSynchronize());
    fails(INVALID_CONTEXT, cuCtxPopCurrent(NULL));
}

GPU_TEST(the_last_release_resets_a_context) {
    CUstream stream = side_stream();
    pinned_memory();
    enter(0);
    succeeds(cuDevicePrimaryCtxRelease(0));
    succeeds(cuStreamSynchronize(stream));
    succeeds(cuDevicePrimaryCtxRelease(0));
    fails(INVALID_CONTEXT, cuCtxSynchronize());
    fails(INVALID_CONTEXT, cuDevicePrimaryCtxRelease(0));
    assert_int_equal(gradd_sim_count("pinned_bytes"), 0);
    enter(0);
    fails(INVALID_HANDLE, cuStreamSynchronize(stream));
}

GPU_TEST(handles_belong_to_their_context) {
    CUstream stream = side_stream();
    CUevent event = record(stream);
    CUfunction function = function_named("gradd_accumulate");
    enter(1);
    fails(INVALID_HANDLE, cuMemsetD32Async(block(1), 0, 1, stream));
    fails(INVALID_HANDLE, cuEventRecord(event, NULL));
    fails(INVALID_HANDLE, launch(function, 1, &(struct cuda_pass){0}));
    succeeds(cuStreamWaitEvent(NULL, event, 0));
    succeeds(cuCtxPopCurrent(NULL));
    succeeds(cuStreamDestroy(stream));
    succeeds(cuEventDestroy(event));
    fails(INVALID_HANDLE, cuStreamSynchronize(stream));
    fails(INVALID_HANDLE, cuEventQuery(event));
}

/* ---- Memory ---- */

static void exhaust_memory(void) {
    setenv("GRADD_SIM_MEMORY_MB", "4", 1);
    enter(0);
    CUmemGenericAllocationHandle handle;
    const CUdeviceptr address = block(0);
    assert_int_equal(used_bytes(), GRANULE);
    fails(OUT_OF_MEMORY, create(&handle, 2 * GRANULE, 0, 0));
    succeeds(create(&handle, 2 * GRANULE, 1, 0));
    succeeds(cuMemUnmap(address, GRANULE));
    succeeds(create(&handle, 2 * GRANULE, 0, 0));
    fails(OUT_OF_MEMORY, cuStreamCreate(&(CUstream){0}, 0));
}

TEST(memory_is_limited) { IN_CHILD(exhaust_memory()); }

GPU_TEST(fresh_memory_holds_garbage) {
    const uint32_t bits = get(block(0) + GRANULE - 4, NULL);
    float value;
    memcpy(&value, &bits, sizeof value);
    assert_true(isnan(value));
}

GPU_TEST(mappings_follow_the_rules) {
    CUmemGenericAllocationHandle handle;
    CUdeviceptr base;
    fails(INVALID_VALUE, create(&handle, MIB, 0, 0));
    succeeds(create(&handle, 2 * GRANULE, 0, 0));
    fails(INVALID_VALUE, cuMemExportToShareableHandle(&(int){0}, handle, SHAREABLE, 0));
    fails(INVALID_VALUE, cuMemAddressReserve(&base, 100, 0, 0, 0));
    fails(INVALID_VALUE, cuMemAddressReserve(&base, GRANULE, 3, 0, 0));
    succeeds(cuMemAddressReserve(&base, 3 * GRANULE, 0, 0, 0));
    fails(INVALID_VALUE, cuMemMap(base + MIB, 2 * GRANULE, 0, handle, 0));
    fails(INVALID_VALUE, cuMemMap(base + 2 * GRANULE, 2 * GRANULE, 0, handle, 0));
    fails(NOT_SUPPORTED, cuMemMap(base, GRANULE, 0, handle, 0));
    fails(NOT_SUPPORTED, cuMemMap(base, GRANULE, GRANULE, handle, 0));
    succeeds(cuMemMap(base, 2 * GRANULE, 0, handle, 0));
    fails(INVALID_VALUE, cuMemMap(base + GRANULE, 2 * GRANULE, 0, handle, 0));
    fails(INVALID_VALUE, grant(base, GRANULE, 0, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
    fails(INVALID_VALUE, grant(base, 3 * GRANULE, 0, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
    fails(INVALID_VALUE, cuMemUnmap(base, GRANULE));
    fails(INVALID_VALUE, cuMemAddressFree(base, 3 * GRANULE));
    fails(ILLEGAL_ADDRESS, cuMemsetD32Async(base, 0, 1, NULL)); /* no access was granted */
    succeeds(cuMemUnmap(base, 2 * GRANULE));
    fails(INVALID_VALUE, cuMemAddressFree(base, 2 * GRANULE));
    succeeds(cuMemAddressFree(base, 3 * GRANULE));
}

static void hold_a_block(int ready) {
    enter(0);
    block(0);
    assert_int_equal(write(ready, "", 1), 1);
    pause();
}

TEST(a_killed_process_leaks_nothing) {
    int ready[2];
    assert_int_equal(pipe(ready), 0);
    const pid_t holder = spawn();
    if (holder == 0)
        hold_a_block(ready[1]);
    close(ready[1]);
    assert_int_equal(read(ready[0], &(char){0}, 1), 1);
    close(ready[0]);
    IN_CHILD(enter(0); assert_int_equal(used_bytes(), GRANULE));
    kill(holder, SIGKILL);
    assert_int_equal(ending_of(holder), -SIGKILL);
    IN_CHILD(enter(0); assert_int_equal(used_bytes(), 0));
}

static const char *program;

static CUresult import(CUmemGenericAllocationHandle *out, int fd) {
    return cuMemImportFromShareableHandle(out, pointer(fd), SHAREABLE);
}

/* The program that borrow() starts. */
static CUresult add_one_to_standard_input(void) {
    enter(0);
    CUmemGenericAllocationHandle handle;
    const CUresult result = import(&handle, STDIN_FILENO);
    if (result != CUDA_SUCCESS)
        return result;
    const CUdeviceptr address = map(handle, 0);
    set(address, get(address, NULL) + 1, NULL);
    return cuCtxSynchronize();
}

static void borrow(int fd, const char *devices) {
    setenv("CUDA_VISIBLE_DEVICES", devices, 1);
    dup2(fd, STDIN_FILENO);
    execl(program, program, "borrow", NULL);
    abort();
}

GPU_TEST(two_processes_share_a_block) {
    enter(1);
    CUmemGenericAllocationHandle handle;
    int fd;
    succeeds(create(&handle, GRANULE, 1, SHAREABLE));
    succeeds(cuMemExportToShareableHandle(&fd, handle, SHAREABLE, 0));
    const CUdeviceptr address = map(handle, 1);
    set(address, 41, NULL);
    succeeds(cuCtxSynchronize());
    assert_int_equal(ENDING(borrow(fd, "0")), 1);
    assert_int_equal(ENDING(borrow(fd, "1")), 0);
    assert_int_equal(get(address, NULL), 42);
    succeeds(cuMemUnmap(address, GRANULE));
    assert_int_equal(used_bytes(), GRANULE);
    close(fd);
    assert_int_equal(used_bytes(), 0);
}

GPU_TEST(only_an_allocation_can_be_imported) {
    CUmemGenericAllocationHandle handle;
    const int fd = memfd_create("other", 0);
    assert_int_equal(ftruncate(fd, GRANULE), 0);
    fails(INVALID_VALUE, import(&handle, fd));
    fails(INVALID_VALUE, import(&handle, -1));
}

static void read_on_host(bool after_kernel) {
    enter(0);
    const CUdeviceptr address = zeroed_block();
    if (after_kernel)
        stage(address, block(0));
    succeeds(cuCtxSynchronize());
    (void)*(volatile char *)pointer(address);
}

TEST(the_host_cannot_read_device_memory) {
    assert_int_equal(ENDING(read_on_host(false)), -SIGSEGV);
    assert_int_equal(ENDING(read_on_host(true)), -SIGSEGV);
}

static CUdeviceptr on_host(void) { return (uintptr_t)pinned_memory(); }
static CUdeviceptr on_other_device(void) { return block(1); }
static CUdeviceptr near_the_end(void) { return block(0) + GRANULE - STAGED_BYTES + 16; }
static CUdeviceptr nowhere(void) { return 0; }

static CUdeviceptr unmapped(void) {
    const CUdeviceptr address = block(0);
    succeeds(cuMemUnmap(address, GRANULE));
    return address;
}

static CUdeviceptr read_only(void) {
    const CUdeviceptr address = block(0);
    succeeds(grant(address, GRANULE, 0, CU_MEM_ACCESS_FLAGS_PROT_READ));
    return address;
}

static void expect_sticky(CUresult error) {
    assert_int_equal(cuCtxSynchronize(), error);
    assert_int_equal(cuStreamCreate(&(CUstream){0}, 0), error);
}

static void copy_illegally(CUdeviceptr to, CUdeviceptr from) {
    fails(ILLEGAL_ADDRESS, cuMemcpyDtoDAsync(to, from, STAGED_BYTES, NULL));
}

TEST(a_bad_access_is_a_sticky_error) {
    const CUresult illegal = CUDA_ERROR_ILLEGAL_ADDRESS;
    CUdeviceptr (*const places[])(void) = {on_host, on_other_device, near_the_end, nowhere,
                                           unmapped};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        IN_CHILD(enter(0), stage(places[i](), block(0)), expect_sticky(illegal));
        IN_CHILD(enter(0), stage(block(0), places[i]()), expect_sticky(illegal));
        IN_CHILD(enter(0), copy_illegally(places[i](), block(0)), expect_sticky(illegal));
        IN_CHILD(enter(0), copy_illegally(block(0), places[i]()), expect_sticky(illegal));
    }
    IN_CHILD(enter(0), stage(block(0), read_only()); succeeds(cuCtxSynchronize()));
    IN_CHILD(enter(0), stage(read_only(), block(0)), expect_sticky(illegal));
    IN_CHILD(enter(0), stage(block(0) + 8, block(0)), expect_sticky(CUDA_ERROR_MISALIGNED_ADDRESS));
}

static void take_from_a_copy(bool unpin) {
    enter(0);
    const CUdeviceptr address = block(0);
    uint32_t *host = pinned_memory();
    succeeds(cuMemcpyHtoDAsync(address, host, 4, side_stream()));
    succeeds(cuStreamSynchronize(NULL));
    (void)(unpin ? cuMemHostUnregister(host) : cuMemUnmap(address, GRANULE));
}

static void take_from_a_kernel(void) {
    enter(0);
    const CUdeviceptr address = block(0);
    stage(address, block(0));
    succeeds(cuMemUnmap(address, GRANULE));
    succeeds(cuMemAddressFree(address, GRANULE));
    block(0);
    expect_sticky(CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST(queued_work_needs_its_memory) {
    assert_int_equal(ENDING(take_from_a_copy(false)), -SIGABRT);
    assert_int_equal(ENDING(take_from_a_copy(true)), -SIGABRT);
    IN_CHILD(take_from_a_kernel());
}

GPU_TEST(pinning_follows_the_rules) {
    const CUdeviceptr address = block(0);
    char *host = (char *)pinned_memory();
    assert_int_equal(gradd_sim_count("pinned_bytes"), MIB);
    fails(HOST_MEMORY_ALREADY_REGISTERED, cuMemHostRegister(host + MIB / 2, MIB, 0));
    fails(INVALID_VALUE, cuMemHostRegister(pointer(address), MIB, 0));
    fails(INVALID_VALUE, cuMemcpyHtoDAsync(address, host + MIB - 4, 8, NULL));
    fails(INVALID_VALUE, cuMemcpyHtoDAsync(address, pointer(block(0)), 8, NULL));
    fails(HOST_MEMORY_NOT_REGISTERED, cuMemHostUnregister(host + MIB));
    succeeds(cuMemHostRegister(host + MIB, MIB, 0));
    fails(INVALID_VALUE, cuMemcpyDtoHAsync(host + MIB - 4, address, 8, NULL));
    fails(INVALID_VALUE, cuMemHostUnregister(host + 4));
    succeeds(cuMemHostUnregister(host));
    assert_int_equal(gradd_sim_count("pinned_bytes"), MIB);
    munmap(host, MIB);
    fails(INVALID_VALUE, cuMemHostRegister(host, MIB, 0));
}

/* ---- Streams ---- */

GPU_TEST(only_pinned_copies_are_asynchronous) {
    const CUdeviceptr address = block(0);
    CUstream stream = side_stream();
    uint32_t *pinned = pinned_memory();
    uint32_t pageable = 1;
    pinned[0] = 1;
    succeeds(cuMemcpyHtoDAsync(address, &pageable, 4, stream));
    succeeds(cuMemcpyHtoDAsync(address + 4, pinned, 4, stream));
    succeeds(cuMemcpyDtoHAsync(pinned + 1, address, 8, stream));
    pageable = pinned[0] = 2;
    assert_int_equal(pinned[1], 0);
    succeeds(cuStreamSynchronize(stream));
    assert_int_equal(pinned[1], 1);
    assert_int_equal(pinned[2], pageable);
    get(address, NULL);
    assert_int_equal(gradd_sim_count("uploaded_bytes"), 8);
    assert_int_equal(gradd_sim_count("downloaded_bytes"), 12);
    assert_int_equal(gradd_sim_count("copy_streams"), 1);
}

/* Exits with what the consumer saw: 1 is right, 0 too early and 2 too late. */
static void hand_over(bool wait) {
    enter(0);
    const CUdeviceptr address = zeroed_block();
    CUstream producer = side_stream();
    CUstream consumer = side_stream();
    set(address, 1, producer);
    CUevent produced = record(producer);
    set(address, 2, producer);
    if (wait)
        succeeds(cuStreamWaitEvent(consumer, produced, 0));
    succeeds(cuEventRecord(produced, producer));
    _exit((int)get(address, consumer));
}

TEST(a_removed_wait_shows) {
    assert_int_equal(ENDING(hand_over(true)), 1);
    assert_int_equal(ENDING(hand_over(false)), 0);
    assert_int_equal(ENDING(setenv("GRADD_SIM_IGNORE_WAITS", "1", 1), hand_over(true)), 0);
}

/* Above, the producer overwrites the value without waiting for the consumer. */
TEST(a_seed_runs_work_early) {
    unsigned seen = 0;
    for (int i = 0; i < 24; i++) {
        char seed[16];
        (void)snprintf(seed, sizeof seed, "%d", i);
        const int value = ENDING(setenv("GRADD_SIM_SEED", seed, 1), hand_over(true));
        assert_in_range(value, 1, 2);
        assert_int_equal(ENDING(setenv("GRADD_SIM_SEED", seed, 1), hand_over(true)), value);
        seen |= 1U << value;
    }
    assert_int_equal(seen, 1 << 1 | 1 << 2);
}

GPU_TEST(synchronising_all_runs_the_consumer_first) {
    const CUdeviceptr address = zeroed_block();
    set(address, 1, side_stream());
    succeeds(cuMemcpyDtoDAsync(address + 4, address, 4, side_stream()));
    succeeds(cuCtxSynchronize());
    assert_int_equal(get(address, NULL), 1);
    assert_int_equal(get(address + 4, NULL), 0);
}

GPU_TEST(only_blocking_streams_follow_the_null_stream) {
    const CUdeviceptr address = zeroed_block();
    set(address, 1, NULL);
    assert_int_equal(get(address, side_stream()), 0);
    assert_int_equal(get(address, stream_with(CU_STREAM_DEFAULT)), 1);
    set(address, 2, stream_with(CU_STREAM_DEFAULT));
    set(address, 3, side_stream());
    succeeds(cuStreamSynchronize(NULL));
    assert_int_equal(get(address, side_stream()), 2);
}

GPU_TEST(an_event_is_ready_only_after_several_queries) {
    CUstream stream = side_stream();
    CUevent start = record(stream);
    set(block(0), 1, stream);
    CUevent end = record(stream);
    float milliseconds;
    fails(NOT_READY, cuEventQuery(start));
    fails(NOT_READY, cuEventQuery(end));
    fails(NOT_READY, cuEventElapsedTime(&milliseconds, start, end));
    for (int queries = 0; cuEventQuery(end) != CUDA_SUCCESS; queries++)
        assert_true(queries < 3);
    succeeds(cuEventElapsedTime(&milliseconds, start, end));
    succeeds(cuEventCreate(&end, CU_EVENT_DISABLE_TIMING));
    succeeds(cuEventQuery(end));
    succeeds(cuEventRecord(end, stream));
    fails(INVALID_HANDLE, cuEventElapsedTime(&milliseconds, start, end));
}

static void time_a_fill(void) {
    setenv("GRADD_SIM_SLOWDOWN", "1e6", 1);
    enter(0);
    CUevent start = record(NULL);
    zeroed_block();
    CUevent end = record(NULL);
    succeeds(cuCtxSynchronize());
    float milliseconds;
    succeeds(cuEventElapsedTime(&milliseconds, start, end));
    assert_true(milliseconds > 1e3); /* no host fills 2 MiB in a microsecond */
}

TEST(the_device_can_seem_slow) { IN_CHILD(time_a_fill()); }

/* ---- Kernels and controls ---- */

GPU_TEST(kernels_run_and_are_counted) {
    close(open_in_directory("launches", O_WRONLY | O_CREAT | O_TRUNC));
    const CUdeviceptr from = zeroed_block();
    const CUdeviceptr to = block(0);
    const uint32_t before = get(stage(to, from), NULL);
    assert_int_equal(get(stage(to, from), NULL), before);
    /* Each thread's share must come through the barrier and the shuffles. */
    for (unsigned thread = 0; thread < CUDA_BLOCK_THREADS; thread += 17) {
        const uint64_t offset = CUDA_RANGE_BLOCK_BYTES * (thread % 3) + thread * 16;
        set(from + offset, 7, NULL);
        assert_int_not_equal(get(stage(to, from), NULL), before);
        assert_int_equal(get(to + offset, NULL), 7);
        set(from + offset, 0, NULL);
    }
    char line[64];
    const int length = snprintf(line, sizeof line, "%d gradd_stage\n", getpid());
    char log[1024];
    assert_int_equal(gradd_sim_count("launches"), 18);
    assert_int_equal(read(open_in_directory("launches", O_RDONLY), log, sizeof log), 18 * length);
    assert_memory_equal(log, line, length);
}

GPU_TEST(modules_and_launches_are_checked) {
    CUmodule module;
    fails(INVALID_IMAGE, cuModuleLoadData(&module, "not a fatbin"));
    succeeds(cuModuleLoadData(&module, (uint64_t[2]){0xba55ed50}));
    CUfunction function;
    fails(NOT_FOUND, cuModuleGetFunction(&function, module, "gradd_update_none"));
    succeeds(cuModuleGetFunction(&function, module, "gradd_update_adamw"));
    fails(INVALID_VALUE, launch(function, 0, &(struct cuda_pass){0}));
    succeeds(cuModuleUnload(module));
    fails(INVALID_HANDLE, launch(function, 1, &(struct cuda_pass){0}));
}

static void fail_second_query(void) {
    setenv("GRADD_SIM_FAIL", "cuMemGetInfo 999 1", 1);
    enter(0);
    used_bytes();
    fails(UNKNOWN, cuMemGetInfo(&(size_t){0}, &(size_t){0}));
    used_bytes();
}

TEST(the_environment_can_order_a_failure) { IN_CHILD(fail_second_query()); }

static void order_failure(const char *text) {
    char name[32];
    (void)snprintf(name, sizeof name, "fail.%d", getpid());
    AUTO_CLOSE const int fd = open_in_directory(name, O_WRONLY | O_CREAT | O_EXCL);
    assert_true(dprintf(fd, "%s\n", text) > 0);
}

GPU_TEST(a_file_can_order_a_failure) {
    order_failure("cuCtxSynchronize 2 1");
    succeeds(cuCtxSynchronize());
    succeeds(cuStreamSynchronize(NULL));
    fails(OUT_OF_MEMORY, cuCtxSynchronize());
    succeeds(cuCtxSynchronize());
    order_failure("cuStreamSynchronize 719");
    fails(LAUNCH_FAILED, cuStreamSynchronize(NULL));
    succeeds(cuDevicePrimaryCtxRelease(0));
    fails(LAUNCH_FAILED, cuDevicePrimaryCtxRetain(&(CUcontext){0}, 0));
}

static void pose(void) {
    gradd_sim_pose();
    enter(0);
    uint32_t *tensor = host_memory();
    uint32_t *device = pointer(block(0));
    device[0] = 1;
    stage((uintptr_t)tensor, (uintptr_t)device);
    assert_int_equal(tensor[0], 1);
    CUstream stream = side_stream();
    set((uintptr_t)tensor, 2, stream);
    CUevent event = record(stream);
    set((uintptr_t)tensor, 3, stream);
    assert_int_equal(tensor[0], 1);
    succeeds(cuStreamWaitEvent(NULL, event, 0));
    assert_int_equal(tensor[0], 2);
    stage(unmapped(), (uintptr_t)tensor);
    expect_sticky(CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST(host_memory_can_pose_as_device_memory) { IN_CHILD(pose()); }

int main(int argc, char **argv) {
    if (argc > 1)
        return add_one_to_standard_input() != CUDA_SUCCESS;
    program = argv[0];
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(devices_can_be_hidden),
        cmocka_unit_test(the_machine_can_be_old),
        cmocka_unit_test(a_forked_child_gets_errors),
        cmocka_unit_test(a_context_is_current_to_one_thread),
        cmocka_unit_test(the_last_release_resets_a_context),
        cmocka_unit_test(handles_belong_to_their_context),
        cmocka_unit_test(memory_is_limited),
        cmocka_unit_test(fresh_memory_holds_garbage),
        cmocka_unit_test(mappings_follow_the_rules),
        cmocka_unit_test(a_killed_process_leaks_nothing),
        cmocka_unit_test(two_processes_share_a_block),
        cmocka_unit_test(only_an_allocation_can_be_imported),
        cmocka_unit_test(the_host_cannot_read_device_memory),
        cmocka_unit_test(a_bad_access_is_a_sticky_error),
        cmocka_unit_test(queued_work_needs_its_memory),
        cmocka_unit_test(pinning_follows_the_rules),
        cmocka_unit_test(only_pinned_copies_are_asynchronous),
        cmocka_unit_test(a_removed_wait_shows),
        cmocka_unit_test(a_seed_runs_work_early),
        cmocka_unit_test(synchronising_all_runs_the_consumer_first),
        cmocka_unit_test(only_blocking_streams_follow_the_null_stream),
        cmocka_unit_test(an_event_is_ready_only_after_several_queries),
        cmocka_unit_test(the_device_can_seem_slow),
        cmocka_unit_test(kernels_run_and_are_counted),
        cmocka_unit_test(modules_and_launches_are_checked),
        cmocka_unit_test(the_environment_can_order_a_failure),
        cmocka_unit_test(a_file_can_order_a_failure),
        cmocka_unit_test(host_memory_can_pose_as_device_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

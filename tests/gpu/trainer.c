#include "tests/gpu/trainer.h"

#include <sys/mman.h>

#include "tests/c/kernels/formats.h"
#include "tests/c/kernels/random.h"

#define STAGING_BYTES (4 * MIB)

const struct shape mixed_model[] = {
    {.elements = 2 * SEGMENT + 1},
    {1, GRADD_BFLOAT16, .group = 1},
    {.elements = 0},
    {4097, .dtype = GRADD_FLOAT16},
    {5001, GRADD_BFLOAT16, GRADD_FLOAT32, 1},
    {63, GRADD_FLOAT32, GRADD_BFLOAT16, 0},
    {300, GRADD_FLOAT16, GRADD_FLOAT32, 1},
    {SEGMENT + 4095, .dtype = GRADD_BFLOAT16},
    END_OF_MODEL,
};

const struct shape plain_model[] = {
    {.elements = UINT64_C(3) * SEGMENT},
    {.elements = SEGMENT},
    {.elements = UINT64_C(4) * SEGMENT},
    END_OF_MODEL,
};

static struct trainer *trainers;

static json_t *parse(const char *text) {
    json_t *object = json_loads(text ? text : "{}", 0, NULL);
    assert_non_null(object);
    return object;
}

static gradd_job *open_job(gradd_job_options options, const json_t *config) {
    char text[1024] = "";
    assert_true(json_dumpb(config, text, sizeof text, 0) < sizeof text);
    options.config = text;
    gradd_job *job;
    must(gradd_job_open(client, &options, &job, &error));
    return job;
}

static void open_jobs(struct trainer *trainer, const struct plan *plan, const char *rule) {
    static const char *const arranged[ARRANGEMENTS] = {
        [POOLED] = "{\"gpu_cpu_load_balance\": 1}",
        [SPLIT] = "{\"gpu_cpu_load_balance\": 0.5}",
        [RELEASED] = "{\"release_gradients\": true}",
    };
    json_auto_t *config = parse(plan->settings);
    trainer->twin = open_job((gradd_job_options){.rule = rule}, config);
    json_object_update_new(config, parse(plan->own_settings));
    json_t *gpu = parse(arranged[plan->arrangement]);
    json_object_set_new(gpu, "segment_elements", json_integer(SEGMENT));
    json_object_update_new(gpu, parse(plan->gpu));
    json_object_set_new(config, "gpu", gpu);
    const gradd_offload offload = plan->never_offload              ? GRADD_OFFLOAD_NEVER
                                  : plan->arrangement == OFFLOADED ? GRADD_OFFLOAD_ALWAYS
                                                                   : GRADD_OFFLOAD_AUTO;
    trainer->job = open_job((gradd_job_options){rule, plan->name, .offload = offload}, config);
    trainer->name = gradd_job_name(trainer->job);
    trainer->facts = gradd_job_gpu(trainer->job);
}

struct trainer *trainer_open(struct plan plan) {
    static uint64_t opened;
    ENTER(gpu, plan.device);
    struct trainer *trainer = calloc(1, sizeof *trainer);
    *trainer = (struct trainer){
        .device = plan.device,
        .stream = gpu_stream_create(gpu),
        .reader = gpu_stream_create(gpu),
        .random = ++opened,
        .staging =
            mmap(NULL, STAGING_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0),
        .next = trainers,
    };
    trainers = trainer;
    must(gpu_pin(gpu, trainer->staging, STAGING_BYTES, &error));
    const struct recipe *recipe = plan.recipe ? plan.recipe : &(struct recipe){.rule = "adamw"};
    open_jobs(trainer, &plan, recipe->rule);
    for (const struct setting *setting = recipe->settings; setting->name; setting++)
        for (uint32_t group = 0; group < 2; group++)
            trainer_set(trainer, group, setting->name, setting->value);
    trainer_set(trainer, 1, "lr", 0.03);
    return trainer;
}

struct trainer *trainer_start_with(struct plan plan, const struct shape *model) {
    struct trainer *trainer = trainer_open(plan);
    trainer_declare(trainer, model, true);
    return trainer;
}

struct trainer *trainer_start(struct plan plan) {
    struct trainer *trainer = trainer_start_with(plan, mixed_model);
    assert_int_equal(trainer->facts->pooled,
                     plan.arrangement != OFFLOADED && plan.arrangement != RELEASED);
    return trainer;
}

void trainer_free(struct trainer *trainer) {
    struct trainer **link = &trainers;
    while (*link != trainer)
        link = &(*link)->next;
    *link = trainer->next;
    gradd_job_free(trainer->job);
    gradd_job_free(trainer->twin);
    ENTER(gpu, trainer->device);
    gpu_stream_finish(gpu, trainer->stream);
    for (uint32_t i = 0; i < trainer->count; i++)
        gpu_block_free(gpu, &trainer->tensors[i].own);
    gpu_unpin(gpu, trainer->staging);
    munmap(trainer->staging, STAGING_BYTES);
    gpu_stream_destroy(gpu, trainer->stream);
    gpu_stream_destroy(gpu, trainer->reader);
    free(trainer);
}

void trainers_free(void) {
    while (trainers)
        trainer_free(trainers);
}

void trainer_finish(struct trainer *trainer) {
    trainer_check(trainer);
    trainer_check_state(trainer);
    must(gradd_job_close(trainer->job, &error));
    must(gradd_job_close(trainer->twin, &error));
    trainer_free(trainer);
}

pid_t trainer_runner(const struct trainer *trainer) {
    const pid_t pid = (pid_t)job_number(trainer->name, "runner_pid");
    assert_true(pid > 0);
    return pid;
}

double trainer_share(const struct trainer *trainer) {
    return job_number(trainer->name, "gpu_share");
}

void trainer_set(struct trainer *trainer, uint32_t group, const char *name, double value) {
    must(gradd_job_set(trainer->job, group, name, value, &error));
    must(gradd_job_set(trainer->twin, group, name, value, &error));
}

gradd_buffer buffer_of(const gradd_job *job, uint32_t tensor, const char *name) {
    gradd_buffer buffer;
    must(gradd_job_buffer(job, tensor, name, &buffer, &error));
    return buffer;
}

/* ---- Declarations ---- */

static uint32_t describe(const struct shape *model, gradd_tensor out[MOST_TENSORS]) {
    uint32_t count = 0;
    for (; model->elements != UINT64_MAX; model++)
        out[count++] = (gradd_tensor){
            .shape = &model->elements,
            .dimensions = 1,
            .group = model->group,
            .dtype = model->dtype ? model->dtype : GRADD_FLOAT32,
            .gradient_dtype = model->gradient_dtype,
        };
    return count;
}

gradd_code trainer_ask(struct trainer *trainer, const struct shape *model, bool on_gpu) {
    gradd_tensor tensors[MOST_TENSORS];
    const uint32_t count = describe(model, tensors);
    assert_true(trainer->count + count <= MOST_TENSORS);
    return on_gpu ? gradd_job_declare_on_gpu(trainer->job, trainer->device, tensors, count, &error)
                  : gradd_job_declare(trainer->job, tensors, count, &error);
}

static enum dtype dtype_of(gradd_buffer buffer) {
    return buffer.dtype == GRADD_FLOAT32    ? DTYPE_F32
           : buffer.dtype == GRADD_BFLOAT16 ? DTYPE_BF16
                                            : DTYPE_F16;
}

static uint64_t elements_of(gradd_buffer buffer) {
    return buffer.size / dtype_size(dtype_of(buffer));
}

/* The trainer's own buffers lie side by side, aligned to no more than their elements. */
static char *find_place(const struct trainer *trainer, uint32_t tensor, const char *name,
                        char **next) {
    const gradd_buffer buffer = buffer_of(trainer->job, tensor, name);
    assert_int_equal(buffer.data != NULL, !trainer->facts->pooled && strcmp(name, "weights") == 0);
    assert_int_equal(buffer.device_data != NULL, trainer->facts->pooled);
    if (trainer->facts->pooled)
        return buffer.device_data;
    char *place = *next + -(uintptr_t)*next % dtype_size(dtype_of(buffer));
    *next = place + buffer.size;
    return place;
}

static void find_places(struct trainer *trainer, uint32_t first) {
    uint64_t size = 0;
    for (uint32_t i = first; i < trainer->count; i++)
        size += 8 * (elements_of(buffer_of(trainer->twin, i, "weights")) + 1);
    ENTER(gpu, trainer->device);
    if (!trainer->facts->pooled)
        must(gpu_block_create(gpu, size, &trainer->tensors[first].own, NULL, &error));
    char *next = trainer->tensors[first].own.base;
    for (uint32_t i = first; i < trainer->count; i++) {
        trainer->tensors[i].on_gpu = true;
        trainer->tensors[i].weights = find_place(trainer, i, "weights", &next);
        trainer->tensors[i].gradient = find_place(trainer, i, "gradient", &next);
    }
}

void trainer_adopt(struct trainer *trainer, const struct shape *model, bool on_gpu) {
    gradd_tensor tensors[MOST_TENSORS] = {0};
    const uint32_t count = describe(model, tensors);
    must(gradd_job_declare(trainer->twin, tensors, count, &error));
    const uint32_t first = trainer->count;
    trainer->count += count;
    if (on_gpu && count)
        find_places(trainer, first);
    for (uint32_t i = first; i < trainer->count; i++)
        trainer_randomise(trainer, i, "weights");
}

void trainer_declare(struct trainer *trainer, const struct shape *model, bool on_gpu) {
    must(trainer_ask(trainer, model, on_gpu));
    trainer_adopt(trainer, model, on_gpu);
}

/* ---- Weights and gradients ---- */

/* Pinned bytes that no queued copy still reads. */
static void *reserve(struct trainer *trainer, uint64_t size) {
    if (trainer->staged + size > STAGING_BYTES) {
        ENTER(gpu, trainer->device);
        gpu_stream_finish(gpu, trainer->stream);
        trainer->staged = 0;
    }
    assert_true(size <= STAGING_BYTES);
    char *staged = trainer->staging + trainer->staged;
    trainer->staged += round_up(size, sizeof(float));
    return staged;
}

static void upload(const struct trainer *trainer, char *device, const void *staged, uint64_t size) {
    ENTER(gpu, trainer->device);
    gpu_upload(gpu, trainer->stream, device, staged, size);
}

/* Gives the job what the twin has. */
static void copy_over(struct trainer *trainer, uint32_t tensor, const char *name) {
    const struct held *held = &trainer->tensors[tensor];
    const gradd_buffer from = buffer_of(trainer->twin, tensor, name);
    if (held->on_gpu)
        upload(trainer, strcmp(name, "weights") == 0 ? held->weights : held->gradient,
               memcpy(reserve(trainer, from.size), from.data, from.size), from.size);
    else
        memcpy(buffer_of(trainer->job, tensor, name).data, from.data, from.size);
}

void trainer_randomise(struct trainer *trainer, uint32_t tensor, const char *name) {
    const gradd_buffer buffer = buffer_of(trainer->twin, tensor, name);
    random_fill(&trainer->random, MIX_ORDINARY, dtype_of(buffer), buffer.data, elements_of(buffer));
    copy_over(trainer, tensor, name);
}

void trainer_poke(struct trainer *trainer, uint32_t tensor, const char *name, uint64_t element,
                  float value) {
    const gradd_buffer buffer = buffer_of(trainer->twin, tensor, name);
    if (element < elements_of(buffer))
        element_set(dtype_of(buffer), buffer.data, element, value);
    copy_over(trainer, tensor, name);
}

static void offer(struct trainer *trainer, uint32_t tensor, bool add) {
    char *gradient = trainer->tensors[tensor].gradient;
    must(gradd_job_offer(trainer->job, tensor, gradient, add, trainer->stream, &error));
    const uint64_t size = buffer_of(trainer->twin, tensor, "gradient").size;
    if (trainer->facts->release_gradients)
        upload(trainer, gradient, memset(reserve(trainer, size), 0xff, size), size);
}

void trainer_offer(struct trainer *trainer, uint32_t tensor) {
    if (trainer->tensors[tensor].on_gpu)
        offer(trainer, tensor, false);
}

/* element_set() rounds bfloat16's ties away from zero, and PyTorch rounds them to even. */
static void store_sum(enum dtype dtype, void *array, uint64_t i, float sum) {
    const uint32_t bits = float_bits(sum);
    const bool rounds_down = dtype == DTYPE_BF16 && (bits & 0x1ffff) == 0x8000;
    element_set(dtype, array, i, rounds_down ? bits_float(bits - 0x8000) : sum);
}

void trainer_add(struct trainer *trainer, uint32_t tensor) {
    const gradd_buffer sum = buffer_of(trainer->twin, tensor, "gradient");
    const enum dtype dtype = dtype_of(sum);
    void *term = reserve(trainer, sum.size);
    random_fill(&trainer->random, MIX_ORDINARY, dtype, term, elements_of(sum));
    for (uint64_t i = 0; i < elements_of(sum); i++)
        store_sum(dtype, sum.data, i,
                  element_get(dtype, sum.data, i) + element_get(dtype, term, i));
    upload(trainer, trainer->tensors[tensor].gradient, term, sum.size);
    offer(trainer, tensor, true);
}

void trainer_backward(struct trainer *trainer) {
    for (uint32_t i = trainer->count; i-- > 0;) {
        trainer_randomise(trainer, i, "gradient");
        trainer_offer(trainer, i);
    }
}

/* ---- Steps ---- */

gradd_code trainer_step(struct trainer *trainer, gradd_step step) {
    for (uint32_t i = 0; i < trainer->count && !trainer->facts->pooled; i++) {
        const struct held *held = &trainer->tensors[i];
        if (held->on_gpu)
            TRY(gradd_job_bind(trainer->job, i, held->weights,
                               trainer->facts->release_gradients ? NULL : held->gradient, &error));
    }
    step.stream = trainer->stream;
    TRY(gradd_job_step(trainer->job, &step, &error));
    must(gradd_job_step(trainer->twin, &step, &error));
    return GRADD_OK;
}

void trainer_train(struct trainer *trainer, unsigned steps, gradd_step step) {
    for (unsigned i = 0; i < steps; i++) {
        trainer_backward(trainer);
        must(trainer_step(trainer, step));
        trainer_check(trainer);
    }
}

static bool is_same(const void *found, gradd_buffer expected, uint32_t tensor, const char *name) {
    if (memcmp(found, expected.data, expected.size) == 0)
        return true;
    uint64_t i = 0;
    while (((const char *)found)[i] == ((const char *)expected.data)[i])
        i++;
    print_message("the %s of tensor %u differs from byte %zu of %zu\n", name, tensor, (size_t)i,
                  (size_t)expected.size);
    return false;
}

/* On a stream that has waited for nothing. */
static const void *read_weights(struct trainer *trainer, uint32_t tensor, uint64_t size) {
    if (!trainer->tensors[tensor].on_gpu)
        return buffer_of(trainer->job, tensor, "weights").data;
    void *copy = reserve(trainer, size);
    ENTER(gpu, trainer->device);
    gpu_download(gpu, trainer->reader, copy, trainer->tensors[tensor].weights, size);
    gpu_stream_finish(gpu, trainer->reader);
    must(gpu_check(gpu, &error));
    return copy;
}

bool trainer_has_same_weights(struct trainer *trainer) {
    for (uint32_t i = 0; i < trainer->count; i++) {
        const gradd_buffer expected = buffer_of(trainer->twin, i, "weights");
        if (!is_same(read_weights(trainer, i, expected.size), expected, i, "weights"))
            return false;
    }
    return true;
}

void trainer_check(struct trainer *trainer) {
    assert_true(trainer_has_same_weights(trainer));
    assert_memory_equal(gradd_job_progress(trainer->job), gradd_job_progress(trainer->twin),
                        sizeof(gradd_progress));
}

void trainer_check_state(struct trainer *trainer) {
    static const char *const names[] = {
        "step", "exp_avg", "exp_avg_sq",       "max_exp_avg_sq", "momentum_buffer",
        "sum",  "master",  "master_remainder", "accumulator",    "accumulated",
    };
    must(gradd_job_fetch_state(trainer->job, &error));
    for (uint32_t i = 0; i < trainer->count; i++) {
        for (const char *const *name = names; name < names + COUNT_OF(names); name++) {
            gradd_buffer expected;
            if (gradd_job_buffer(trainer->twin, i, *name, &expected, NULL) == GRADD_OK)
                assert_true(is_same(buffer_of(trainer->job, i, *name).data, expected, i, *name));
        }
    }
}

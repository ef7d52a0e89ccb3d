/* GPUs that cannot be used, settings that cannot be honoured, and calls that are wrong. */
#include <fcntl.h>
#include <limits.h>

#include "tests/gpu/trainer.h"

#define ON_GPU "\"acceleration\": \"gpu\""

static const gradd_step plain;
static const gradd_tensor scalar = {.dtype = GRADD_FLOAT32};

static gradd_code open_with(const char *gpu, gradd_offload offload, gradd_job **out) {
    char config[256];
    (void)snprintf(config, sizeof config, "{\"gpu\": {%s}}", gpu);
    return gradd_job_open(client, &(gradd_job_options){"sgd", .config = config, .offload = offload},
                          out, &error);
}

/* ---- No GPU to use ---- */

/* The daemon and the trainer both have this problem. */
static void check_runs_on_the_cpu(const char *problem) {
    node_start((struct node){0});
    assert_contains(json_string_value(status_fact("gpu_problem")), problem);
    assert_int_equal(json_array_size(status_fact("levels")), 1);
    gradd_job *job;
    assert_fails(open_with(ON_GPU, 0, &job), GRADD_UNIMPLEMENTED, problem);
    must(open_with("", 0, &job));
    assert_fails(gradd_job_declare_on_gpu(job, 0, &scalar, 1, &error), GRADD_UNIMPLEMENTED,
                 problem);
    must(gradd_job_declare(job, &scalar, 1, &error));
    *(float *)buffer_of(job, 0, "gradient").data = 1;
    must(gradd_job_step(job, NULL, &error));
    assert_true(*(float *)buffer_of(job, 0, "weights").data < 0);
    gradd_job_free(job);
}

/* An empty file hides whichever driver there is. */
TEST(without_a_driver) {
    if (is_child()) {
        check_runs_on_the_cpu("no NVIDIA driver");
        return;
    }
    assert_int_equal(close(creat(node_path("libcuda.so.1"), 0600)), 0);
    const char *usual = getenv("LD_LIBRARY_PATH");
    char variable[2 * PATH_MAX];
    (void)snprintf(variable, sizeof variable, "LD_LIBRARY_PATH=%s%s%s", node_path(""),
                   usual ? ":" : "", usual ? usual : "");
    run_child(variable);
}

TEST(with_an_old_driver) {
    needs_simulator();
    if (is_child())
        check_runs_on_the_cpu("driver is for CUDA 11.8");
    else
        run_child("GRADD_SIM_DRIVER_VERSION=11080");
}

TEST(with_an_old_gpu) {
    needs_simulator();
    if (is_child())
        check_runs_on_the_cpu("compute capability 7");
    else
        run_child("GRADD_SIM_MAJOR=7");
}

static void check_offloads(const char *reason) {
    struct trainer *trainer =
        trainer_start_with((struct plan){.arrangement = AUTOMATIC}, plain_model);
    assert_false(trainer->facts->pooled);
    assert_contains(job_text(trainer->name, "offload_reason"), reason);
    trainer_train(trainer, 2, plain);
    trainer_finish(trainer);

    trainer = trainer_open((struct plan){AUTOMATIC, .never_offload = true});
    assert_fails(trainer_ask(trainer, plain_model, true), GRADD_FAILED_PRECONDITION, reason);
}

TEST(a_daemon_without_gpus_offloads) {
    node_start((struct node){.variable = "CUDA_VISIBLE_DEVICES="});
    check_offloads("CUDA_ERROR_NO_DEVICE");
    gradd_job *job;
    assert_fails(open_with(ON_GPU, 0, &job), GRADD_UNIMPLEMENTED, "CUDA_ERROR_NO_DEVICE");
}

TEST(a_daemon_that_sees_another_gpu_offloads) {
    char variable[128];
    (void)snprintf(variable, sizeof variable, "CUDA_VISIBLE_DEVICES=%s",
                   gpu_info(node_gpu(1))->uuid);
    node_start((struct node){.variable = variable});
    check_offloads("does not see that GPU");
    struct trainer *trainer = trainer_open((struct plan){AUTOMATIC, .gpu = "{" ON_GPU "}"});
    assert_fails(trainer_ask(trainer, plain_model, true), GRADD_FAILED_PRECONDITION,
                 "does not see that GPU");

    trainer = trainer_start((struct plan){POOLED, .device = 1}); /* its runner's device 0 */
    trainer_train(trainer, 1, plain);
    trainer_finish(trainer);
}

TEST(a_runner_that_cannot_open_the_gpu_offloads) {
    needs_simulator();
    node_start((struct node){.variable = "GRADD_SIM_FAIL=cuModuleLoadData 209"});
    check_offloads("cuModuleLoadData");
}

/* ---- Settings ---- */

TEST(settings_that_contradict_each_other) {
    static const struct {
        const char *gpu;
        gradd_offload offload;
    } cases[] = {
        {ON_GPU, GRADD_OFFLOAD_ALWAYS},
        {ON_GPU ", \"release_gradients\": true", 0},
        {ON_GPU ", \"gpu_cpu_load_balance\": 0", 0},
        {"\"acceleration\": \"cpu\", \"gpu_cpu_load_balance\": 0.5", 0},
        {"\"gpu_cpu_load_balance\": 1", GRADD_OFFLOAD_ALWAYS},
        {"\"acceleration\": \"cpu\"", GRADD_OFFLOAD_NEVER},
        {"\"release_gradients\": true", GRADD_OFFLOAD_NEVER},
        {"\"gpu_cpu_load_balance\": 0", GRADD_OFFLOAD_NEVER},
        {"\"gpu_cpu_load_balance\": 0.5", GRADD_OFFLOAD_NEVER},
    };
    node_start((struct node){0});
    gradd_job *job;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_fails(open_with(cases[i].gpu, cases[i].offload, &job), GRADD_INVALID_ARGUMENT,
                     "leave one out");
    assert_fails(open_with("", 3, &job), GRADD_INVALID_ARGUMENT, "offload");
    assert_fails(open_with("\"stream_count\": 17", 0, &job), GRADD_INVALID_ARGUMENT,
                 "stream_count");
    assert_fails(open_with("\"gpu_cpu_load_balance\": 1.5", 0, &job), GRADD_INVALID_ARGUMENT,
                 "gpu_cpu_load_balance");
}

TEST(settings_that_keep_the_update_on_the_cpu) {
    static const char *const cases[][2] = {
        {"{\"acceleration\": \"cpu\"}", "gpu.acceleration"},
        {"{\"gpu_cpu_load_balance\": 0}", "gpu.gpu_cpu_load_balance"},
    };
    node_start((struct node){0});
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct trainer *trainer =
            trainer_start_with((struct plan){AUTOMATIC, .gpu = cases[i][0]}, plain_model);
        assert_false(trainer->facts->pooled);
        assert_contains(job_text(trainer->name, "offload_reason"), cases[i][1]);
        trainer_train(trainer, 1, plain);
    }
}

TEST(acceleration_needs_a_tensor_on_the_gpu) {
    node_start((struct node){0});
    struct trainer *trainer = trainer_open((struct plan){AUTOMATIC, .gpu = "{" ON_GPU "}"});
    trainer_declare(trainer, plain_model, false);
    assert_fails(trainer_step(trainer, plain), GRADD_FAILED_PRECONDITION, "no tensor on a GPU");
    trainer_declare(trainer, plain_model, true);
    trainer_train(trainer, 1, plain);
}

/* ---- Calls ---- */

TEST(wrong_declarations) {
    node_start((struct node){0});
    gradd_job *job;
    must(gradd_job_open(client, &(gradd_job_options){"sgd", .stream = true}, &job, &error));
    assert_fails(gradd_job_declare_on_gpu(job, 0, &scalar, 1, &error), GRADD_INVALID_ARGUMENT,
                 "must share memory");
    gradd_job_free(job);

    struct trainer *trainer = trainer_open((struct plan){.arrangement = POOLED});
    job = trainer->job;
    assert_fails(gradd_job_bind(job, 0, NULL, NULL, &error), GRADD_INVALID_ARGUMENT, "no tensor 0");
    assert_fails(gradd_job_offer(job, 0, NULL, false, NULL, &error), GRADD_INVALID_ARGUMENT,
                 "no tensor 0");
    must(gradd_job_fetch_state(job, &error));
    assert_fails(gradd_job_declare_on_gpu(job, -1, &scalar, 1, &error), GRADD_UNIMPLEMENTED,
                 "no GPU -1");
    assert_fails(gradd_job_declare_on_gpu(job, 99, &scalar, 1, &error), GRADD_UNIMPLEMENTED,
                 "no GPU 99");
    assert_fails(gradd_job_declare_on_gpu(job, 0, &(gradd_tensor){0}, 1, &error),
                 GRADD_INVALID_ARGUMENT, "dtype");
    const uint64_t huge = UINT64_C(1) << 32;
    assert_fails(gradd_job_declare_on_gpu(
                     job, 0, &(gradd_tensor){"", &huge, 1, .dtype = GRADD_FLOAT32}, 1, &error),
                 GRADD_RESOURCE_EXHAUSTED, "raise gpu.segment_elements");
    trainer_declare(trainer, plain_model, true);
    assert_fails(gradd_job_declare_on_gpu(job, 1, &scalar, 1, &error), GRADD_UNIMPLEMENTED,
                 "a job has one GPU");
    trainer_train(trainer, 1, plain);
    trainer_finish(trainer);
}

TEST(a_refused_declaration_does_not_choose_the_gpu) {
    node_gpu(1);
    node_start((struct node){0});
    struct trainer *trainer = trainer_open((struct plan){POOLED, .device = 1});
    assert_fails(gradd_job_declare_on_gpu(trainer->job, 0, &(gradd_tensor){0}, 1, &error),
                 GRADD_INVALID_ARGUMENT, "dtype");
    trainer_declare(trainer, plain_model, true);
    trainer_train(trainer, 1, plain);
}

TEST(wrong_calls_on_a_pooled_job) {
    static float copy[SEGMENT];
    node_start((struct node){0});
    struct trainer *trainer = trainer_start_with((struct plan){.arrangement = SPLIT}, plain_model);
    gradd_job *job = trainer->job;
    trainer_train(trainer, 1, plain);
    gradd_buffer buffer;
    assert_fails(gradd_job_bind(job, 0, NULL, NULL, &error), GRADD_FAILED_PRECONDITION,
                 "device_data");
    assert_fails(gradd_job_buffer(job, 1, "exp_avg", &buffer, &error), GRADD_FAILED_PRECONDITION,
                 "gradd_job_fetch_state");
    assert_fails(gradd_job_read(job, 1, "exp_avg", copy, sizeof copy, &error),
                 GRADD_FAILED_PRECONDITION, "fetch it first");
    assert_fails(gradd_job_write(job, 1, "weights", copy, sizeof copy, &error),
                 GRADD_FAILED_PRECONDITION, "copy them with CUDA");
    assert_true(*(double *)buffer_of(job, 1, "step").data == 1);
    assert_fails(trainer_step(trainer, (gradd_step){(uint32_t[]){3}, .ready_count = 1}),
                 GRADD_INVALID_ARGUMENT, "no tensor 3");
    trainer_train(trainer, 1, plain);
    trainer_finish(trainer);
}

TEST(wrong_calls_on_an_offloaded_job) {
    node_start((struct node){0});
    struct trainer *trainer =
        trainer_start_with((struct plan){.arrangement = OFFLOADED}, plain_model);
    trainer_declare(trainer, plain_model, false);
    gradd_job *job = trainer->job;
    char *weights = trainer->tensors[0].weights;
    char *gradient = trainer->tensors[0].gradient;
    assert_fails(gradd_job_step(job, NULL, &error), GRADD_FAILED_PRECONDITION, "its weights are");
    assert_fails(gradd_job_bind(job, 3, weights, gradient, &error), GRADD_INVALID_ARGUMENT,
                 "no tensor 3 on a GPU");
    assert_fails(gradd_job_bind(job, 0, weights + 2, gradient, &error), GRADD_INVALID_ARGUMENT,
                 "aligned");
    assert_fails(gradd_job_offer(job, 0, gradient + 2, false, NULL, &error), GRADD_INVALID_ARGUMENT,
                 "aligned");
    assert_fails(gradd_job_offer(job, 0, NULL, false, NULL, &error), GRADD_INVALID_ARGUMENT,
                 "null");
    assert_fails(gradd_job_offer(job, 0, gradient, true, NULL, &error), GRADD_FAILED_PRECONDITION,
                 "gpu.release_gradients");
    trainer_train(trainer, 1, plain);
    assert_fails(gradd_job_step(job, NULL, &error), GRADD_FAILED_PRECONDITION, "its gradient is");
    const uint64_t early = trainer->facts->gradients_sent_early;
    trainer_train(trainer, 1, plain); /* refused offers were not taken for backward passes */
    assert_int_equal(trainer->facts->gradients_sent_early - early, PLAIN_BYTES);
    trainer_finish(trainer);
}

TEST(a_refused_step_keeps_its_gradients) {
    node_start((struct node){0});
    for (enum arrangement arrangement = SPLIT; arrangement <= RELEASED; arrangement++) {
        struct trainer *trainer = trainer_start((struct plan){.arrangement = arrangement});
        trainer_train(trainer, 1, plain);
        trainer_backward(trainer);
        trainer_set(trainer, 0, "lr", -1);
        assert_fails(trainer_step(trainer, plain), GRADD_INVALID_ARGUMENT, "lr must be");
        trainer_set(trainer, 0, "lr", 0.1);
        must(gradd_job_step(trainer->job, &(gradd_step){.stream = trainer->stream}, &error));
        must(gradd_job_step(trainer->twin, NULL, &error));
        trainer_finish(trainer);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        NODE_TEST(without_a_driver),
        NODE_TEST(with_an_old_driver),
        NODE_TEST(with_an_old_gpu),
        NODE_TEST(a_daemon_without_gpus_offloads),
        NODE_TEST(a_daemon_that_sees_another_gpu_offloads),
        NODE_TEST(a_runner_that_cannot_open_the_gpu_offloads),
        NODE_TEST(settings_that_contradict_each_other),
        NODE_TEST(settings_that_keep_the_update_on_the_cpu),
        NODE_TEST(acceleration_needs_a_tensor_on_the_gpu),
        NODE_TEST(wrong_declarations),
        NODE_TEST(a_refused_declaration_does_not_choose_the_gpu),
        NODE_TEST(wrong_calls_on_a_pooled_job),
        NODE_TEST(wrong_calls_on_an_offloaded_job),
        NODE_TEST(a_refused_step_keeps_its_gradients),
    };
    return node_main(argc, argv, tests, COUNT_OF(tests));
}

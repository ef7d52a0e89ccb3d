/* A failed CUDA call ends its own job, with the driver's message, and no other. */
#include "tests/gpu/trainer.h"

static const gradd_step plain;

/* A job that makes every kind of call in both processes, and none but through libgradd. */
static gradd_code use_everything(gradd_job *job) {
    static const uint64_t elements = UINT64_C(2) * 4096;
    const gradd_tensor tensor = {.shape = &elements, .dimensions = 1, .dtype = GRADD_FLOAT32};
    TRY(gradd_job_declare_on_gpu(job, 0, &tensor, 1, &error));
    if (!gradd_job_gpu(job)->pooled)
        return GRADD_OK;
    TRY(gradd_job_step(job, &(gradd_step){.max_grad_norm = 1}, &error));
    TRY(gradd_job_offer(job, 0, buffer_of(job, 0, "gradient").device_data, false, NULL, &error));
    TRY(gradd_job_set(job, 0, "amsgrad", 1, &error));
    TRY(gradd_job_step(job, NULL, &error));
    TRY(gradd_job_fetch_state(job, &error));
    return gradd_job_step(job, NULL, &error);
}

/* Before the job has anything on the GPU, it can still do without. */
static void check_outcome(gradd_job *job, gradd_code code, const char *call) {
    if (code == GRADD_OK) {
        assert_false(gradd_job_gpu(job)->pooled);
        assert_true(*job_text(gradd_job_name(job), "offload_reason"));
        return;
    }
    assert_contains(error.message, call);
    assert_contains(error.message, "CUDA_ERROR_INVALID_VALUE");
    if (code == GRADD_UNIMPLEMENTED)
        return;
    check_code(code, GRADD_ABORTED, __FILE__, __LINE__);
    assert_fails(gradd_job_step(job, NULL, &error), GRADD_ABORTED, call);
    gradd_buffer buffer;
    (void)gradd_job_buffer(job, 0, "weights", &buffer, NULL);
}

/* Returns whether the process made that many such calls. */
static bool fail_one(bool in_runner, const char *call, unsigned good) {
    const gradd_job_options options = {
        "adamw", .config = "{\"gpu\": {\"segment_elements\": 4096, \"gpu_cpu_load_balance\": 0.5, "
                           "\"stream_count\": 1}}"};
    gradd_job *job;
    must(gradd_job_open(client, &options, &job, &error));
    const pid_t pid = in_runner ? (pid_t)job_number(gradd_job_name(job), "runner_pid") : getpid();
    print_message("%s after %u\n", call, good);
    sim_fail(pid, call, INVALID_VALUE, good);
    const gradd_code code = use_everything(job);
    const bool failed = sim_has_failed(pid);
    if (!failed)
        must(code);
    else if (!in_runner && strcmp(call, "cuMemSetAccess") == 0 && (good == 2 || good == 4))
        must(code); /* these two offer the pool to the other GPU, which may refuse */
    else if (code != GRADD_FAILED_PRECONDITION)
        check_outcome(job, code, call);
    else /* the job's share keeps it from being offloaded */
        assert_contains(error.message, "must update on");
    must(gradd_job_close(job, &error));
    gradd_job_free(job);
    return failed;
}

/* Each call fails once, at the turn given. With $GRADD_TEST_EVERY_TURN, which takes a minute, it
 * fails at each. Calls that only free are left out: nothing can be done about those. */
struct failure {
    const char *call;
    unsigned good;
};

static void fail_each(bool in_runner, const struct failure *failures, size_t count) {
    needs_simulator();
    node_start((struct node){0});
    struct trainer *bystander = trainer_start((struct plan){.arrangement = SPLIT});
    trainer_train(bystander, 2, plain);
    const uint64_t before = free_bytes();
    const uint64_t pinned = sim_count("pinned_bytes");
    for (const struct failure *failure = failures; failure < failures + count; failure++) {
        assert_true(fail_one(in_runner, failure->call, failure->good));
        for (unsigned good = 0; getenv("GRADD_TEST_EVERY_TURN"); good++)
            if (!fail_one(in_runner, failure->call, good))
                break;
        trainer_train(bystander, 1, plain);
        assert_int_equal(level_number(0, "used_bytes"), job_bytes(bystander->name, 0));
        assert_int_equal(free_bytes(), before);
        assert_int_equal(sim_count("pinned_bytes"), pinned);
    }
    trainer_finish(bystander);
}

TEST(each_call_fails_in_the_runner) {
    static const struct failure failures[] = {
        {"cuInit", 0},
        {"cuDeviceGetUuid", 0},
        {"cuDevicePrimaryCtxRetain", 0},
        {"cuModuleLoadData", 0},
        {"cuStreamCreate", 0},
        {"cuEventCreate", 1},
        {"cuMemImportFromShareableHandle", 0},
        {"cuMemGetAllocationPropertiesFromHandle", 0},
        {"cuMemHostRegister", 0},
        {"cuMemExportToShareableHandle", 1},
        {"cuMemCreate", 3},
        {"cuMemAddressReserve", 2},
        {"cuMemMap", 4},
        {"cuMemSetAccess", 5},
        {"cuMemGetInfo", 2},
        {"cuMemsetD32Async", 2},
        {"cuMemcpyHtoDAsync", 0},
        {"cuMemcpyDtoHAsync", 1},
        {"cuMemcpyDtoDAsync", 1},
        {"cuModuleGetFunction", 1},
        {"cuLaunchKernel", 1},
        {"cuEventRecord", 1},
        {"cuEventElapsedTime", 0},
        {"cuStreamSynchronize", 4},
    };
    fail_each(true, failures, COUNT_OF(failures));
}

TEST(each_call_fails_in_the_trainer) {
    static const struct failure failures[] = {
        {"cuDeviceGetAttribute", 0},
        {"cuDevicePrimaryCtxRetain", 0},
        {"cuModuleLoadData", 0},
        {"cuMemExportToShareableHandle", 0},
        {"cuStreamCreate", 0},
        {"cuEventCreate", 34},
        {"cuMemImportFromShareableHandle", 1},
        {"cuMemCreate", 2},
        {"cuMemAddressReserve", 1},
        {"cuMemMap", 3},
        {"cuMemSetAccess", 2},
        {"cuMemSetAccess", 3},
        {"cuMemHostRegister", 2},
        {"cuMemsetD32Async", 0},
        {"cuMemcpyHtoDAsync", 1},
        {"cuMemcpyDtoHAsync", 2},
        {"cuModuleGetFunction", 1},
        {"cuLaunchKernel", 1},
        {"cuEventRecord", 1},
        {"cuEventQuery", 0},
        {"cuStreamWaitEvent", 1},
        {"cuStreamSynchronize", 1},
    };
    fail_each(false, failures, COUNT_OF(failures));
}

TEST(a_fault_that_poisons_the_runner_is_shown_to_the_operator) {
    needs_simulator();
    node_start((struct node){0});
    struct trainer *bystander = trainer_start((struct plan){.arrangement = POOLED});
    trainer_train(bystander, 1, plain);
    const uint64_t before = free_bytes();
    struct trainer *trainer = trainer_start((struct plan){SPLIT, .name = "named"});
    trainer_train(trainer, 1, plain);
    sim_fail(trainer_runner(trainer), "cuLaunchKernel", ILLEGAL_ADDRESS, 0);
    assert_fails(trainer_step(trainer, plain), GRADD_ABORTED, "CUDA_ERROR_ILLEGAL_ADDRESS");
    assert_string_equal(job_text("named", "state"), "failed");
    assert_contains(job_text("named", "failure"), "CUDA_ERROR_ILLEGAL_ADDRESS");
    trainer_free(trainer);
    assert_soon(job_bytes("named", 0) == 0);
    assert_int_equal(free_bytes(), before);
    trainer_train(bystander, 1, plain);
    trainer_finish(bystander);
}

/* Neither a skipped step nor a move has a result to wait for. */
TEST(a_request_reports_the_failure_of_work_that_it_queued) {
    needs_simulator();
    node_start((struct node){0});
    for (int moving = 0; moving < 2; moving++) {
        struct trainer *trainer = trainer_start((struct plan){.arrangement = POOLED});
        trainer_train(trainer, 1, plain);
        must(gradd_job_reloaded(trainer->job, 7, &error));
        sim_fail(trainer_runner(trainer), "cuStreamSynchronize", ILLEGAL_ADDRESS, 0);
        assert_fails(moving ? gradd_job_fetch_state(trainer->job, &error)
                            : trainer_step(trainer, (gradd_step){.overflow = true}),
                     GRADD_ABORTED, "CUDA_ERROR_ILLEGAL_ADDRESS");
    }
}

TEST(a_fault_that_poisons_the_trainer_leaks_nothing) {
    needs_simulator();
    if (!is_child()) {
        run_child(NULL);
        return;
    }
    node_start((struct node){0});
    struct trainer *trainer = trainer_start((struct plan){.arrangement = SPLIT});
    trainer_train(trainer, 2, plain);
    trainer_backward(trainer);
    sim_fail(getpid(), "cuEventQuery", ILLEGAL_ADDRESS, 1);
    assert_fails(trainer_step(trainer, plain), GRADD_ABORTED, "CUDA_ERROR_ILLEGAL_ADDRESS");
    trainer_free(trainer);
    assert_int_equal(sim_count("pinned_bytes"), 0);
    assert_soon(level_number(0, "used_bytes") == 0);
}

/* Some of its segments have arrived by then, and an unnamed job would have begun on them. */
TEST(a_named_job_does_not_begin_a_step_whose_gradients_fail_to_arrive) {
    static const struct shape model[] = {{.elements = UINT64_C(130) * 4096}, END_OF_MODEL};
    needs_simulator();
    node_start((struct node){0});
    struct trainer *trainer = trainer_start_with(
        (struct plan){OFFLOADED, .name = "named", .gpu = "{\"segment_elements\": 4096}"}, model);
    trainer_train(trainer, 1, plain);
    sim_fail(getpid(), "cuMemcpyDtoHAsync", INVALID_VALUE, 125);
    assert_fails(trainer_step(trainer, plain), GRADD_ABORTED, "cuMemcpyDtoHAsync");
    assert_string_equal(job_text("named", "failure"), "");
    assert_true(job_number("named", "completed_steps") == 1);
    assert_true(trainer_has_same_weights(trainer));
    const gradd_buffer expected = buffer_of(trainer->twin, 0, "exp_avg");
    assert_memory_equal(buffer_of(trainer->job, 0, "exp_avg").data, expected.data, expected.size);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        NODE_TEST(each_call_fails_in_the_runner),
        NODE_TEST(each_call_fails_in_the_trainer),
        NODE_TEST(a_fault_that_poisons_the_runner_is_shown_to_the_operator),
        NODE_TEST(a_request_reports_the_failure_of_work_that_it_queued),
        NODE_TEST(a_fault_that_poisons_the_trainer_leaks_nothing),
        NODE_TEST(a_named_job_does_not_begin_a_step_whose_gradients_fail_to_arrive),
    };
    return node_main(argc, argv, tests, COUNT_OF(tests));
}

/* What crosses between the GPU and the host, and when. */
#include "tests/gpu/trainer.h"

static const gradd_step plain;
#define SEGMENT_BYTES (SEGMENT * sizeof(float))

static struct trainer *start(enum arrangement arrangement, const char *gpu) {
    return trainer_start_with((struct plan){arrangement, .gpu = gpu}, plain_model);
}

/* Steps, and asserts what has been sent since `before`. */
static void step_sending(struct trainer *trainer, gradd_gpu *before, uint64_t early, uint64_t late,
                         uint64_t weights) {
    const gradd_gpu *now = trainer->facts;
    assert_int_equal(now->gradients_sent_early - before->gradients_sent_early, early);
    must(trainer_step(trainer, plain));
    trainer_check(trainer);
    assert_int_equal(now->gradients_sent_late - before->gradients_sent_late, late);
    assert_int_equal(now->weights_sent - before->weights_sent, weights);
    *before = *now;
}

TEST(only_what_has_changed_is_sent_again) {
    node_start((struct node){0});
    struct trainer *trainer = start(OFFLOADED, NULL);
    gradd_gpu sent = {0};
    for (int i = 0; i < 2; i++) {
        trainer_backward(trainer);
        step_sending(trainer, &sent, PLAIN_BYTES, 0, i ? 0 : PLAIN_BYTES);
    }
    trainer_backward(trainer);
    trainer_poke(trainer, 2, "gradient", 4 * SEGMENT - 1, 5);
    step_sending(trainer, &sent, PLAIN_BYTES, SEGMENT_BYTES, 0);

    trainer_backward(trainer);
    trainer_poke(trainer, 0, "weights", SEGMENT, 5);
    trainer_randomise(trainer, 1, "weights");
    step_sending(trainer, &sent, PLAIN_BYTES, 0, 2 * SEGMENT_BYTES);

    step_sending(trainer, &sent, 0, PLAIN_BYTES, 0); /* nothing was offered */
    trainer_finish(trainer);
}

TEST(a_split_job_sends_only_the_hosts_share) {
    node_start((struct node){0});
    struct trainer *trainer = start(SPLIT, "{\"gpu_cpu_load_balance\": 0.75}");
    gradd_gpu sent = {0};
    trainer_backward(trainer); /* nobody knows yet which share that will be */
    step_sending(trainer, &sent, 0, PLAIN_BYTES / 4, PLAIN_BYTES / 4);
    trainer_backward(trainer);
    step_sending(trainer, &sent, PLAIN_BYTES / 4, 0, 0);
    trainer_finish(trainer);

    trainer = start(POOLED, NULL);
    trainer_train(trainer, 2, plain);
    const gradd_gpu nothing = {.pooled = true};
    assert_memory_equal(trainer->facts, &nothing, sizeof nothing);
}

TEST(offers_pause_after_a_step_that_wasted_them) {
    node_start((struct node){0});
    struct trainer *trainer = start(OFFLOADED, NULL);
    gradd_gpu sent = {0};
    trainer_backward(trainer);
    for (uint32_t i = 0; i < trainer->count; i++)
        trainer_randomise(trainer, i, "gradient");
    step_sending(trainer, &sent, PLAIN_BYTES, PLAIN_BYTES, PLAIN_BYTES);
    for (int i = 0; i < 32; i++) {
        trainer_backward(trainer);
        step_sending(trainer, &sent, 0, PLAIN_BYTES, 0);
    }
    trainer_backward(trainer);
    step_sending(trainer, &sent, PLAIN_BYTES, 0, 0);
}

TEST(only_the_last_of_several_backward_passes_is_sent) {
    static const struct {
        unsigned passes;
        uint64_t early, late; /* in whole models */
    } steps[] = {{3, 3, 0}, {3, 1, 0}, {2, 0, 1}, {2, 1, 0}, {3, 2, 0}};
    node_start((struct node){0});
    struct trainer *trainer = start(OFFLOADED, NULL);
    gradd_gpu sent = {0};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        for (unsigned pass = 0; pass < steps[i].passes; pass++)
            trainer_backward(trainer);
        step_sending(trainer, &sent, steps[i].early * PLAIN_BYTES, steps[i].late * PLAIN_BYTES,
                     i ? 0 : PLAIN_BYTES);
    }
}

/* More slices than the ring has slots, so that each slot is used again while copies are queued. */
static void add_released_gradients(const char *gpu) {
    struct trainer *trainer = trainer_start((struct plan){RELEASED, .gpu = gpu});
    for (int step = 0; step < 3; step++) {
        if (step < 2) /* the last step adds to what the one before it had */
            trainer_backward(trainer);
        for (uint32_t i = 0; i < 2 * trainer->count; i++)
            trainer_add(trainer, i % trainer->count);
        must(trainer_step(trainer, (gradd_step){.max_grad_norm = step}));
        trainer_check(trainer);
    }
    assert_int_equal(trainer->facts->gradients_sent_late, 0);
    trainer_finish(trainer);
}

TEST(released_gradients_add_up_on_the_host) {
    node_start((struct node){0});
    add_released_gradients("{\"stream_count\": 1, \"segment_elements\": 4096}");
    add_released_gradients("{\"stream_count\": 3, \"segment_elements\": 4096}");
}

TEST(a_slot_is_not_loaded_before_another_stream_has_emptied_it) {
    static const struct shape model[] = {
        {.elements = SEGMENT}, {.elements = SEGMENT}, END_OF_MODEL};
    node_start((struct node){0});
    struct trainer *trainer =
        trainer_start_with((struct plan){RELEASED, .gpu = "{\"stream_count\": 3}"}, model);
    trainer_backward(trainer);
    for (int i = 0; i < 16; i++) /* once round the ring, on the first segment's stream alone */
        trainer_add(trainer, 0);
    must(trainer_step(trainer, plain));
    trainer_finish(trainer);
}

TEST(released_gradients_add_up_under_random_schedules) {
    needs_simulator();
    if (is_child()) {
        released_gradients_add_up_on_the_host(state);
        return;
    }
    run_child("GRADD_SIM_SEED=4");
    run_child("GRADD_SIM_SEED=5");
}

/* A skipped step need not wait for a bound gradient, and may leave the host's copy half written. */
TEST(a_bound_gradient_replaces_the_released_one_for_one_step) {
    node_start((struct node){0});
    struct trainer *trainer = start(RELEASED, NULL);
    for (int overflow = 0; overflow < 2; overflow++) {
        trainer_train(trainer, 1, plain);
        trainer_randomise(trainer, 2, "gradient");
        const struct held *held = &trainer->tensors[2];
        must(gradd_job_bind(trainer->job, 2, held->weights, held->gradient, &error));
        const gradd_step step = {.overflow = overflow, .stream = trainer->stream};
        must(gradd_job_step(trainer->job, &step, &error));
        must(gradd_job_step(trainer->twin, &step, &error));
        trainer_check(trainer);
        assert_fails(trainer_step(trainer, plain), GRADD_FAILED_PRECONDITION, "its gradient is");
        assert_fails(gradd_job_offer(trainer->job, 2, held->gradient, true, NULL, &error),
                     GRADD_FAILED_PRECONDITION, "no released gradient");
    }
}

TEST(offers_land_before_their_pages_are_let_go) {
    node_start((struct node){0});
    struct trainer *trainer = start(SPLIT, NULL);
    trainer_train(trainer, 1, plain);
    trainer_backward(trainer);
    trainer_check_state(trainer);
    must(trainer_step(trainer, plain));
    trainer_check(trainer);
    trainer_backward(trainer);
    trainer_free(trainer);
}

TEST(an_offer_has_reached_the_host_before_the_step) {
    needs_simulator();
    node_start((struct node){0});
    struct trainer *trainer = start(OFFLOADED, "{\"stream_count\": 1}");
    trainer_train(trainer, 1, plain);
    const uint64_t before = sim_count("downloaded_bytes");
    trainer_backward(trainer);
    {
        ENTER(gpu, 0);
        gpu_stream_finish(gpu, trainer->stream); /* which needs each of the four slots twice */
    }
    assert_true(sim_count("downloaded_bytes") - before >= PLAIN_BYTES / 2);
    must(trainer_step(trainer, plain));
    assert_in_range(sim_count("downloaded_bytes") - before, PLAIN_BYTES, PLAIN_BYTES + KIB);
}

TEST(pinned_memory_is_not_rounded_up) {
    enum { ELEMENTS = (1 << 16) + 5000, BYTES = ELEMENTS * (2 + 4) };
    static const struct shape model[] = {{ELEMENTS, GRADD_BFLOAT16, GRADD_FLOAT32, 0},
                                         END_OF_MODEL};
    const uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    node_start((struct node){0});
    const uint64_t at_first = is_simulated() ? sim_count("pinned_bytes") : 0;
    struct trainer *trainer = trainer_open((struct plan){.arrangement = OFFLOADED});
    const uint64_t before = is_simulated() ? sim_count("pinned_bytes") : 0;
    trainer_declare(trainer, model, true);
    trainer_train(trainer, 1, plain);
    assert_in_range(trainer->facts->pinned_bytes, BYTES, BYTES + 4 * page);
    if (!is_simulated())
        return;
    assert_in_range(sim_count("pinned_bytes") - before, BYTES, BYTES + 5 * page);
    trainer_free(trainer);
    assert_int_equal(sim_count("pinned_bytes"), at_first);
}

TEST(stream_count_is_the_number_of_streams_that_copy) {
    static const unsigned counts[] = {1, 2, 5, 16};
    node_start((struct node){0});
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        char gpu[64];
        (void)snprintf(gpu, sizeof gpu, "{\"stream_count\": %u, \"segment_elements\": 4096}",
                       counts[i]);
        const uint64_t before = is_simulated() ? sim_count("copy_streams") : 0;
        struct trainer *trainer = start(OFFLOADED, gpu);
        trainer_train(trainer, 2, plain);
        if (is_simulated()) /* the trainer has two of its own */
            assert_int_equal(sim_count("copy_streams") - before, counts[i] + 2);
        trainer_finish(trainer);
    }
}

/* The step is further ahead of the copies than its window of events reaches. */
TEST(a_long_model_is_sent_a_few_segments_at_a_time) {
    static const struct shape model[] = {{.elements = UINT64_C(75) * 4096}, END_OF_MODEL};
    node_start((struct node){0});
    for (int named = 0; named < 2; named++) {
        struct trainer *trainer =
            trainer_start_with((struct plan){OFFLOADED, .name = named ? "named" : NULL,
                                             .gpu = "{\"segment_elements\": 4096}"},
                               model);
        trainer_train(trainer, 1, (gradd_step){.overflow = true});
        trainer_randomise(trainer, 0, "gradient");
        must(trainer_step(trainer, plain));
        trainer_finish(trainer);
    }
}

TEST(one_launch_serves_many_tensors) {
    needs_simulator();
    struct shape model[41] = {[40] = END_OF_MODEL};
    for (uint32_t i = 0; i < 40; i++)
        model[i] = (struct shape){1 + 37 * i, GRADD_FLOAT32 + i % 3, .group = i % 2};
    node_start((struct node){0});
    struct trainer *trainer = trainer_start_with((struct plan){.arrangement = POOLED}, model);
    const pid_t runner = trainer_runner(trainer);
    const uint64_t own = sim_count("launches");
    trainer_train(trainer, 1, plain);
    assert_int_equal(sim_launches(runner, "gradd_"), 1);
    trainer_train(trainer, 1, (gradd_step){.max_grad_norm = 1});
    assert_int_equal(sim_launches(runner, "gradd_update_adamw"), 2);
    assert_int_equal(sim_launches(runner, "gradd_"), 3);
    assert_int_equal(sim_count("launches"), own);
}

TEST(the_gpu_holds_no_state) {
    node_start((struct node){0});
    const uint64_t before = free_bytes();
    struct trainer *trainer = start(OFFLOADED, NULL);
    trainer_train(trainer, 2, plain);
    assert_int_equal(level_number(0, "used_bytes"), 0);
    assert_true(job_bytes(trainer->name, HOST) >= UINT64_C(4) * PLAIN_BYTES);
    assert_contains(job_text(trainer->name, "offload_reason"), "offload=True");
    const uint64_t table = granule();
    assert_true(
        is_free_again(before - trainer->tensors[0].own.size - trainer->facts->ring_bytes - table));
    if (is_simulated())
        assert_int_equal(sim_launches(trainer_runner(trainer), ""), 0);
}

/* Otherwise the comparisons here would prove nothing about the order of the streams. */
TEST(the_comparison_fails_if_streams_do_not_wait) {
    needs_simulator();
    if (!is_child()) {
        run_child("GRADD_SIM_IGNORE_WAITS=1");
        return;
    }
    node_start((struct node){0});
    for (enum arrangement arrangement = OFFLOADED; arrangement <= RELEASED; arrangement++) {
        struct trainer *trainer = start(arrangement, "{\"stream_count\": 1}");
        trainer_backward(trainer);
        must(trainer_step(trainer, plain));
        assert_false(trainer_has_same_weights(trainer));
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        NODE_TEST(only_what_has_changed_is_sent_again),
        NODE_TEST(a_split_job_sends_only_the_hosts_share),
        NODE_TEST(offers_pause_after_a_step_that_wasted_them),
        NODE_TEST(only_the_last_of_several_backward_passes_is_sent),
        NODE_TEST(released_gradients_add_up_on_the_host),
        NODE_TEST(a_slot_is_not_loaded_before_another_stream_has_emptied_it),
        NODE_TEST(released_gradients_add_up_under_random_schedules),
        NODE_TEST(a_bound_gradient_replaces_the_released_one_for_one_step),
        NODE_TEST(offers_land_before_their_pages_are_let_go),
        NODE_TEST(an_offer_has_reached_the_host_before_the_step),
        NODE_TEST(pinned_memory_is_not_rounded_up),
        NODE_TEST(stream_count_is_the_number_of_streams_that_copy),
        NODE_TEST(a_long_model_is_sent_a_few_segments_at_a_time),
        NODE_TEST(one_launch_serves_many_tensors),
        NODE_TEST(the_gpu_holds_no_state),
        NODE_TEST(the_comparison_fails_if_streams_do_not_wait),
    };
    return node_main(argc, argv, tests, COUNT_OF(tests));
}

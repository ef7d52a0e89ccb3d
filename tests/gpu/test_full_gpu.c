/* A GPU without room: the job goes to the host if it may, and is otherwise refused, unharmed. */
#include "tests/gpu/trainer.h"

static const gradd_step plain;

static void assert_gives_sizes(void) {
    assert_contains(error.message, "out of memory");
    assert_contains(error.message, " MiB");
}

TEST(a_first_declaration_is_offloaded) {
    node_start((struct node){0});
    for (uint64_t left = 0; left < 4; left++) {
        struct trainer *trainer = trainer_open((struct plan){.arrangement = AUTOMATIC});
        take_all_but(left * granule());
        must(trainer_ask(trainer, plain_model, true));
        let_go();
        trainer_adopt(trainer, plain_model, true);
        assert_false(trainer->facts->pooled);
        assert_contains(job_text(trainer->name, "offload_reason"), "out of memory");
        assert_int_equal(level_number(0, "used_bytes"), 0);
        trainer_train(trainer, 2, plain);
        trainer_finish(trainer);
    }
}

TEST(a_first_declaration_is_refused_and_tried_again) {
    node_start((struct node){0});
    struct trainer *trainer = trainer_open((struct plan){POOLED, .never_offload = true});
    for (uint64_t left = 0; left < 4; left++) {
        take_all_but(left * granule());
        assert_fails(trainer_ask(trainer, plain_model, true), GRADD_RESOURCE_EXHAUSTED,
                     "out of memory");
        assert_int_equal(level_number(0, "used_bytes"), 0);
    }
    let_go();
    trainer_declare(trainer, plain_model, true);
    trainer_train(trainer, 2, plain);
    trainer_finish(trainer);
}

TEST(declarations_that_the_pool_refuses_leak_nothing) {
    node_start((struct node){.device_mb = 4 * granule() / MIB});
    struct trainer *trainer = trainer_open((struct plan){POOLED, .never_offload = true});
    uint64_t after_first = 0;
    for (int i = 0; i < 8; i++) {
        assert_fails(trainer_ask(trainer, plain_model, true), GRADD_RESOURCE_EXHAUSTED, "offload");
        assert_gives_sizes();
        after_first = i ? after_first : free_bytes();
    }
    assert_true(is_free_again(after_first));
    trainer_declare(trainer, (struct shape[]){{.elements = 5}, END_OF_MODEL}, true);
    trainer_train(trainer, 1, plain);
}

TEST(a_later_declaration_takes_the_place_of_state) {
    node_start((struct node){0});
    struct trainer *trainer = trainer_start_with((struct plan){.arrangement = POOLED}, plain_model);
    trainer_train(trainer, 1, plain);
    take_all_but(0);
    trainer_declare(trainer, plain_model, true);
    trainer_train(trainer, 2, plain);
    trainer_finish(trainer);
}

TEST(a_later_declaration_is_refused_and_tried_again) {
    static float copy[SEGMENT];
    node_start((struct node){0});
    struct trainer *trainer =
        trainer_start_with((struct plan){POOLED, .never_offload = true}, plain_model);
    trainer_train(trainer, 1, plain);
    trainer_check_state(trainer);
    take_all_but(granule());
    assert_fails(trainer_ask(trainer, plain_model, true), GRADD_RESOURCE_EXHAUSTED, "is free");
    assert_gives_sizes();
    must(gradd_job_fetch_state(trainer->job, &error));
    must(gradd_job_read(trainer->job, 1, "exp_avg", copy, sizeof copy, &error));
    let_go();
    trainer_train(trainer, 1, plain);
    trainer_declare(trainer, mixed_model, true);
    trainer_train(trainer, 1, plain);
    trainer_finish(trainer);
}

TEST(state_is_placed_on_the_host) {
    node_start((struct node){.offload_threshold = 1});
    struct trainer *trainer = trainer_start_with((struct plan){.arrangement = POOLED}, plain_model);
    take_all_but(3 * granule());
    trainer_train(trainer, 3, plain); /* with no room for a ring either */
    assert_true(trainer_share(trainer) < 1);
    trainer_set(trainer, 0, "amsgrad", 1);
    trainer_train(trainer, 2, plain);
    let_go();
    trainer_train(trainer, 2, plain);
    assert_true(trainer_share(trainer) == 1);
    trainer_finish(trainer);
}

TEST(placement_is_refused_and_tried_again) {
    node_start((struct node){0});
    struct trainer *trainer =
        trainer_start_with((struct plan){POOLED, .never_offload = true}, plain_model);
    for (int amsgrad = 0; amsgrad < 2; amsgrad++) {
        trainer_set(trainer, 0, "amsgrad", amsgrad);
        take_all_but(amsgrad ? 0 : 3 * granule());
        trainer_backward(trainer);
        for (int i = 0; i < 2; i++) {
            assert_fails(trainer_step(trainer, plain), GRADD_RESOURCE_EXHAUSTED, "offload=");
            assert_gives_sizes();
        }
        let_go();
        must(trainer_step(trainer, plain));
        trainer_check(trainer);
    }
    trainer_finish(trainer);
}

TEST(state_that_the_pool_refuses_is_not_needed_afterwards) {
    node_start((struct node){.device_mb = 4 * granule() / MIB});
    struct trainer *trainer = trainer_start_with(
        (struct plan){POOLED, &(struct recipe){.rule = "sgd"}, .never_offload = true}, plain_model);
    trainer_train(trainer, 1, plain);
    trainer_set(trainer, 0, "momentum", 0.9);
    assert_fails(trainer_step(trainer, plain), GRADD_RESOURCE_EXHAUSTED, "offload=");
    assert_fails(trainer_ask(trainer, (struct shape[]){END_OF_MODEL}, true),
                 GRADD_RESOURCE_EXHAUSTED, "offload=");
    trainer_set(trainer, 0, "momentum", 0);
    trainer_train(trainer, 1, plain);
    trainer_finish(trainer);
}

/* The trainer's own table, ring and pinned pages. */
TEST(an_offloaded_job_is_refused_until_it_can_copy) {
    node_start((struct node){0});
    for (enum arrangement arrangement = OFFLOADED; arrangement <= RELEASED; arrangement++) {
        struct trainer *trainer = trainer_open((struct plan){.arrangement = arrangement});
        take_all_but(0);
        must(trainer_ask(trainer, plain_model, true));
        take_all_but(granule());
        trainer_adopt(trainer, plain_model, true);
        if (arrangement == RELEASED) {
            assert_fails(
                gradd_job_offer(trainer->job, 0, trainer->tensors[0].gradient, false, NULL, &error),
                GRADD_RESOURCE_EXHAUSTED, "out of memory");
        } else {
            trainer_backward(trainer);
            assert_fails(trainer_step(trainer, plain), GRADD_RESOURCE_EXHAUSTED, "out of memory");
        }
        let_go();
        trainer_train(trainer, 2, plain);
        trainer_finish(trainer);
    }
}

TEST(pages_that_cannot_be_pinned_are_tried_again) {
    needs_simulator();
    node_start((struct node){0});
    for (unsigned good = 0; good < 3; good++) {
        struct trainer *trainer = trainer_open((struct plan){.arrangement = OFFLOADED});
        sim_fail(getpid(), "cuMemHostRegister", OUT_OF_MEMORY, good);
        trainer_declare(trainer, plain_model, true);
        assert_true(sim_has_failed(getpid()));
        sim_fail(getpid(), "cuMemHostRegister", OUT_OF_MEMORY, 0);
        assert_fails(trainer_step(trainer, plain), GRADD_RESOURCE_EXHAUSTED, "cannot pin");
        trainer_train(trainer, 1, plain);
        trainer_finish(trainer);
    }
}

/* A real context takes hundreds of megabytes. */
TEST(a_runner_without_room_for_a_context_is_out_of_memory) {
    needs_simulator();
    node_start((struct node){.variable = "GRADD_SIM_FAIL=cuDevicePrimaryCtxRetain 2"});
    struct trainer *trainer = trainer_open((struct plan){POOLED, .never_offload = true});
    assert_fails(trainer_ask(trainer, plain_model, true), GRADD_RESOURCE_EXHAUSTED,
                 "out of memory");
    trainer_declare(trainer, plain_model, true);
    trainer_train(trainer, 1, plain);
}

/* The driver takes a kernel's memory when it is looked up, which must not wait for a step. */
TEST(a_runner_without_room_for_its_kernels_leaves_the_job_to_the_host) {
    needs_simulator();
    node_start((struct node){.variable = "GRADD_SIM_FAIL=cuModuleGetFunction 2"});
    struct trainer *trainer =
        trainer_start_with((struct plan){.arrangement = AUTOMATIC}, plain_model);
    assert_contains(job_text(trainer->name, "offload_reason"), "out of memory");
    sim_fail(getpid(), "cuModuleGetFunction", OUT_OF_MEMORY, 0);
    trainer_train(trainer, 1, plain);
    assert_false(sim_has_failed(getpid()));
    trainer_finish(trainer);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        NODE_TEST(a_first_declaration_is_offloaded),
        NODE_TEST(a_first_declaration_is_refused_and_tried_again),
        NODE_TEST(declarations_that_the_pool_refuses_leak_nothing),
        NODE_TEST(a_later_declaration_takes_the_place_of_state),
        NODE_TEST(a_later_declaration_is_refused_and_tried_again),
        NODE_TEST(state_is_placed_on_the_host),
        NODE_TEST(placement_is_refused_and_tried_again),
        NODE_TEST(state_that_the_pool_refuses_is_not_needed_afterwards),
        NODE_TEST(an_offloaded_job_is_refused_until_it_can_copy),
        NODE_TEST(pages_that_cannot_be_pinned_are_tried_again),
        NODE_TEST(a_runner_without_room_for_a_context_is_out_of_memory),
        NODE_TEST(a_runner_without_room_for_its_kernels_leaves_the_job_to_the_host),
    };
    return node_main(argc, argv, tests, COUNT_OF(tests));
}

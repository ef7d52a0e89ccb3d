/* Wherever a job's update runs, it gives the bits of the same job on the CPU. */
#include <math.h>

#include "tests/c/kernels/random.h"
#include "tests/gpu/trainer.h"

#define DYNAMIC_SCALE "\"precision\": {\"loss_scale\": \"dynamic\"}"
#define WINDOW_OF_3 "\"memory\": {\"gradient_accumulation\": {\"accumulation_steps\": 3}}"

static const gradd_step plain;
static const gradd_step clipped = {.max_grad_norm = 1};
static const struct shape small_model[] = {
    {5000, GRADD_BFLOAT16, .group = 1}, {.elements = SEGMENT + 3}, END_OF_MODEL};
static const struct shape empty_model[] = {{.elements = 0}, {.elements = 0}, END_OF_MODEL};

TEST(every_arrangement_with_and_without_clipping) {
    node_start((struct node){0});
    FOR_EACH_ARRANGEMENT (arrangement) {
        struct trainer *trainer = trainer_start((struct plan){.arrangement = arrangement});
        trainer_train(trainer, 2, plain);
        const double share = trainer_share(trainer);
        if (arrangement == SPLIT)
            assert_true(share > 0.3 && share < 0.7);
        else
            assert_true(share == trainer->facts->pooled);
        trainer_train(trainer, 2, clipped);
        assert_true(gradd_job_progress(trainer->job)->grad_norm > 1);
        trainer_finish(trainer);
    }
}

/* A split job runs the rule on both processors. */
TEST(every_rule) {
    static const struct recipe others[] = {
        {"sgd", {{"lr", 0.1}}}, /* no state */
        {"adagrad", {{"initial_accumulator_value", 0.5}}},
        {0},
    };
    node_start((struct node){0});
    for (int list = 0; list < 2; list++) {
        for (const struct recipe *recipe = list ? others : full_recipes; recipe->rule; recipe++) {
            if (rule_find(recipe->rule)->takes == TAKES_ROWS) /* test_gpu_rows.py has those */
                continue;
            struct trainer *trainer = trainer_start((struct plan){SPLIT, .recipe = recipe});
            trainer_train(trainer, 3, plain);
            trainer_finish(trainer);
        }
    }
}

TEST(a_step_that_is_not_finite_is_skipped) {
    node_start((struct node){0});
    for (enum arrangement arrangement = SPLIT; arrangement <= RELEASED; arrangement++) {
        struct trainer *trainer =
            trainer_start((struct plan){arrangement, .settings = "{" DYNAMIC_SCALE "}"});
        const gradd_progress *progress = gradd_job_progress(trainer->job);
        trainer_train(trainer, 1, plain);
        for (uint32_t tensor = 0; tensor < trainer->count; tensor += trainer->count - 1) {
            trainer_backward(trainer);
            trainer_poke(trainer, tensor, "gradient", SEGMENT, INFINITY);
            trainer_offer(trainer, tensor);
            must(trainer_step(trainer, plain));
            assert_true(progress->skipped);
            trainer_check(trainer);
        }
        trainer_train(trainer, 1, (gradd_step){.overflow = true});
        trainer_train(trainer, 1, (gradd_step){.gradient_scale = 0x1p-10, .max_grad_norm = 1});
        assert_true(progress->completed_updates == 2 && progress->loss_scale == 8192);
        trainer_finish(trainer);
    }
}

TEST(accumulation_with_missing_gradients) {
    static const uint32_t ready[][3] = {{0, 3, 7}, {7, 1, 4}, {3, 4, 2}};
    node_start((struct node){0});
    FOR_EACH_ARRANGEMENT (arrangement) {
        struct trainer *trainer =
            trainer_start((struct plan){arrangement, .settings = "{" WINDOW_OF_3 "}"});
        for (unsigned i = 0; i < 7; i++) {
            const size_t count = i == 5 ? 0 : 3; /* a window that ends without a gradient */
            trainer_train(trainer, 1, (gradd_step){ready[i % 3], count, .max_grad_norm = i > 2});
            if (i == 3)
                trainer_check_state(trainer);
        }
        assert_int_equal(gradd_job_progress(trainer->job)->completed_updates, 2);
        trainer_finish(trainer);
    }
}

TEST(tensors_are_declared_later_on_both_processors) {
    node_start((struct node){0});
    FOR_EACH_ARRANGEMENT (arrangement) {
        struct trainer *trainer = trainer_open((struct plan){.arrangement = arrangement});
        trainer_declare(trainer, small_model, false);
        trainer_declare(trainer, empty_model, true);
        trainer_train(trainer, 1, clipped);
        for (int i = 0; i < 4; i++) {
            trainer_backward(trainer); /* what has been offered must survive the declaration */
            const uint32_t first = trainer->count;
            trainer_declare(trainer, i == 2 ? empty_model : small_model, i != 1);
            for (uint32_t tensor = first; tensor < trainer->count; tensor++) {
                trainer_randomise(trainer, tensor, "gradient");
                trainer_offer(trainer, tensor);
            }
            must(trainer_step(trainer, clipped));
            trainer_check(trainer);
        }
        trainer_finish(trainer);
    }
}

static void turn_on_late(enum arrangement arrangement, const char *rule, const char *hyper,
                         double value) {
    struct trainer *trainer =
        trainer_start((struct plan){arrangement, .recipe = &(struct recipe){.rule = rule}});
    trainer_train(trainer, 1, plain);
    for (uint32_t group = 0; group < 2; group++) {
        trainer_set(trainer, 1 - group, hyper, value);
        trainer_train(trainer, 2, plain);
    }
    trainer_finish(trainer);
}

TEST(state_is_turned_on_late) {
    node_start((struct node){0});
    for (enum arrangement arrangement = POOLED; arrangement <= OFFLOADED; arrangement++) {
        turn_on_late(arrangement, "adamw", "amsgrad", 1);
        turn_on_late(arrangement, "sgd", "momentum", 0.9);
    }
}

static void reload(struct trainer *trainer, uint32_t tensor) {
    trainer_randomise(trainer, tensor, "weights");
    must(gradd_job_reloaded(trainer->job, tensor, &error));
    must(gradd_job_reloaded(trainer->twin, tensor, &error));
}

TEST(reloaded_weights_lose_their_low_bits) {
    node_start((struct node){0});
    for (enum arrangement arrangement = POOLED; arrangement <= OFFLOADED; arrangement++) {
        struct trainer *trainer = trainer_start((struct plan){.arrangement = arrangement});
        for (uint32_t round = 0; round < 2; round++) {
            trainer_train(trainer, 1, plain);
            for (uint32_t tensor = round; tensor < trainer->count; tensor += 2)
                reload(trainer, tensor);
            trainer_train(trainer, 1, (gradd_step){.overflow = round});
        }
        trainer_finish(trainer);
    }
}

/* Once through the mapping, and once over the connection. */
static void overwrite_state(struct trainer *trainer, uint32_t tensor) {
    must(gradd_job_fetch_state(trainer->job, &error));
    const gradd_buffer first = buffer_of(trainer->twin, tensor, "exp_avg");
    const gradd_buffer second = buffer_of(trainer->twin, tensor, "exp_avg_sq");
    random_fill(&trainer->random, MIX_ORDINARY, DTYPE_F32, first.data, first.size / sizeof(float));
    memset(second.data, 0x3c, second.size);
    memcpy(buffer_of(trainer->job, tensor, "exp_avg").data, first.data, first.size);
    must(gradd_job_write(trainer->job, tensor, "exp_avg_sq", second.data, second.size, &error));
}

TEST(state_is_read_written_and_held) {
    static float copy[2 * SEGMENT + 1];
    node_start((struct node){0});
    for (enum arrangement arrangement = POOLED; arrangement <= OFFLOADED; arrangement++) {
        struct trainer *trainer = trainer_start((struct plan){.arrangement = arrangement});
        overwrite_state(trainer, 0); /* before it has ever been placed */
        trainer_train(trainer, 1, plain);
        const double share = trainer_share(trainer);
        overwrite_state(trainer, 7);
        const float *held = buffer_of(trainer->job, 0, "exp_avg").data;
        const float *expected = buffer_of(trainer->twin, 0, "exp_avg").data;
        for (int amsgrad = 0; amsgrad < 2; amsgrad++) {
            trainer_set(trainer, 0, "amsgrad", amsgrad);
            trainer_train(trainer, 1, (gradd_step){.hold_state = true});
            assert_true(trainer_share(trainer) == 0);
            assert_memory_equal(held, expected, sizeof copy);
            must(gradd_job_read(trainer->job, 0, "exp_avg", copy, sizeof copy, &error));
            assert_memory_equal(copy, expected, sizeof copy);
        }
        trainer_train(trainer, 1, plain);
        trainer_train(trainer, 1, (gradd_step){.hold_state = true}); /* nothing was fetched */
        assert_true(trainer_share(trainer) == share);
        trainer_finish(trainer);
    }
}

TEST(jobs_on_two_devices_take_turns) {
    node_gpu(1);
    node_start((struct node){0});
    struct trainer *trainers[4];
    for (int i = 0; i < 4; i++) {
        trainers[i] = trainer_start((struct plan){i < 2 ? SPLIT : RELEASED, .device = i % 2});
        assert_string_equal(job_text(trainers[i]->name, "gpu"), gpu_info(node_gpu(i % 2))->uuid);
    }
    for (int i = 0; i < 8; i++)
        trainer_train(trainers[i % 4], 1, clipped);
    for (int i = 0; i < 2; i++)
        assert_int_equal(level_number(i, "used_bytes"), job_bytes(trainers[i]->name, i));
    for (int i = 0; i < 4; i++)
        trainer_finish(trainers[i]);
}

/* ---- Random jobs ---- */

static void declare_at_random(struct trainer *trainer, uint64_t *seed, bool on_gpu) {
    static const uint64_t sizes[] = {0, 1, 64, 4095, 4096, 4097, SEGMENT, 3 * SEGMENT + 5};
    struct shape model[5];
    const uint32_t count = 1 + random_below(seed, COUNT_OF(model) - 1);
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t size = random_below(seed, COUNT_OF(sizes) + 2);
        model[i].elements = size < COUNT_OF(sizes) ? sizes[size] : random_below(seed, 2 * SEGMENT);
        model[i].dtype = GRADD_FLOAT32 + random_below(seed, 3);
        model[i].gradient_dtype = random_below(seed, 4);
        model[i].group = random_below(seed, 2);
    }
    model[count] = (struct shape)END_OF_MODEL;
    trainer_declare(trainer, model, on_gpu);
}

static struct trainer *open_at_random(uint64_t *seed, enum arrangement arrangement) {
    static const char *const settings[] = {NULL, "{" DYNAMIC_SCALE "}", "{" WINDOW_OF_3 "}",
                                           "{" DYNAMIC_SCALE "," WINDOW_OF_3 "}"};
    char share[64] = "";
    if (arrangement == SPLIT)
        (void)snprintf(share, sizeof share, ", \"gpu_cpu_load_balance\": 0.%u",
                       1 + random_below(seed, 9));
    const uint32_t streams = 1 + random_below(seed, 16);
    char gpu[256];
    (void)snprintf(gpu, sizeof gpu, "{\"stream_count\": %u, \"segment_elements\": %u%s}", streams,
                   4096 + random_below(seed, 2 * SEGMENT), share);
    struct plan plan = {arrangement, .gpu = gpu};
    uint32_t recipe_count = 0;
    while (recipes[recipe_count].rule && rule_find(recipes[recipe_count].rule)->takes != TAKES_ROWS)
        recipe_count++;
    plan.recipe = &recipes[random_below(seed, recipe_count)];
    plan.name = random_below(seed, 2) ? "named" : NULL;
    plan.settings = settings[random_below(seed, COUNT_OF(settings))];
    print_message("arrangement %d, %s, %s, %s\n", arrangement, recipe_label(plan.recipe), gpu,
                  plan.settings ? plan.settings : "{}");
    return trainer_open(plan);
}

static void make_gradient(struct trainer *trainer, uint64_t *seed, uint32_t tensor) {
    const bool releases = trainer->facts->release_gradients && trainer->tensors[tensor].on_gpu;
    trainer_randomise(trainer, tensor, "gradient");
    if (releases || random_below(seed, 4))
        trainer_offer(trainer, tensor);
    if (random_below(seed, 5))
        return;
    if (releases)
        trainer_add(trainer, tensor);
    else
        trainer_poke(trainer, tensor, "gradient", random_below(seed, SEGMENT), 3);
}

static void disturb(struct trainer *trainer, uint64_t *seed) {
    const uint32_t tensor = random_below(seed, trainer->count);
    const uint32_t choice = random_below(seed, 8);
    if (choice == 0)
        trainer_check_state(trainer);
    else if (choice == 1)
        reload(trainer, tensor);
    else if (choice == 2)
        trainer_poke(trainer, tensor, "weights", random_below(seed, SEGMENT), 3);
    else if (choice == 3 && trainer->count < 12)
        declare_at_random(trainer, seed, random_below(seed, 3));
}

static void step_at_random(struct trainer *trainer, uint64_t *seed) {
    uint32_t ready[MOST_TENSORS];
    gradd_step step = {.ready = ready};
    disturb(trainer, seed);
    for (uint32_t i = trainer->count; i-- > 0;)
        if (random_below(seed, 5))
            make_gradient(trainer, seed, ready[step.ready_count++] = i);
    disturb(trainer, seed);
    step.max_grad_norm = random_below(seed, 2);
    step.overflow = random_below(seed, 12) == 0;
    step.hold_state = random_below(seed, 2);
    must(trainer_step(trainer, step));
    trainer_check(trainer);
}

static void train_at_random(uint64_t seed) {
    node_start((struct node){0});
    FOR_EACH_ARRANGEMENT (arrangement) {
        struct trainer *trainer = open_at_random(&seed, arrangement);
        declare_at_random(trainer, &seed, true);
        for (int i = 0; i < 12; i++)
            step_at_random(trainer, &seed);
        trainer_finish(trainer);
    }
}

TEST(random_jobs) { train_at_random(0); }

TEST(random_jobs_under_random_schedules) {
    needs_simulator();
    const char *seed = getenv("GRADD_SIM_SEED");
    if (seed) {
        train_at_random(strtoull(seed, NULL, 10));
        return;
    }
    run_child("GRADD_SIM_SEED=1");
    run_child("GRADD_SIM_SEED=2");
    run_child("GRADD_SIM_SEED=3");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        NODE_TEST(every_arrangement_with_and_without_clipping),
        NODE_TEST(every_rule),
        NODE_TEST(a_step_that_is_not_finite_is_skipped),
        NODE_TEST(accumulation_with_missing_gradients),
        NODE_TEST(tensors_are_declared_later_on_both_processors),
        NODE_TEST(state_is_turned_on_late),
        NODE_TEST(reloaded_weights_lose_their_low_bits),
        NODE_TEST(state_is_read_written_and_held),
        NODE_TEST(jobs_on_two_devices_take_turns),
        NODE_TEST(random_jobs),
        NODE_TEST(random_jobs_under_random_schedules),
    };
    return node_main(argc, argv, tests, COUNT_OF(tests));
}

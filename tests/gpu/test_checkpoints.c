/* Wherever a job's weights and state are, its checkpoint has the bytes of its twin's on the CPU. */
#include <ftw.h>
#include <limits.h>

#include "common/util.h"
#include "tests/gpu/trainer.h"

#define WINDOW_OF_3 "\"memory\": {\"gradient_accumulation\": {\"accumulation_steps\": 3}}"

static const gradd_step plain;
static const struct shape late_model[] = {
    {5000, GRADD_BFLOAT16, .group = 1}, {.elements = SEGMENT + 3}, END_OF_MODEL};

static const char *await_checkpoint(gradd_job *job) {
    must(gradd_job_await_checkpoint(job, true, &error));
    assert_string_equal(gradd_job_checkpoints(job)->failure, "");
    return gradd_job_checkpoints(job)->path;
}

static const char *save(gradd_job *job) {
    must(gradd_job_checkpoint(job, node_path("saved"), NULL, 0, &error));
    return await_checkpoint(job);
}

static void load(gradd_job *job, const char *path) {
    gradd_found found;
    must(gradd_job_find_checkpoint(job, path, &found, &error));
    must(gradd_job_load_checkpoint(job, &found, &error));
}

/* The manifest has a checksum of each file. */
static json_t *read_manifest(const char *checkpoint) {
    char path[PATH_MAX + 16];
    (void)snprintf(path, sizeof path, "%s/manifest.json", checkpoint);
    json_t *manifest = json_load_file(path, 0, NULL);
    assert_non_null(manifest);
    return manifest;
}

static void check_same_files(const char *first, const char *second) {
    json_auto_t *a = read_manifest(first);
    json_auto_t *b = read_manifest(second);
    assert_true(json_equal(json_object_get(a, "files"), json_object_get(b, "files")));
}

/* What is queued on the trainer's stream is not in its weights yet. */
static void settle(const struct trainer *trainer) {
    ENTER(gpu, trainer->device);
    gpu_stream_finish(gpu, trainer->stream);
}

static void check_checkpoint(struct trainer *trainer) {
    settle(trainer);
    check_same_files(save(trainer->job), save(trainer->twin));
}

TEST(every_arrangement_saves_and_loads) {
    node_start((struct node){0});
    for (enum arrangement arrangement = POOLED; arrangement <= RELEASED; arrangement++) {
        struct trainer *trainer =
            trainer_start((struct plan){arrangement, .settings = "{" WINDOW_OF_3 "}"});
        trainer_train(trainer, 4, plain);
        check_checkpoint(trainer);
        trainer_train(trainer, 3, plain);
        load(trainer->job, gradd_job_checkpoints(trainer->twin)->path);
        load(trainer->twin, gradd_job_checkpoints(trainer->job)->path);
        for (uint32_t i = 0; i < trainer->count && !trainer->facts->pooled; i++) {
            const gradd_buffer weights = buffer_of(trainer->job, i, "weights");
            ENTER(gpu, trainer->device);
            gpu_upload(gpu, trainer->stream, trainer->tensors[i].weights, weights.data,
                       weights.size);
        }
        settle(trainer);
        trainer_check(trainer);
        trainer_train(trainer, 3, plain);
        trainer_finish(trainer);
    }
}

/* When the runner commits, the weights that the CPU has updated are still on their way back. */
TEST(a_periodic_checkpoint_has_the_weights_of_its_step) {
    static const uint32_t some[] = {0, 2};
    node_start((struct node){0});
    for (enum arrangement arrangement = POOLED; arrangement <= OFFLOADED; arrangement++) {
        char settings[PATH_MAX + 128];
        (void)snprintf(settings, sizeof settings,
                       "{\"fault_tolerance\": {\"checkpoint_dir\": \"%s\", "
                       "\"checkpoint_interval\": 1}}",
                       node_path("saved"));
        struct trainer *trainer =
            trainer_start((struct plan){arrangement, .name = "periodic", .own_settings = settings});
        const gradd_step steps[] = {plain, {.ready = some, .ready_count = 2}, {.overflow = true}};
        for (const gradd_step *step = steps; step < steps + COUNT_OF(steps); step++) {
            if (trainer->facts->pooled) /* so that the host's copy of it is stale */
                trainer_randomise(trainer, trainer->count - 1, "weights");
            trainer_train(trainer, 1, *step);
            check_same_files(await_checkpoint(trainer->job), save(trainer->twin));
        }
        trainer_finish(trainer);
    }
}

TEST(state_that_has_no_place_yet_has_its_first_values) {
    static const struct recipe adagrad = {"adagrad", {{"initial_accumulator_value", 0.5}}};
    node_start((struct node){0});
    struct trainer *trainer = trainer_start((struct plan){SPLIT, .recipe = &adagrad});
    check_checkpoint(trainer);
    trainer_train(trainer, 1, plain);
    trainer_declare(trainer, late_model, true);
    trainer_declare(trainer, late_model, false);
    check_checkpoint(trainer);

    trainer = trainer_start((struct plan){.arrangement = SPLIT});
    trainer_train(trainer, 1, plain);
    trainer_set(trainer, 0, "amsgrad", 1);
    trainer_declare(trainer, late_model, true);
    check_checkpoint(trainer);
}

static int remove_one(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info;
    (void)kind;
    (void)walk;
    return remove(path);
}

static int tear_down(void **state) {
    nftw(node_path("saved"), remove_one, 4, FTW_DEPTH | FTW_PHYS);
    return node_tear_down(state);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(every_arrangement_saves_and_loads, tear_down),
        cmocka_unit_test_teardown(a_periodic_checkpoint_has_the_weights_of_its_step, tear_down),
        cmocka_unit_test_teardown(state_that_has_no_place_yet_has_its_first_values, tear_down),
    };
    return node_main(argc, argv, tests, COUNT_OF(tests));
}

/* A kernel with a journal may be killed at any instruction. A child runs it one instruction at a
 * time, and each state that its memory passes through must lead to the bits of an undisturbed run,
 * on every instruction set. */
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels/journal.h"
#include "tests/c/kernels/testing.h"

enum { ROOM = 2 * STATE_BLOCK + 3 };

/* All that outlives the process. Each array has room for any dtype. */
struct memory {
    struct arrays {
        float weights[ROOM], master[ROOM], slots[RULE_MAX_SLOTS][ROOM], values[ROOM], sum[ROOM];
        uint8_t scales[RULE_MAX_SLOTS][4];
    } arrays;
    struct journal journal;
};

/* Two calls that share a journal, as two tensors in one claim do. */
struct task {
    const struct rule *rule; /* null to accumulate */
    struct coefficients coefficients;
    enum dtype dtype;
    bool adds; /* to the sum */
    size_t counts[2];
    enum state_format format;
};

static void call(const struct task *task, struct memory *memory, enum isa isa, size_t index) {
    struct arrays *arrays = &memory->arrays;
    const size_t first = index ? task->counts[0] : 0;
    const size_t offset = first * dtype_size(task->dtype);
    struct update update = {
        .weights = (char *)arrays->weights + offset,
        .master = (char *)arrays->master + first * master_size(task->dtype),
        .dtype = task->dtype,
        .format = task->format,
        .gradient = {(char *)arrays->values + offset, task->adds ? arrays->sum + first : NULL,
                     task->dtype, 0.3F},
        .factor = 0.7F,
        .coefficients = task->coefficients,
    };
    for (unsigned s = 0; s < RULE_MAX_SLOTS; s++) {
        update.slots[s] = (char *)arrays->slots[s] + first * state_size(task->format);
        update.scales[s] = arrays->scales[s] + 2 * index;
    }
    /* No gap between the calls, so that the end of the first is also the start of the second. */
    const struct bookmark bookmark = {&memory->journal, CHUNK_ELEMENTS + first};
    if (task->rule)
        kernel_update_once(isa, task->rule, &update, task->counts[index], bookmark);
    else
        kernel_accumulate_once(isa, &update.gradient, arrays->sum + first, task->counts[index],
                               bookmark);
}

static void run(const struct task *task, struct memory *memory, enum isa isa) {
    call(task, memory, isa, 0);
    call(task, memory, isa, 1);
}

static struct memory seeded(enum dtype dtype) {
    struct memory memory = {0};
    struct arrays *arrays = &memory.arrays;
    uint64_t seed = dtype;
    random_fill(&seed, MIX_ORDINARY, dtype, arrays->weights, ROOM);
    random_fill(&seed, MIX_ORDINARY, dtype, arrays->values, ROOM);
    random_fill(&seed, MIX_ORDINARY, DTYPE_BF16, arrays->master, ROOM);
    random_fill(&seed, MIX_ORDINARY, DTYPE_F32, arrays->sum, ROOM);
    for (unsigned s = 0; s < RULE_MAX_SLOTS; s++)
        for (size_t i = 0; i < ROOM; i++)
            arrays->slots[s][i] = (float)(1 + random_below(&seed, 100)) / (float)(100 << 3 * s);
    return memory;
}

/* State that the update must give other scales. */
static void seed_small_state(struct arrays *arrays, enum state_format format) {
    memset(arrays->scales, 70, sizeof arrays->scales);
    for (unsigned s = 0; s < RULE_MAX_SLOTS && format == STATE_BF16; s++)
        for (size_t i = 0; i < ROOM; i++)
            arrays->slots[s][i] = bits_float((0x3c003d00U + 0x10003U * (uint32_t)i));
}

static bool differ(const void *a, const void *b, size_t size) { return memcmp(a, b, size) != 0; }

static pid_t start_stopped(const struct task *task, struct memory *shared, enum isa isa) {
    const pid_t child = fork();
    if (child == 0) {
        if (ptrace(PTRACE_TRACEME, 0, NULL, NULL) == 0 && kill(getpid(), SIGSTOP) == 0) {
            run(task, shared, isa);
            kill(getpid(), SIGSTOP);
        }
        _exit(1);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    if (!WIFSTOPPED(status))
        skip(); /* this system forbids tracing */
    assert_int_equal(ptrace(PTRACE_SETOPTIONS, child, NULL, (long)PTRACE_O_EXITKILL), 0);
    return child;
}

/* False once the child has finished. */
static bool take_one_instruction(pid_t child) {
    int status;
    assert_int_equal(ptrace(PTRACE_SINGLESTEP, child, NULL, NULL), 0);
    assert_true(waitpid(child, &status, 0) == child && WIFSTOPPED(status));
    assert_true(WSTOPSIG(status) == SIGTRAP || WSTOPSIG(status) == SIGSTOP);
    return WSTOPSIG(status) == SIGTRAP;
}

/* Traces the task from `*memory` on. Leaves there the first state in which some of a run has been
 * written. */
static void check_every_state(const struct task *task, struct memory *memory, enum isa isa,
                              const struct arrays *expected) {
    struct memory *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(shared != MAP_FAILED);
    struct memory last = *shared = *memory;
    bool torn = false;
    const pid_t child = start_stopped(task, shared, isa);
    for (unsigned instructions = 0; take_one_instruction(child); instructions++) {
        if (!differ(&last, shared, sizeof last))
            continue;
        if (!torn && (torn = differ(&last.arrays, &shared->arrays, sizeof last.arrays)))
            *memory = *shared;
        last = *shared;
        for (enum isa next = ISA_SCALAR; next < ISA_COUNT; next = next_supported(next)) {
            struct memory copy = last;
            run(task, &copy, next);
            if (differ(&copy.arrays, expected, sizeof *expected))
                fail_msg("%s cannot finish dtype %d after %u instructions of %s", isa_name(next),
                         task->dtype, instructions, isa_name(isa));
        }
    }
    assert_true(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
    assert_true(torn);
    assert_memory_equal(&shared->arrays, expected, sizeof *expected);
    munmap(shared, sizeof *shared);
}

static void check_task(struct task task) {
    FOR_EACH_ISA(isa) {
        /* Two runs and a tail, and then one run; the scalar runs are of one element. */
        task.counts[0] = isa == ISA_SCALAR ? 2 : 2 * JOURNAL_RUN + 1;
        task.counts[1] = isa == ISA_SCALAR ? 1 : JOURNAL_RUN;
        if (task.format != STATE_FP32 && isa != ISA_SCALAR) {
            task.counts[0] = STATE_BLOCK + 3;
            task.counts[1] = STATE_BLOCK;
        }
        struct memory memory = seeded(task.dtype);
        if (task.format != STATE_FP32)
            seed_small_state(&memory.arrays, task.format);
        struct memory undisturbed = memory;
        run(&task, &undisturbed, ISA_SCALAR);
        check_every_state(&task, &memory, isa, &undisturbed.arrays);
        if (isa == widest_isa()) /* and killed again while it recovers */
            check_every_state(&task, &memory, isa, &undisturbed.arrays);
    }
}

static void check_recipe(const struct recipe *recipe, bool adds) {
    const struct rule *rule = rule_find(recipe->rule);
    const struct hypers hypers = recipe_hypers(recipe);
    for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
        check_task((struct task){rule, rule_prepare(rule, &hypers, 3), dtype, .adds = adds});
}

TEST(adamw_in_its_own_loop) { check_recipe(&(struct recipe){"adamw", {{"lr", 0.1}}}, false); }

TEST(every_slot_in_the_general_loop) {
    check_recipe(&(struct recipe){"adamw", {{"lr", 0.1}, {"amsgrad", 1}}}, true);
}

TEST(no_slot) { check_recipe(&(struct recipe){"sgd", {{"lr", 0.1}}}, false); }

TEST(small_state_in_both_loops) {
    const struct rule *rule = rule_find("adamw");
    for (enum state_format format = STATE_BF16; format < STATE_FORMATS; format++) {
        for (int general = 0; general < 2; general++) {
            const struct hypers hypers =
                recipe_hypers(&(struct recipe){"adamw", {{"lr", 0.1}, {"amsgrad", general}}});
            check_task((struct task){rule, rule_prepare(rule, &hypers, 3),
                                     general ? DTYPE_F16 : DTYPE_BF16, .adds = general,
                                     .format = format});
        }
    }
}

TEST(accumulation) {
    for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
        check_task((struct task){.dtype = dtype, .adds = true});
}

TEST(a_damaged_marker_reaches_nothing_beyond_the_call) {
    const struct task task = {.adds = true, .counts = {JOURNAL_RUN + 3}};
    const struct memory before = seeded(task.dtype);
    for (uint64_t position = 0; position < ROOM; position++) {
        for (uint64_t length = 0; length < 1U << JOURNAL_LENGTH_BITS; length++) {
            struct memory memory = before;
            journal_mark(&memory.journal, CHUNK_ELEMENTS + position, length);
            call(&task, &memory, widest_isa(), 0);
            memcpy(memory.arrays.sum, before.arrays.sum, task.counts[0] * sizeof(float));
            assert_memory_equal(&memory.arrays, &before.arrays, sizeof before.arrays);
        }
    }
}

int main(void) {
    /* Parent and child take turns, which is much faster on one CPU. */
    cpu_set_t here;
    CPU_ZERO(&here);
    CPU_SET(sched_getcpu(), &here);
    sched_setaffinity(0, sizeof here, &here);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(adamw_in_its_own_loop),
        cmocka_unit_test(every_slot_in_the_general_loop),
        cmocka_unit_test(no_slot),
        cmocka_unit_test(small_state_in_both_loops),
        cmocka_unit_test(accumulation),
        cmocka_unit_test(a_damaged_marker_reaches_nothing_beyond_the_call),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

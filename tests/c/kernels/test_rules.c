/* Each rule against the float64 reference. */
#include <string.h>

#include "tests/c/kernels/reference.h"
#include "tests/c/kernels/testing.h"

/* A body and a tail at every vector width. */
enum { COUNT = 83, STEPS = 6 };

/* The kernels may order their operations differently from the reference, and so round more. */
static double tolerance(struct bounded expected) { return 2 * expected.error; }

/* A tensor, and the reference's idea of it. */
struct pair {
    struct tensor tensor;
    struct reference reference;
    struct reference_element expected[COUNT];
};

static struct pair pair_new(struct tensor_spec spec) {
    spec.count = COUNT;
    struct pair p = {.tensor = tensor_new(spec), .reference = reference_for(spec.recipe)};
    assert_non_null(p.reference.apply);
    for (size_t i = 0; i < COUNT; i++)
        p.expected[i] = reference_start(&p.reference, element_get(spec.dtype, p.tensor.weights, i));
    return p;
}

static struct bounded expected_gradient(const struct tensor *t, size_t i) {
    struct bounded g = exact(0);
    if (t->values)
        g = times(exact(element_get(t->spec.gradient_dtype, t->values, i)), exact(t->unscale));
    if (t->accumulated)
        g = plus(g, exact(t->accumulated[i]));
    return times(g, exact(t->factor));
}

static void check(const struct tensor *t, const char *what, size_t i, double actual,
                  struct bounded expected) {
    if (!(fabs(actual - expected.value) <= tolerance(expected)))
        fail_msg("%s: %s[%zu] is %.9g, not %.9g within %.3g", spec_label(&t->spec), what, i, actual,
                 expected.value, tolerance(expected));
}

/* The reference never sees the kernel's results, so errors that build up over steps show. */
static void step_and_check(struct pair *p, enum isa isa, uint64_t step) {
    struct tensor *t = &p->tensor;
    for (size_t i = 0; i < COUNT; i++)
        p->reference.apply(&p->reference, &p->expected[i], expected_gradient(t, i), (double)step);
    tensor_update(t, isa, step);
    for (size_t i = 0; i < COUNT; i++) {
        const float master = tensor_master(t, i);
        check(t, "master", i, master, p->expected[i].weight);
        check(t, "weights", i, element_get(t->spec.dtype, t->weights, i),
              exact(rounded_to(t->spec.dtype, master)));
        for (unsigned s = 0; s < RULE_MAX_SLOTS; s++) {
            if (!t->slots[s])
                continue;
            const struct bounded *expected = reference_state(&p->expected[i], t->rule->slots[s]);
            assert_non_null(expected);
            check(t, t->rule->slots[s], i, t->slots[s][i], *expected);
        }
    }
    tensor_next_gradient(t);
}

static void run(struct pair *p, enum isa isa, uint64_t first_step) {
    for (uint64_t step = first_step; step < first_step + STEPS; step++)
        step_and_check(p, isa, step);
}

TEST(every_option_matches_on_every_isa) {
    for (const struct recipe *recipe = recipes; recipe->rule; recipe++) {
        FOR_EACH_ISA(isa) {
            struct pair p = pair_new((struct tensor_spec){.recipe = recipe, .seed = isa});
            run(&p, isa, 1);
            tensor_free(&p.tensor);
        }
    }
}

TEST(every_dtype_and_gradient_source_matches_when_scaled) {
    for (const struct recipe *recipe = recipes; recipe->rule; recipe++) {
        for (unsigned c = 0; c < COMBINATIONS; c++) {
            struct pair p =
                pair_new(with_combination((struct tensor_spec){.recipe = recipe, .seed = c}, c));
            p.tensor.unscale = 0.3F;
            p.tensor.factor = 0.7F;
            run(&p, widest_isa(), 1);
            tensor_free(&p.tensor);
        }
    }
}

/* Only here does the default eps matter. */
TEST(gradients_as_small_as_eps_match) {
    for (const struct recipe *recipe = recipes; recipe->rule; recipe++) {
        struct pair p = pair_new((struct tensor_spec){.recipe = recipe});
        p.tensor.unscale = 1e-8F;
        run(&p, widest_isa(), 1);
        tensor_free(&p.tensor);
    }
}

/* Lion's sign of zero is zero, and Adam's 0 / eps is no NaN. */
TEST(zero_gradients_match) {
    for (const struct recipe *recipe = recipes; recipe->rule; recipe++) {
        struct pair p = pair_new((struct tensor_spec){.recipe = recipe});
        p.tensor.factor = 0;
        run(&p, widest_isa(), 1);
        tensor_free(&p.tensor);
    }
}

TEST(late_steps_match) {
    /* At the last, a count that was cut to 32 bits would start again. */
    static const uint64_t late[] = {1000, 1000000, (uint64_t)1 << 32};
    for (const struct recipe *recipe = recipes; recipe->rule; recipe++) {
        struct pair p = pair_new((struct tensor_spec){.recipe = recipe});
        step_and_check(&p, widest_isa(), 1);
        for (size_t i = 0; i < LENGTH(late); i++)
            run(&p, widest_isa(), late[i]);
        tensor_free(&p.tensor);
    }
}

/* Otherwise a loose tolerance, or an option that both sides ignore, would pass for a match. */
TEST(every_option_moves_weights_far_beyond_the_tolerance) {
    for (const struct recipe *recipe = recipes; recipe->rule; recipe++) {
        if (recipe_length(recipe) == 0)
            continue;
        struct recipe shorter = *recipe;
        shorter.settings[recipe_length(recipe) - 1].name = NULL;
        struct pair with = pair_new((struct tensor_spec){.recipe = recipe});
        struct pair without = pair_new((struct tensor_spec){.recipe = &shorter});
        run(&with, widest_isa(), 1);
        run(&without, widest_isa(), 1);
        size_t moved = 0;
        size_t tight = 0;
        for (size_t i = 0; i < COUNT; i++) {
            const double allowed = tolerance(with.expected[i].weight);
            const float gap = tensor_master(&with.tensor, i) - tensor_master(&without.tensor, i);
            moved += fabsf(gap) > 100 * allowed;
            tight += allowed < 1e-5 * fmax(1, fabs(with.expected[i].weight.value));
        }
        if (moved < COUNT / 4 || tight < COUNT * 9 / 10)
            fail_msg("%s: %zu weights moved, and %zu have a tight tolerance", recipe_label(recipe),
                     moved, tight);
        tensor_free(&with.tensor);
        tensor_free(&without.tensor);
    }
}

static bool has_recipe(const struct recipe *list, const char *rule, const char *option) {
    for (; list->rule; list++) {
        const size_t length = recipe_length(list);
        if (length > 0 && strcmp(list->rule, rule) == 0 &&
            (!option || strcmp(list->settings[length - 1].name, option) == 0))
            return true;
    }
    return false;
}

/* These reach the weights only through the runner, so dropin/test_muon.py has them. */
static bool is_of_whole_matrices(const struct rule *rule, const char *option) {
    return rule->matrix_slots &&
           (strncmp(option, "ns_", 3) == 0 || strcmp(option, "nesterov") == 0 ||
            strcmp(option, "adjust_lr_fn") == 0);
}

TEST(every_rule_and_option_has_a_recipe) {
    assert_non_null(rule_at(0));
    for (size_t i = 0; rule_at(i); i++) {
        const struct rule *rule = rule_at(i);
        assert_ptr_equal(rule_find(rule->name), rule);
        assert_int_equal(rule_index(rule), i);
        assert_true(has_recipe(full_recipes, rule->name, NULL));
        for (const struct hyper_spec *hyper = rule->hypers; hyper->name; hyper++)
            if (!has_recipe(recipes, rule->name, hyper->name) &&
                !is_of_whole_matrices(rule, hyper->name))
                fail_msg("add %s's %s to recipes.c and reference.c", rule->name, hyper->name);
    }
    assert_null(rule_find("adamx"));
}

TEST(a_nan_gradient_reaches_its_weight_and_no_other) {
    for (const struct recipe *recipe = recipes; recipe->rule; recipe++) {
        for (unsigned c = 0; c < DTYPE_COUNT * DTYPE_COUNT; c++) {
            FOR_EACH_ISA(isa) {
                struct tensor t = tensor_new(
                    with_combination((struct tensor_spec){.recipe = recipe, .count = COUNT}, c));
                for (size_t i = 1; i < COUNT; i += 9)
                    element_set(t.spec.gradient_dtype, t.values, i, NAN);
                tensor_update(&t, isa, 1);
                for (size_t i = 0; i < COUNT; i++)
                    if (!isnan(element_get(t.spec.dtype, t.weights, i)) == (i % 9 == 1))
                        fail_msg("%s on %s: weight %zu", spec_label(&t.spec), isa_name(isa), i);
                tensor_free(&t);
            }
        }
    }
}

static void leave_absent(struct tensor *t, size_t i) {
    if (t->values)
        element_set(t->spec.gradient_dtype, t->values, i, ABSENT_GRADIENT);
    if (t->accumulated)
        t->accumulated[i] = ABSENT_GRADIENT;
}

static void check_absent_elements(struct tensor_spec spec, enum isa isa, uint64_t step) {
    struct tensor t = tensor_new(spec);
    if (step > 1)
        tensor_update(&t, isa, step - 1);
    t.unscale = 0.3F;
    t.factor = 0.7F;
    float masters[COUNT];
    float slots[COUNT][RULE_MAX_SLOTS] = {0};
    for (size_t i = 0; i < COUNT; i++) {
        if (i % 3)
            leave_absent(&t, i);
        masters[i] = step > 1 ? tensor_master(&t, i) : element_get(spec.dtype, t.weights, i);
        for (unsigned s = 0; s < RULE_MAX_SLOTS; s++)
            slots[i][s] = t.slots[s] ? t.slots[s][i] : 0;
    }
    tensor_update(&t, isa, step);
    for (size_t i = 0; i < COUNT; i++) {
        bool kept = tensor_master(&t, i) == masters[i];
        for (unsigned s = 0; s < RULE_MAX_SLOTS; s++)
            kept &= !t.slots[s] || t.slots[s][i] == slots[i][s];
        if (kept != (i % 3 != 0))
            fail_msg("%s on %s: element %zu", spec_label(&t.spec), isa_name(isa), i);
    }
    tensor_free(&t);
}

TEST(an_absent_gradient_leaves_its_element_alone) {
    static const struct recipe lazy[] = {
        {"sparse_adam", {{"lr", 0.1}}},
        {"sparse_adam", {{"lr", 0.1}, {"maximize", 1}, {"eps", 0}}},
        {"sgd", {{"lr", 0.1}, {"maximize", 1}}},
        {"adagrad", {{"lr", 0.1}}},
        {"adagrad", {{"lr", 0.1}, {"eps", 0}}},
        {"adagrad", {{"lr", 0.1}, {"maximize", 1}, {"eps", 0}}},
    };
    for (size_t r = 0; r < LENGTH(lazy); r++) {
        for (unsigned c = 0; c < COMBINATIONS; c++) {
            const struct tensor_spec spec = {.recipe = &lazy[r], .count = COUNT, .seed = c};
            FOR_EACH_ISA(isa) {
                check_absent_elements(with_combination(spec, c), isa, 1);
                check_absent_elements(with_combination(spec, c), isa, 2);
            }
        }
    }
}

/* A row that was looked up is stepped, whatever its gradient is. */
TEST(a_gradient_of_zero_is_not_absent) {
    for (const struct recipe *recipe = recipes; recipe->rule; recipe++) {
        if (rule_find(recipe->rule)->takes != TAKES_ROWS)
            continue;
        FOR_EACH_ISA(isa) {
            struct pair p = pair_new((struct tensor_spec){.recipe = recipe});
            step_and_check(&p, isa, 1);
            memset(p.tensor.values, 0, COUNT * sizeof(float));
            step_and_check(&p, isa, 2);
            tensor_free(&p.tensor);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_option_matches_on_every_isa),
        cmocka_unit_test(every_dtype_and_gradient_source_matches_when_scaled),
        cmocka_unit_test(gradients_as_small_as_eps_match),
        cmocka_unit_test(zero_gradients_match),
        cmocka_unit_test(late_steps_match),
        cmocka_unit_test(every_option_moves_weights_far_beyond_the_tolerance),
        cmocka_unit_test(every_rule_and_option_has_a_recipe),
        cmocka_unit_test(a_nan_gradient_reaches_its_weight_and_no_other),
        cmocka_unit_test(an_absent_gradient_leaves_its_element_alone),
        cmocka_unit_test(a_gradient_of_zero_is_not_absent),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

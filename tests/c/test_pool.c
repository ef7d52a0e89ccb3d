/* The pool's accounts, and the cgroup limit behind its default capacity. */
#include <ftw.h>
#include <stdio.h>
#include <sys/stat.h>

#include "daemon/memory/pool.h"
#include "tests/c/testing.h"

static char directory[] = "/tmp/gradd-test-XXXXXX";

static int enter_directory(void **state) {
    (void)state;
    return !mkdtemp(directory) || chdir(directory) || mkdir("job", 0700) || mkdir("job/step", 0700);
}

static int remove_one(const char *path, const struct stat *info, int type, struct FTW *walk) {
    (void)info;
    (void)type;
    (void)walk;
    return remove(path);
}

static int remove_directory(void **state) {
    (void)state;
    return nftw(directory, remove_one, 4, FTW_DEPTH | FTW_PHYS);
}

static void put(const char *path, const char *text) {
    FILE *file = fopen(path, "we");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

TEST(the_lowest_limit_of_a_cgroup_and_its_ancestors_counts) {
    put("membership", "4:memory:/other\n0::/job/step\n");
    assert_int_equal(cgroup_memory_limit("membership", "."), UINT64_MAX);
    put("job/step/memory.max", "max\n");
    assert_int_equal(cgroup_memory_limit("membership", "."), UINT64_MAX);
    put("job/memory.max", "8589934592\n");
    assert_int_equal(cgroup_memory_limit("membership", "."), 8192 * MIB);
    put("job/step/memory.max", "3000\n");
    assert_int_equal(cgroup_memory_limit("membership", "."), 3000);
    put("memory.max", "2000\n");
    assert_int_equal(cgroup_memory_limit("membership", "."), 2000);

    put("membership", "0::/\n"); /* as a container sees it */
    assert_int_equal(cgroup_memory_limit("membership", "."), 2000);
    put("membership", "4:memory:/job\n");
    assert_int_equal(cgroup_memory_limit("membership", "."), UINT64_MAX);
    assert_int_equal(cgroup_memory_limit("missing", "."), UINT64_MAX);
}

TEST(a_pool_fills_to_the_byte) {
    struct pool pool;
    pool_init(&pool, &(struct level_config){"ram", LEVEL_HOST, .capacity_mb = 1});
    assert_ok(pool_charge(&pool, MIB - 1, NULL));
    assert_int_equal(pool_charge(&pool, 2, NULL), GRADD_RESOURCE_EXHAUSTED);
    assert_int_equal(pool_charge(&pool, UINT64_MAX, NULL), GRADD_RESOURCE_EXHAUSTED);
    assert_ok(pool_charge(&pool, 1, NULL));
    pool_refund(&pool, MIB);
    assert_int_equal(pool.used, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_lowest_limit_of_a_cgroup_and_its_ancestors_counts),
        cmocka_unit_test(a_pool_fills_to_the_byte),
    };
    return cmocka_run_group_tests(tests, enter_directory, remove_directory);
}

/* Text from users and for users. */
#include <string.h>

#include "common/text.h"
#include "tests/c/testing.h"

TEST(only_well_formed_utf8_passes) {
    assert_true(text_is_utf8(""));
    assert_true(text_is_utf8("a\n\xc3\xa9\xe6\xa8\xa1\xf4\x8f\xbf\xbf"));
    static const char *const malformed[] = {
        "\x80",
        "\xc3",
        "\xe6\xa8",
        "\xc3(",
        "\xc0\xaf",
        "\xe0\x80\xaf",
        "\xf0\x80\x80\xaf",
        "\xed\xa0\x80",
        "\xf4\x90\x80\x80",
        "\xff",
    };
    for (size_t i = 0; i < COUNT_OF(malformed); i++)
        assert_false(text_is_utf8(malformed[i]) || text_is_printable(malformed[i]));
}

TEST(what_steers_a_terminal_is_escaped) {
    static const char *const cases[][2] = {
        {"a\x1b[2J\r\n", "a\\x1b[2J\\x0d\\x0a"},
        {"\x7f\xc2\x9b", "\\x7f\\xc2\\x9b"},
        {"\xe2\x80\xa8", "\\xe2\\x80\\xa8"},
        {"\xff\xc3\xa9", "\\xff\xc3\xa9"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char out[64];
        text_printable(out, sizeof out, cases[i][0]);
        assert_string_equal(out, cases[i][1]);
        assert_false(text_is_printable(cases[i][0]));
        assert_true(text_is_printable(out));
    }
}

TEST(text_is_cut_between_characters) {
    static const char whole[] = "a\xe6\xa8\xa1\\x0ab";
    static const size_t lengths[] = {0, 1, 1, 1, 4, 4, 4, 4, 8, 9, 9};
    for (size_t size = 1; size <= COUNT_OF(lengths); size++) {
        char *out = malloc(size); /* of the exact size, for ASan */
        text_printable(out, size, "a\xe6\xa8\xa1\nb");
        assert_int_equal(strlen(out), lengths[size - 1]);
        assert_int_equal(strncmp(out, whole, lengths[size - 1]), 0);
        free(out);
    }
}

#define assert_reads(value, expected) assert_int_equal(strcmp((value).text, (expected)), 0)

TEST(sizes_and_times_get_a_unit) {
    assert_reads(text_bytes(0), "0 B");
    assert_reads(text_bytes(1023), "1023 B");
    assert_reads(text_bytes(1536 * MIB), "1.5 GiB");
    assert_reads(text_bytes(UINT64_MAX), "16.0 EiB");
    assert_reads(text_seconds(0), "0 us");
    assert_reads(text_seconds(250e-6), "250 us");
    assert_reads(text_seconds(1.2), "1.2 s");
    assert_reads(text_seconds(12600), "3.5 h");
    assert_reads(text_seconds(3650 * 86400.0), "3650 d");
}

TEST(a_list_stops_at_its_buffers_end) {
    char list[9] = "";
    for (int i = 0; i < 4; i++)
        text_list_add(list, sizeof list, "abcd");
    assert_string_equal(list, "abcd, ab");
}

TEST(words_match_whatever_their_case_and_separators) {
    assert_true(text_same_word("CpuOffloading", "cpu_offloading"));
    assert_true(text_same_word("TOP-K", "top_k"));
    assert_false(text_same_word("top k", "top_k"));
    assert_false(text_same_word("top", "top_k"));
    assert_int_equal(text_distance("Max-Jobs", "max_jobs"), 0);
    assert_int_equal(text_distance("kitten", "sitting"), 3);
    assert_int_equal(text_distance("", "abc"), 3);
    char huge[4096] = {0};
    memset(huge, 'x', sizeof huge - 1);
    assert_true(text_distance(huge, "x") > 64 && text_distance("x", huge) > 64);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_well_formed_utf8_passes),
        cmocka_unit_test(what_steers_a_terminal_is_escaped),
        cmocka_unit_test(text_is_cut_between_characters),
        cmocka_unit_test(sizes_and_times_get_a_unit),
        cmocka_unit_test(a_list_stops_at_its_buffers_end),
        cmocka_unit_test(words_match_whatever_their_case_and_separators),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

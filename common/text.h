/* Text from users and for users. Any thread. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

bool text_is_utf8(const char *text);

/* Whether the text is UTF-8 that cannot move a terminal's cursor or reorder its line. */
bool text_is_printable(const char *text);

/* Copies the text with every other byte as \xNN, cut between characters to fit `size` (> 0). */
void text_printable(char *out, size_t size, const char *text);

/* The same from an array of up to 4096 bytes that may lack its NUL, or be changing. */
void text_printable_from(char *out, size_t size, const char *array, size_t array_size);

/* Returned by value, so that it can stand in a printf: text_bytes(n).text. */
struct short_text {
    char text[32];
};

/* "512 B", "1.5 GiB" */
struct short_text text_bytes(uint64_t bytes);
/* "250 us", "1.2 s", "3.5 h" */
struct short_text text_seconds(double seconds);

/* Appends to the list in `out`, after a comma if it is not empty. */
void text_list_add(char *out, size_t size, const char *item);

/* Equality, whatever the letter case, `_` or `-`. */
bool text_same_word(const char *a, const char *b);

/* How many edits make two words the same in that sense; large for very long ones. */
size_t text_distance(const char *a, const char *b);

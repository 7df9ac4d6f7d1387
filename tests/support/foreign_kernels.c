/* Runs the CPU kernels' programs in a process of its own, which may be emulated or sanitized.
 *
 * A request is a count of regions of the caller's memory, each as address, size and bytes, and then a
 * program. The reply is a failure's length and text, and the regions as the program left them. */
#include <stdio.h>
#include <stdlib.h>

#include "program.h"

const char OUT_OF_MEMORY[] = "out of memory";

static uint64_t read_number(void) {
    uint64_t number;
    if (!fread(&number, sizeof number, 1, stdin)) exit(0);
    return number;
}

/* In an allocation of exactly that size, so that a sanitizer sees any access outside it. */
static char *read_bytes(size_t size) {
    void *bytes;
    if (posix_memalign(&bytes, 64, size) || fread(bytes, 1, size, stdin) != size) exit(1);
    return bytes;
}

int main(void) {
    static struct pool *pool;
    pool = pool_start(3);
    for (;;) {
        uint64_t count = read_number(), addresses[count], sizes[count];
        char *copies[count];
        for (uint64_t i = 0; i < count; i++) {
            addresses[i] = read_number();
            copies[i] = read_bytes(sizes[i] = read_number());
        }
        uint64_t size = read_number(), *words = (uint64_t *)read_bytes(size);
        for (uint64_t *word = words; word < words + size / 8; word++) {
            uint64_t i = 0;
            while (i < count && *word - addresses[i] >= sizes[i]) i++;
            if (i < count) *word = (uintptr_t)copies[i] + (*word - addresses[i]);
        }

        pool_enter(pool);
        failure failed = ENTRY(pool, (const char *)words, size);
        pool_leave(pool);

        uint64_t length = failed ? strlen(failed) : 0;
        fwrite(&length, sizeof length, 1, stdout);
        if (failed) fputs(failed, stdout);
        for (uint64_t i = 0; i < count; i++) {
            fwrite(copies[i], 1, sizes[i], stdout);
            free(copies[i]);
        }
        fflush(stdout);
        free(words);
    }
}

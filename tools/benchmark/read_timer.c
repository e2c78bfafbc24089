/* Prints the seconds that it takes to open a file and go through it in one way.
 *
 *     read-timer read|mmap FILE    one thread, from end to end
 *     read-timer random FILE       one thread, reading 4 KiB here and there
 *     read-timer slices FILE PLAN  8 threads, each copying its eighth of every tensor out of a mapping
 *     read-timer load FILE         every processor, reading it into new memory
 *
 * PLAN is three 64-bit numbers a tensor: its offset, its rows and the bytes of a row. Each row is cut in
 * eight. */

#include "timing.h"

#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

enum { CHUNK_BYTES = 1 << 20, PAGE_BYTES = 4096, RANDOM_READS = 2000, SLICES = 8, MOST_THREADS = 16 };

struct input {
    int descriptor;
    size_t size;
};

static struct input file, plan;
static size_t threads = 1;

static struct input open_input(const char *path)
{
    struct stat status;
    int descriptor = open(path, O_RDONLY);
    if (descriptor < 0 || fstat(descriptor, &status) != 0)
        err(1, "%s", path);
    return (struct input){ descriptor, (size_t)status.st_size };
}

/* Private, as safetensors makes it, and left in place, as a loaded model leaves it. */
static void *map(struct input input)
{
    int flags = input.descriptor < 0 ? MAP_ANONYMOUS : 0;
    void *mapping = mmap(NULL, input.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | flags, input.descriptor, 0);
    if (mapping == MAP_FAILED)
        err(1, "mmap");
    return mapping;
}

static void read_fully(void *out, size_t size, size_t offset)
{
    if (pread(file.descriptor, out, size, (off_t)offset) != (ssize_t)size)
        err(1, "cannot read %zu bytes at %zu", size, offset);
}

static void read_all(size_t thread)
{
    static _Alignas(PAGE_BYTES) char buffer[CHUNK_BYTES];
    (void)thread;
    for (size_t offset = 0; offset < file.size; offset += CHUNK_BYTES)
        read_fully(buffer, MIN(CHUNK_BYTES, file.size - offset), offset);
}

static void touch_every_page(size_t thread)
{
    const volatile char *bytes = map(file);
    (void)thread;
    for (size_t offset = 0; offset < file.size; offset += PAGE_BYTES)
        (void)bytes[offset];
}

static void read_at_random(size_t thread)
{
    char page[PAGE_BYTES];
    unsigned short seed[3] = { 1, 2, (unsigned short)thread };
    for (int i = 0; i < RANDOM_READS; i++)
        read_fully(page, sizeof page, (size_t)nrand48(seed) % (file.size / PAGE_BYTES) * PAGE_BYTES);
}

static void copy_slices(size_t thread)
{
    const char *bytes = map(file);
    char *out = map((struct input){ -1, CHUNK_BYTES });
    const struct {
        uint64_t offset, rows, row_bytes;
    } *tensors = map(plan);
    for (size_t i = 0; i < plan.size / sizeof *tensors; i++)
        for (uint64_t row = 0, size = tensors[i].row_bytes / SLICES; row < tensors[i].rows; row++)
            for (uint64_t done = 0; done < size; done += CHUNK_BYTES)
                memcpy(out, bytes + tensors[i].offset + row * tensors[i].row_bytes + thread * size + done,
                       MIN(CHUNK_BYTES, size - done));
}

static void load_share(size_t thread)
{
    size_t start = file.size * thread / threads, size = file.size * (thread + 1) / threads - start;
    char *out = map((struct input){ -1, size });
    madvise(out, size, MADV_HUGEPAGE);
    for (size_t done = 0; done < size; done += CHUNK_BYTES)
        read_fully(out + done, MIN(CHUNK_BYTES, size - done), start + done);
}

static void (*way)(size_t thread);

static void *run_thread(void *index)
{
    way(*(const size_t *)index);
    return NULL;
}

int main(int argc, char **argv)
{
    const struct {
        const char *name;
        void (*run)(size_t thread);
        size_t threads;
        int argc;
    } ways[] = { { "read", read_all, 1, 3 },
                 { "mmap", touch_every_page, 1, 3 },
                 { "random", read_at_random, 1, 3 },
                 { "slices", copy_slices, SLICES, 4 },
                 { "load", load_share, MIN(MOST_THREADS, (size_t)sysconf(_SC_NPROCESSORS_ONLN)), 3 } };
    for (size_t i = 0; i < sizeof ways / sizeof *ways; i++)
        if (argc == ways[i].argc && strcmp(argv[1], ways[i].name) == 0) {
            way = ways[i].run;
            threads = ways[i].threads;
        }
    if (!way)
        errx(2, "usage: read-timer read|mmap|random|load FILE, or read-timer slices FILE PLAN");
    if (argc == 4)
        plan = open_input(argv[3]);

    double start = now_seconds();
    file = open_input(argv[2]);
    pthread_t running[MOST_THREADS];
    size_t indices[MOST_THREADS], count = threads;
    for (size_t i = 0; i < count; i++) {
        indices[i] = i;
        if (pthread_create(&running[i], NULL, run_thread, &indices[i]) != 0)
            errx(1, "cannot start a thread");
    }
    for (size_t i = 0; i < count; i++)
        pthread_join(running[i], NULL);
    printf("%.6f\n", now_seconds() - start);
    return 0;
}

/* Prints the seconds that one thread takes to open a file and go through it once.
 *
 *     read-timer read|mmap FILE */

#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static double now_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Both passes return how many bytes they went through, or -1 with errno set. */
static off_t read_all(int file)
{
    static _Alignas(4096) char buffer[1 << 20];
    off_t total = 0;
    ssize_t got;
    while ((got = read(file, buffer, sizeof buffer)) > 0)
        total += got;
    return got < 0 ? -1 : total;
}

/* The mapping is private, as safetensors makes it, and is left in place, as a loaded model leaves it. */
static off_t touch_every_page(int file, off_t size)
{
    void *mapping = mmap(NULL, (size_t)size, PROT_READ, MAP_PRIVATE, file, 0);
    if (mapping == MAP_FAILED)
        return -1;
    const volatile char *bytes = mapping;
    long page_bytes = sysconf(_SC_PAGESIZE);
    for (off_t offset = 0; offset < size; offset += page_bytes)
        (void)bytes[offset];
    return size;
}

int main(int argc, char **argv)
{
    bool mapped = argc == 3 && strcmp(argv[1], "mmap") == 0;
    if (argc != 3 || (!mapped && strcmp(argv[1], "read") != 0)) {
        fputs("usage: read-timer read|mmap FILE\n", stderr);
        return 2;
    }
    const char *path = argv[2];

    double start = now_seconds();
    struct stat status;
    int file = open(path, O_RDONLY);
    if (file < 0 || fstat(file, &status) != 0) {
        perror(path);
        return 1;
    }
    off_t covered = mapped ? touch_every_page(file, status.st_size) : read_all(file);
    double seconds = now_seconds() - start;

    if (covered < 0) {
        perror(path);
        return 1;
    }
    if (covered != status.st_size) {
        fprintf(stderr, "%s: got %lld of %lld bytes\n", path, (long long)covered, (long long)status.st_size);
        return 1;
    }
    printf("%.6f\n", seconds);
    return 0;
}

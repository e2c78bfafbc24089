#include "injection.h"

#include <errno.h>
#include <execinfo.h>
#include <stdlib.h>
#include <sys/types.h>
#include <xxhash.h>

enum { SITE_FRAMES = 10 };

void *real_malloc(size_t size) __asm__("__interceptor_malloc");
void *real_calloc(size_t count, size_t size) __asm__("__interceptor_calloc");
void *real_realloc(void *memory, size_t size) __asm__("__interceptor_realloc");
ssize_t real_pread(int descriptor, void *out, size_t size, off_t offset) __asm__("__real_pread64");
ssize_t failing_pread(int descriptor, void *out, size_t size, off_t offset) __asm__("__wrap_pread64");
void print_stack(void) __asm__("__sanitizer_print_stack_trace");

uint64_t injection_sites[MOST_CALLS];
bool injection_shows_stack;
static _Atomic bool is_counting;
static _Atomic size_t calls;
static size_t failing;

void injection_start(size_t failing_call)
{
    backtrace(&(void *){ NULL }, 1); /* its first call allocates */
    failing = failing_call;
    calls = 0;
    is_counting = true;
}

size_t injection_stop(void)
{
    is_counting = false;
    return calls;
}

static uint64_t current_site(void)
{
    void *frames[SITE_FRAMES];
    return XXH3_64bits(frames, sizeof *frames * (size_t)backtrace(frames, SITE_FRAMES));
}

static bool fails(int number)
{
    if (!is_counting)
        return false;
    size_t call = calls++;
    if (failing == NO_CALL && call < MOST_CALLS)
        injection_sites[call] = current_site();
    if (call != failing)
        return false;
    if (injection_shows_stack)
        print_stack();
    errno = number;
    return true;
}

void *malloc(size_t size)
{
    return fails(ENOMEM) ? NULL : real_malloc(size);
}

void *calloc(size_t nmemb, size_t size)
{
    return fails(ENOMEM) ? NULL : real_calloc(nmemb, size);
}

void *realloc(void *ptr, size_t size)
{
    return fails(ENOMEM) ? NULL : real_realloc(ptr, size);
}

ssize_t failing_pread(int descriptor, void *out, size_t size, off_t offset)
{
    return fails(EIO) ? -1 : real_pread(descriptor, out, size, offset);
}

#include "injection.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/types.h>

enum { SITE_FRAMES = 7 };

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
static _Thread_local uintptr_t stack_top;

void injection_start(size_t failing_call)
{
    stack_top = (uintptr_t)__builtin_frame_address(0);
    failing = failing_call;
    calls = 0;
    is_counting = true;
}

size_t injection_stop(void)
{
    is_counting = false;
    return calls;
}

struct frame {
    const struct frame *outer;
    uintptr_t return_address;
};

/* A library without frame pointers ends the walk, or adds a number that only makes more sites. */
static uint64_t site_of(const struct frame *frame)
{
    uint64_t hash = 0;
    for (int depth = 0; depth < SITE_FRAMES; depth++, frame = frame->outer) {
        hash = (hash ^ frame->return_address) * UINT64_C(0x9e3779b97f4a7c15);
        uintptr_t outer = (uintptr_t)frame->outer;
        if (outer <= (uintptr_t)frame || outer >= stack_top || outer % sizeof outer)
            break;
    }
    return hash;
}

static bool fails(const void *frame, int number)
{
    if (!is_counting)
        return false;
    size_t call = calls++;
    if (failing == NO_CALL && call < MOST_CALLS)
        injection_sites[call] = site_of(frame);
    if (call != failing)
        return false;
    if (injection_shows_stack)
        print_stack();
    errno = number;
    return true;
}

void *malloc(size_t size)
{
    return fails(__builtin_frame_address(0), ENOMEM) ? NULL : real_malloc(size);
}

void *calloc(size_t nmemb, size_t size)
{
    return fails(__builtin_frame_address(0), ENOMEM) ? NULL : real_calloc(nmemb, size);
}

void *realloc(void *ptr, size_t size)
{
    return fails(__builtin_frame_address(0), ENOMEM) ? NULL : real_realloc(ptr, size);
}

ssize_t failing_pread(int descriptor, void *out, size_t size, off_t offset)
{
    return fails(__builtin_frame_address(0), EIO) ? -1 : real_pread(descriptor, out, size, offset);
}

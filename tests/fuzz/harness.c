/* libFuzzer's entry points. The first two arguments are --TARGET and the corpus, or inputs to replay. */
#include "harness.h"

#include "base/text.h"
#include "io/path.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>
#include <unistd.h>

/* Of processor time, since libFuzzer's own limit counts the waits on a busy machine. */
enum { MOST_SECONDS_FOR_AN_INPUT = 5 };

struct arena lasting;
struct error harness_error;
const char *scratch_folder;
static const char *corpus_folder;
static const struct target *chosen;

void harness_fail(const char *what)
{
    fprintf(stderr, "not so: %s\n%s\n", what, harness_error.message);
    abort();
}

const char *harness_path(const char *folder, const char *name)
{
    const char *path = arena_format(&lasting, &harness_error, "%s/%s", folder, name);
    REQUIRE(path);
    return path;
}

void harness_write(const char *path, struct cursor content)
{
    int descriptor = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);
    REQUIRE(descriptor >= 0 && write(descriptor, content.next, content.left) == (ssize_t)content.left);
    close(descriptor);
}

void harness_add_seed(struct cursor content)
{
    static unsigned count;
    if (corpus_folder)
        harness_write(harness_path(corpus_folder, arena_format(&lasting, &harness_error, "seed-%u", count++)),
                      content);
}

static void offer(const struct target *target, const char *name)
{
    if (!name)
        puts(target->name);
    else if (text_equals(target->name, name))
        chosen = target;
}

static void on_slow_input(int signal_number)
{
    (void)signal_number;
    abort();
}

int LLVMFuzzerInitialize(const int *count, char ***arguments)
{
    const char *name = *count > 2 ? text_after((*arguments)[1], "--") : NULL;
    offer(&zip_target, name);
    offer(&pickle_target, name);
    offer(&safetensors_target, name);
    offer(&yaml_target, name);
    for (const struct target *target = format_targets; target->name; target++)
        offer(target, name);
    if (!name)
        exit(0);
    REQUIRE(chosen && (scratch_folder = getenv("FUZZ_SCRATCH")));
    corpus_folder = path_is_folder((*arguments)[2]) ? (*arguments)[2] : NULL;
    setenv("HF_HUB_CACHE", scratch_folder, true);
    signal(SIGPROF, on_slow_input);
    chosen->start(chosen);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    setitimer(ITIMER_PROF, &(struct itimerval){ .it_value.tv_sec = MOST_SECONDS_FOR_AN_INPUT }, NULL);
    struct fault_watch watch; /* no input may run the program out of memory or descriptors */
    fault_watch_start(&watch);
    chosen->run((struct cursor){ data, size });
    REQUIRE(fault_watch_end(&watch, true, &harness_error));
    setitimer(ITIMER_PROF, &(struct itimerval){ 0 }, NULL);
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed)
{
    return chosen->mutate ? chosen->mutate(data, size, most, seed) : LLVMFuzzerMutate(data, size, most);
}

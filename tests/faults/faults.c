/* Fails each allocation and each read in turn, while cases are read, exported and verified. The outcome must
 * be that of an undisturbed run or an error that tells the truth, and nothing may leak.
 *
 *   ckptfs-faults every|sites SCRATCH_FOLDER CASE...
 *
 * `sites` fails only the first call from each place in the code. */
#include "ckptfs.h"
#include "injection.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

enum { MOST_ENTRIES = 64, MOST_DESCRIPTORS = 64, SITE_SLOTS = 1 << 20, MOST_COMPLAINTS = 20 };

size_t allocated_bytes(void) __asm__("__sanitizer_get_current_allocated_bytes");

struct outcome {
    bool is_done, has_leaked;
    uint64_t digest;
    struct ckptfs_error error;
};

typedef void command(struct outcome *outcome);

static char source[PATH_MAX], target[PATH_MAX], chunk[1 << 20];
static const char *scratch_folder;
static struct ckptfs_options options = { .threads = 1, .device = CKPTFS_DEVICE_CPU };

struct listing {
    size_t count;
    char names[MOST_ENTRIES][NAME_MAX + 1];
};

static void note_entry(void *context, const char *name, const struct stat *status)
{
    struct listing *listing = context;
    (void)status;
    if (listing->count == MOST_ENTRIES)
        abort();
    snprintf(listing->names[listing->count++], sizeof *listing->names, "%s", name);
}

static bool digest_file(const struct ckptfs_node *file, struct outcome *outcome)
{
    struct ckptfs_reader *reader = ckptfs_reader_open(file, &outcome->error);
    size_t size = sizeof chunk;
    bool is_read = reader != NULL;
    for (uint64_t offset = 0; is_read && size == sizeof chunk; offset += size)
        if ((is_read = ckptfs_read(reader, offset, &size, chunk, &outcome->error)))
            outcome->digest = XXH3_64bits_withSeed(chunk, size, outcome->digest);
    ckptfs_reader_close(reader);
    return is_read;
}

static bool digest_tree(const struct ckptfs_node *node, struct outcome *outcome)
{
    struct listing listing = { 1, { ".ckptfs" } };
    struct stat status;
    ckptfs_stat(node, &status);
    if (!S_ISDIR(status.st_mode))
        return !S_ISREG(status.st_mode) || digest_file(node, outcome);
    if (!ckptfs_enter(node, &outcome->error))
        return false;
    ckptfs_list(node, note_entry, &listing);
    for (size_t i = 0; i < listing.count; i++) {
        const struct ckptfs_node *child = ckptfs_lookup(node, listing.names[i]);
        outcome->digest = XXH3_64bits_withSeed(listing.names[i], strlen(listing.names[i]), outcome->digest);
        if (child && !digest_tree(child, outcome))
            return false;
    }
    return true;
}

static void read_all(struct outcome *outcome)
{
    options.is_served_lazily = true;
    options.hides_other_views = false;
    struct ckptfs *checkpoint = ckptfs_open(source, &options, &outcome->error);
    outcome->is_done = checkpoint && digest_tree(ckptfs_root(checkpoint), outcome);
    ckptfs_close(checkpoint);
}

static void export_all(struct outcome *outcome)
{
    options.is_served_lazily = false;
    options.hides_other_views = true;
    struct ckptfs *checkpoint = ckptfs_open(source, &options, &outcome->error);
    outcome->is_done = checkpoint && ckptfs_export(checkpoint, target, &outcome->error);
    ckptfs_close(checkpoint);
}

static bool names_the_fault(const char *text)
{
    return strstr(text, "out of memory") || strstr(text, "Cannot allocate memory") ||
           strstr(text, "Input/output error") || strstr(text, "could not be read");
}

/* A report may also hold the fault as a finding. */
static void verify_all(struct outcome *outcome)
{
    char *report = ckptfs_verify(source, &options, &outcome->error);
    outcome->is_done = report && !names_the_fault(report);
    if (outcome->is_done)
        outcome->digest = XXH3_64bits(report, strlen(report));
    else if (report)
        outcome->error = (struct ckptfs_error){ CKPTFS_FAILED, "out of memory, or a failed read", "" };
    free(report);
}

static uint64_t written_digest; /* nftw passes no context */

static int digest_and_remove(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status;
    if (!place->level)
        return 0;
    uint64_t digest = XXH3_64bits(path, strlen(path));
    int descriptor = kind == FTW_F ? open(path, O_RDONLY) : -1;
    for (ssize_t size; descriptor >= 0 && (size = read(descriptor, chunk, sizeof chunk)) > 0;)
        digest = XXH3_64bits_withSeed(chunk, (size_t)size, digest);
    close(descriptor);
    written_digest += digest;
    return remove(path);
}

static size_t open_descriptors(void)
{
    size_t count = 0;
    for (int descriptor = 0; descriptor < MOST_DESCRIPTORS; descriptor++)
        count += fcntl(descriptor, F_GETFD) != -1;
    return count;
}

/* Returns what is wrong, or NULL. */
static const char *try(command *run, size_t failing_call, struct outcome *outcome, size_t *calls)
{
    size_t bytes = allocated_bytes(), descriptors = open_descriptors();
    *outcome = (struct outcome){ 0 };
    injection_start(failing_call);
    run(outcome);
    *calls = injection_stop();
    outcome->has_leaked = allocated_bytes() > bytes || open_descriptors() > descriptors;
    bool has_target = access(target, F_OK) == 0;
    written_digest = 0;
    if (nftw(scratch_folder, digest_and_remove, 8, FTW_DEPTH | FTW_PHYS) != 0)
        abort();
    outcome->digest += written_digest;
    if (outcome->has_leaked)
        return "it leaks";
    if (!outcome->is_done && has_target)
        return "it leaves a folder that looks whole";
    return outcome->is_done ||
                   (outcome->error.status == CKPTFS_FAILED && names_the_fault(outcome->error.message))
               ? NULL
               : "its error names another cause";
}

static bool is_new_site(uint64_t site)
{
    static uint64_t seen[SITE_SLOTS];
    size_t slot = (site >> 32) % SITE_SLOTS;
    while (seen[slot] && seen[slot] != site)
        slot = (slot + 1) % SITE_SLOTS;
    bool is_new = !seen[slot];
    seen[slot] = site;
    return is_new;
}

/* Returns the number of complaints. */
static size_t fail_in_turn(const char *name, command *run, bool takes_every_call)
{
    struct outcome expected, outcome;
    size_t calls, ignored, failed = 0, complaints = 0;
    try(run, NO_CALL, &expected, &calls); /* the libraries allocate some things once */
    if (try(run, NO_CALL, &expected, &calls) || !expected.is_done || calls > MOST_CALLS) {
        fprintf(stderr, "%s: %s fails undisturbed: %s\n", source, name, expected.error.message);
        return 1;
    }
    for (size_t call = 0; call < calls && complaints < MOST_COMPLAINTS; call++) {
        if (!takes_every_call && !is_new_site(injection_sites[call]))
            continue;
        const char *complaint = try(run, call, &outcome, &ignored);
        if (outcome.has_leaked) /* a real leak recurs; what the C library keeps for a thread does not */
            complaint = try(run, call, &outcome, &ignored);
        failed++;
        if (!complaint && outcome.is_done && outcome.digest != expected.digest)
            complaint = "it gives other bytes";
        if (!complaint)
            continue;
        fprintf(stderr, "%s: %s: %s if call %zu fails: %s\n", source, name, complaint, call,
                outcome.error.message);
        injection_shows_stack = true;
        try(run, call, &outcome, &ignored);
        injection_shows_stack = false;
        complaints++;
    }
    printf("%s: %s: failed %zu of %zu calls\n", source, name, failed, calls);
    fflush(stdout);
    return complaints;
}

int main(int count, char **arguments)
{
    static char base[PATH_MAX];
    if (count < 4)
        return CKPTFS_USAGE;
    bool takes_every_call = strcmp(arguments[1], "every") == 0;
    size_t complaints = 0;
    scratch_folder = arguments[2];
    snprintf(target, sizeof target, "%s/model", scratch_folder);
    for (int i = 3; i < count; i++) {
        snprintf(source, sizeof source, "%s/checkpoint", arguments[i]);
        snprintf(base, sizeof base, "%s/base", arguments[i]);
        options.base = access(base, F_OK) == 0 ? base : NULL;
        complaints += fail_in_turn("read", read_all, takes_every_call);
        complaints += fail_in_turn("export", export_all, takes_every_call);
        complaints += fail_in_turn("verify", verify_all, takes_every_call);
    }
    return complaints != 0;
}

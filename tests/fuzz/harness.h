/* What every fuzz target is given. */
#pragma once

#include "base/arena.h"
#include "base/cursor.h"

struct format;

struct target {
    const char *name;
    void (*start)(const struct target *target); /* writes the seeds */
    void (*run)(struct cursor input);
    size_t (*mutate)(uint8_t *input, size_t size, size_t most, unsigned seed); /* or NULL for libFuzzer's */
    const struct format *format;
};

extern const struct target zip_target, pickle_target, safetensors_target, yaml_target;
/* Ends with one that has no name. */
extern const struct target format_targets[];

/* For what lives as long as the process. */
extern struct arena lasting;
extern struct error harness_error;
extern const char *scratch_folder;

_Noreturn void harness_fail(const char *what);
#define REQUIRE(condition) ((condition) ? (void)0 : harness_fail(#condition))

const char *harness_path(const char *folder, const char *name);
void harness_write(const char *path, struct cursor content);
void harness_add_seed(struct cursor content);

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);

/* From what the user named to the folder that a reader takes. */
#pragma once

#include "format/format.h"

struct locate_request {
    const char *source, *tag, *key;
    const char *const *also;
    size_t also_count;
    bool stops_at_run; /* rather than take its latest checkpoint; `format` is then NULL */
};

struct location {
    const struct format *format;
    const struct folder *shards;
    VECTOR(const struct folder *) trail; /* from the checkpoint's own folder down to the shards */
    const struct folder *run; /* set if the source was a run, and its latest checkpoint was taken */
    bool is_file, has_used_key;
    bool has_found_nothing; /* why it failed: the source is absent, or holds nothing known */
};

bool locate(const struct locate_request *request, struct location *location, struct file_set *files,
            struct arena *arena, struct error *error);

/* The one word in a file such as `latest`, less what editors and shells put around it. */
const char *locate_read_word(const char *path, struct file_set *files, struct arena *arena,
                             struct error *error);

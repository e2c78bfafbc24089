/* Loads through the engine alone, for a machine that lacks the format readers' libraries. recipes.py has
 * listed where the tensors lie, as a program that leaves one array on a stack for each target:
 *
 *     stored FILE OFFSET DTYPE ROWS COLUMNS | concat PARTS | fold SCALE (of the weight, A and B) */
#include "loader.h"

#include "base/parallel.h"
#include "check.h"
#include "engine/fill.h"

#include <string.h>
#include <unistd.h>

static struct error error;

struct program {
    struct arena arena;
    int folder;
    VECTOR(struct file *) files;
    array_list stack;
};

static const char *next_word(void)
{
    const char *word = strtok(NULL, " \n");
    CHECK(word);
    return word;
}

static uint64_t next_number(void)
{
    return strtoull(next_word(), NULL, 10);
}

static const struct file *find_file(struct program *program, const char *path)
{
    vector_each (file, &program->files)
        if (strcmp((*file)->path, path) == 0)
            return *file;
    struct file *file = arena_new(&program->arena, struct file, &error);
    CHECK(file && vector_push(&program->arena, &program->files, file, &error));
    file->path = arena_string(&program->arena, path, strlen(path), &error);
    CHECK((file->descriptor = openat(program->folder, path, O_RDONLY)) >= 0);
    return file;
}

static const struct array *const *pop(struct program *program, size_t count)
{
    CHECK(count && count <= program->stack.count);
    return program->stack.items + (program->stack.count -= count);
}

static const struct array *run_line(struct program *program, const char *verb)
{
    struct arena *arena = &program->arena;
    if (strcmp(verb, "concat") == 0) {
        size_t count = next_number();
        return array_concat(pop(program, count), count, 0, arena, &error);
    }
    if (strcmp(verb, "fold") == 0) {
        const struct array *const *parts = pop(program, 3);
        struct low_rank_update update = { .down = parts[1],
                                          .up = parts[2],
                                          .scale = strtof(next_word(), NULL) };
        return array_fold(parts[0], &update, arena, &error);
    }
    struct blob blob = { .file = find_file(program, next_word()) };
    blob.offset = next_number();
    enum dtype dtype = dtype_parse(next_word(), SPELLING_SAFETENSORS);
    uint64_t rows = next_number(), columns = next_number();
    blob.size = rows * columns * dtype_size(dtype);
    return array_range(array_blob(&blob, dtype, arena, &error), 0, SHAPE(rows, columns), arena, &error);
}

const char *load_all(const char *source, const char *base, int device, int place,
                     const struct load_target *targets, size_t count)
{
    (void)base; /* the recipes name its file */
    struct program program = { .folder = open(source, O_PATH) };
    FILE *recipes = fdopen(openat(program.folder, "recipes", O_RDONLY), "r");
    CHECK(recipes);
    for (char line[512]; fgets(line, sizeof line, recipes);) {
        const struct array *array = run_line(&program, strtok(line, " "));
        CHECK_DONE(array && vector_push(&program.arena, &program.stack, array, &error), &error);
    }
    fclose(recipes);

    const struct array *const *arrays = pop(&program, count);
    struct work_item *fills = arena_array(&program.arena, count, sizeof *fills, &error);
    for (size_t i = 0; i < count; i++) {
        fills[i] = work_item_whole(array_cast(arrays[i], DTYPE_BF16, &program.arena, &error), targets[i].name,
                                   targets[i].out);
        CHECK(array_bytes(fills[i].array) == targets[i].size);
    }
    struct engine engine;
    struct engine_settings settings = { .threads = parallel_processors(),
                                        .device = (enum engine_device)device };
    bool is_done =
        engine_start(&engine, &settings, &error) && engine_fill(&engine, fills, count, place, &error);
    engine_stop(&engine);
    vector_each (file, &program.files)
        close((*file)->descriptor);
    close(program.folder);
    arena_destroy(&program.arena);
    return is_done ? NULL : error.message;
}

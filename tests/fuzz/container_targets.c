/* The targets whose input is a file's own bytes. */
#include "specimen.h"

#include "container/pickle.h"
#include "container/safetensors.h"
#include "container/torch_file.h"
#include "container/torch_tensor.h"
#include "container/yaml_file.h"
#include "container/zip.h"

enum { MOST_SEED_BYTES = 6000, MOST_VISITS = 2000, MOST_DEPTH = 24 };

static const char *input_path;

static void add_small_seed(struct cursor content)
{
    if (content.left <= MOST_SEED_BYTES)
        harness_add_seed(content);
}

static void start(const struct target *target)
{
    text_list names = specimen_names();
    input_path = harness_path(scratch_folder, "input");
    vector_each (name, &names) {
        const struct specimen *specimen = specimen_load(*name);
        vector_each (each, &specimen->files) {
            const struct specimen_file *file = *each;
            const struct part *last = file->parts.items[file->parts.count - 1];
            if (target == &pickle_target && last->is_pickle)
                add_small_seed(last->original);
            if (target == &safetensors_target && file->kind == FILE_SAFETENSORS)
                harness_add_seed(file->original);
            if (target == &zip_target && file->kind == FILE_PLAIN && last->is_pickle)
                harness_add_seed(file->original);
            if (target == &zip_target && file->archives.count) {
                add_small_seed(file->archives.items->original);
                add_small_seed(specimen_unchecked_zip(file->archives.items));
            }
        }
    }
}

static void read_last_element(struct stored_tensor tensor)
{
    struct error error = { 0 };
    uint64_t last = tensor.offset, element;
    size_t size = dtype_size(tensor.dtype);
    if (!shape_count(&tensor.shape))
        return;
    for (unsigned d = 0; d < tensor.shape.rank; d++)
        last += (tensor.shape.dims[d] - 1) * tensor.strides.dims[d];
    REQUIRE(last < tensor.blob.size / size);
    REQUIRE(blob_read(&tensor.blob, last * size, size, &element, &error) || error.kind);
}

/* Asks of each value all that a reader may ask. */
static void visit(const struct value *value, unsigned depth, unsigned *visits)
{
    struct error error;
    struct stored_tensor tensor;
    struct torch_wrapper wrapper;
    if (!value || depth > MOST_DEPTH || ++*visits > MOST_VISITS)
        return;
    if (torch_is_wrapper(value))
        torch_wrapper_parse(value, &wrapper, &error);
    else if (torch_is_tensor(value) && torch_tensor_parse(value, &tensor, &error))
        read_last_element(tensor);
    visit(torch_tensor_attribute(value, "param_shape"), depth + 1, visits);
    visit(value_get(value, "state"), depth + 1, visits);
    visit(value_state(value), depth + 1, visits);
    for (size_t i = 0; value_argument(value, i); i++)
        visit(value_argument(value, i), depth + 1, visits);
    for (size_t i = 0; i < value_length(value); i++)
        visit(value_at(value, i), depth + 1, visits);
    for (size_t i = 0; i < value_pairs(value); i++)
        visit(value_item(value, i), depth + 1, visits);
}

static void visit_or_explain(const struct value *root, const struct error *error)
{
    REQUIRE(root || error->kind > ERROR_SYSTEM);
    visit(root, 0, &(unsigned){ 0 });
}

static void run_pickle(struct cursor input)
{
    CLEANUP(arena_destroy) struct arena arena = { 0 };
    struct error error = { 0 };
    visit_or_explain(pickle_parse(&input, NULL, NULL, &arena, &error), &error);
}

/* As a file of torch.save, and as one of DCP's items. */
static void run_zip(struct cursor input)
{
    CLEANUP(arena_destroy) struct arena arena = { 0 };
    CLEANUP(file_set_destroy) struct file_set files;
    struct error error = { 0 };
    struct torch_file opened;
    file_set_init(&files);
    harness_write(input_path, input);
    visit_or_explain(torch_file_open(&opened, &files, input_path, &arena, &error) ? opened.root : NULL,
                     &error);
    struct blob item = { .file = opened.file, .size = input.left };
    visit_or_explain(torch_item_parse(&item, true, &arena, &error), &error);
}

static void run_safetensors(struct cursor input)
{
    CLEANUP(arena_destroy) struct arena arena = { 0 };
    CLEANUP(file_set_destroy) struct file_set files;
    struct error error = { 0 };
    struct safetensors opened;
    file_set_init(&files);
    harness_write(input_path, input);
    if (!safetensors_open_path(&opened, &files, input_path, &arena, &error)) {
        REQUIRE(error.kind > ERROR_SYSTEM);
        return;
    }
    vector_each (entry, &opened.entries) {
        REQUIRE(entry->tensor.blob.offset + entry->tensor.blob.size <= input.left);
        read_last_element(entry->tensor);
    }
}

/* No case has a YAML file. */
static void start_yaml(const struct target *target)
{
    static const char seed[] =
        "model: &m\n  _target_: a.B\n  sizes: [1, -2.5e3, ~, true]\n  'x': {y: \"z\"}\ncopy:\n- *m\n";
    (void)target;
    input_path = harness_path(scratch_folder, "input");
    harness_add_seed((struct cursor){ (const uint8_t *)seed, sizeof seed - 1 });
}

static void run_yaml(struct cursor input)
{
    CLEANUP(file_set_destroy) struct file_set files;
    struct error error = { 0 };
    file_set_init(&files);
    harness_write(input_path, input);
    CLEANUP(json_free) cJSON *document = yaml_file_load(&files, input_path, &error);
    REQUIRE(document || error.kind > ERROR_SYSTEM);
}

const struct target zip_target = { .name = "zip", .start = start, .run = run_zip },
                    pickle_target = { .name = "pickle", .start = start, .run = run_pickle },
                    safetensors_target = { .name = "safetensors", .start = start, .run = run_safetensors },
                    yaml_target = { .name = "yaml", .start = start_yaml, .run = run_yaml };

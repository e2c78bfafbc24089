/* A pipeline saves one file per layer. A tied layer is trained under a name of its own, which its file does
 * not record. */
#include "format/deepspeed/zero.h"

#include "base/text.h"
#include "catalog/sample.h"
#include "format/replicas.h"
#include "format/working_copies.h"

#include <string.h>

struct layers {
    struct slice *slice;
    text_list prefixes;
};

static bool visit_layer(void *context, size_t index, const struct torch_file *file, struct error *error)
{
    struct layers *layers = context;
    return zero_check_file_name(file, error) &&
           state_dict_add_all(layers->slice->state, layers->prefixes.items[index], file->root);
}

bool zero_read_layers(struct slice *slice)
{
    struct loader *loader = slice->loader;
    struct layers layers = { .slice = slice };
    text_list paths = { 0 };
    vector_each (entry, &slice->folder->entries) {
        uint64_t numbers[2] = { 0 };
        if (!text_match(entry->name, "layer_#-model_states.pt", numbers) &&
            !text_match(entry->name, "layer_#-model_#-model_states.pt", numbers))
            continue;
        if (numbers[1] > 0)
            return error_set(
                loader->error, ERROR_UNSUPPORTED,
                "%s: is a tensor-parallel slice of a pipeline's layer, and no file says how the slices join",
                entry->path);
        const char *prefix = arena_format(slice->scratch, loader->error, "%" PRIu64 ".", numbers[0]);
        if (!prefix || !vector_push(slice->scratch, &layers.prefixes, prefix, loader->error) ||
            !vector_push(slice->scratch, &paths, entry->path, loader->error))
            return false;
    }
    return (paths.count ||
            format_missing_file(slice->folder, "every layer_NN-model_states.pt", loader->error)) &&
           torch_files_visit(loader->files, &paths, visit_layer, &layers, loader->error);
}

/* Whether a layer file's entry could be `tied_modules.KEY.NAME`: it has no master, and that NAME. */
static bool may_be_tied(const struct tensor *entry, const char *tied_name)
{
    const char *key = text_after(tied_name, "tied_modules.");
    return key && entry->name && entry->group == NO_GROUP && strchr(key, '.') &&
           text_equals(strchr(entry->name, '.'), strchr(key, '.'));
}

bool zero_shape_mapped_slots(struct slice *slice, slot_list *slots)
{
    struct catalog *catalog = slice->state->catalog;
    vector_each (slot, slots) {
        const struct tensor *source = catalog_find(catalog, slot->name);
        for (size_t i = 0; !catalog_find(catalog, slot->name) && i < catalog->tensors.count; i++) {
            const struct tensor *entry = catalog->tensors.items[i];
            if (!may_be_tied(entry, slot->name) || entry->values->count != slot->shape.dims[0])
                continue;
            if (source && !shape_equals(&source->values->shape, &entry->values->shape))
                return error_set(slice->loader->error, ERROR_UNSUPPORTED,
                                 "%s: %s may have the shape of %s or of %s", slice->folder->path, slot->name,
                                 source->name, entry->name);
            source = entry;
        }
        if (!source || source->values->count != slot->shape.dims[0])
            return error_set(slice->loader->error, ERROR_INCOMPLETE,
                             "%s: the layer file that holds %s is missing", slice->folder->path, slot->name);
        slot->shape = source->values->shape;
    }
    return true;
}

bool zero_merge_tied_layers(struct slice *slice)
{
    struct loader *loader = slice->loader;
    struct catalog *catalog = slice->state->catalog;
    vector_each (tied, &catalog->tensors) {
        if (!text_after((*tied)->name, "tied_modules."))
            continue;
        const struct array *unequal = NULL;
        vector_each (entry, &catalog->tensors) {
            bool match = may_be_tied(*entry, (*tied)->name) &&
                         shape_equals(&(*entry)->values->shape, &(*tied)->values->shape);
            unequal = match && !unequal ? (*entry)->values : unequal;
            if (match &&
                !array_samples_match((*tied)->values, (*entry)->values, loader->read, &match, loader->error))
                return false;
            if (match && (*tied)->working_copy &&
                !replicas_add(loader, (struct replica){ (*tied)->name, (*entry)->values,
                                                        (*tied)->working_copy, false }))
                return false;
            if (match) {
                (*tied)->working_copy = (*entry)->values;
                (*tied)->working_dtype = (*entry)->working_dtype;
                (*entry)->name = NULL;
            }
        }
        if (unequal && !(*tied)->working_copy)
            return working_copies_disagree((*tied)->name, (*tied)->values, unequal, 0, loader->error);
    }
    return catalog_reindex(catalog, loader->error);
}

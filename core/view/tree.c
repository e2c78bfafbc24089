#include "view/tree.h"

#include <string.h>

struct node *node_add(struct node *parent, const char *name, enum node_kind kind, struct arena *arena,
                      struct error *error)
{
    static _Atomic uint64_t nodes_made;
    struct node *node = name ? arena_new(arena, struct node, error) : NULL;
    if (!node)
        return NULL;
    *node = (struct node){
        .name = name, .number = ++nodes_made, .kind = kind, .owner = parent ? parent->owner : NULL
    };
    return !parent || node_adopt(parent, node, arena, error) ? node : NULL;
}

bool node_adopt(struct node *parent, struct node *child, struct arena *arena, struct error *error)
{
    return vector_push(arena, &parent->children, child, error) &&
           map_put(&parent->children_by_name, arena, child->name, child, error);
}

bool node_copy_children(struct node *folder, const struct node *source, struct arena *arena,
                        struct error *error)
{
    vector_each (child, &source->children) {
        struct node *copy = node_add(folder, (*child)->name, (*child)->kind, arena, error);
        if (!copy || !node_copy_children(copy, *child, arena, error))
            return false;
        copy->size = (*child)->size;
        copy->extents = (*child)->extents;
    }
    return true;
}

struct node *node_find(const struct node *folder, const char *name)
{
    return map_get(&folder->children_by_name, name);
}

bool node_append(struct node *file, const struct array *array, const char *tensor_name, struct arena *arena,
                 struct error *error)
{
    if (!file || !array)
        return false;
    struct extent extent = { file->size, array, tensor_name };
    if ((file->size += array_bytes(array)) > INT64_MAX / 2)
        return error_set(error, ERROR_UNSUPPORTED, "%s would be larger than any file can be", file->name);
    return !array->count || vector_push(arena, &file->extents, extent, error);
}

bool node_add_text(struct node *folder, const char *name, const char *text, struct arena *arena,
                   struct error *error)
{
    return text && node_append(node_add(folder, name, NODE_FILE, arena, error),
                               array_memory(text, strlen(text), arena, error), NULL, arena, error);
}

bool node_add_source(struct node *folder, const char *name, const struct file *source, struct arena *arena,
                     struct error *error)
{
    struct blob whole = { .file = source, .size = source->size };
    return node_append(node_add(folder, name, NODE_FILE, arena, error),
                       array_blob(&whole, DTYPE_U8, arena, error), NULL, arena, error);
}

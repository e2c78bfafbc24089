#include "view/dcp_writer.h"

#include <stdlib.h>

static const char data_name[] = "__0_0.distcp", metadata_module[] = "torch.distributed.checkpoint.metadata";

struct dcp_written {
    struct dcp_path path;
    const char *key;
    const struct array *values; /* NULL unless it is a tensor */
    uint64_t offset, size;
};

bool dcp_writer_start(struct dcp_writer *writer, struct node *parent, const char *name, struct arena *arena,
                      struct error *error)
{
    writer->archiver = (struct tensor_archiver){ .arena = arena, .error = error };
    return (writer->folder = node_add(parent, name, NODE_FOLDER, arena, error)) &&
           (writer->data = node_add(writer->folder, data_name, NODE_FILE, arena, error));
}

void dcp_writer_free(struct dcp_writer *writer)
{
    arena_destroy(&writer->scratch);
}

/* The item runs from `offset` to the present end of the data. */
static bool record(struct dcp_writer *writer, struct dcp_path path, const struct array *values,
                   uint64_t offset)
{
    struct error *error = writer->archiver.error;
    struct dcp_written item = { path, path.parts[0], values, offset, writer->data->size - offset };
    for (size_t i = 1; item.key && i < DCP_MAX_PATH && path.parts[i]; i++)
        item.key = arena_format(&writer->scratch, error, "%s.%s", item.key, path.parts[i]);
    return item.key && vector_push(&writer->scratch, &writer->items, item, error);
}

bool dcp_writer_add_tensor(struct dcp_writer *writer, struct dcp_path path, const struct array *values,
                           const char *name)
{
    uint64_t offset = writer->data->size;
    return tensor_archiver_append(&writer->archiver, writer->data, values, name) &&
           record(writer, path, values, offset);
}

bool dcp_writer_add_archive(struct dcp_writer *writer, struct dcp_path path, struct splice *archive)
{
    uint64_t offset = writer->data->size;
    return splice_append_to(archive, writer->data) && record(writer, path, NULL, offset);
}

static void begin_object(struct pickle_writer *pickle, const char *class_name)
{
    pickle_global(pickle, metadata_module, class_name);
    pickle_begin(pickle, PICKLE_FIELDS);
}

static void write_size(struct pickle_writer *pickle, const char *field, const struct shape *shape)
{
    pickle_text(pickle, field);
    pickle_global(pickle, "torch", "Size");
    pickle_begin(pickle, PICKLE_ARGUMENTS);
    pickle_shape(pickle, shape);
    pickle_end(pickle, PICKLE_ARGUMENTS);
}

static void write_properties(struct pickle_writer *pickle, enum dtype dtype)
{
    enum { CONTIGUOUS_FORMAT = 0 };
    pickle_global(pickle, metadata_module, "TensorProperties");
    pickle_begin(pickle, PICKLE_STATE);
    pickle_global(pickle, "torch", dtype_name(dtype, SPELLING_TORCH));
    pickle_global(pickle, "torch", "strided");
    pickle_bool(pickle, false); /* requires_grad */
    pickle_global(pickle, metadata_module, "_MEM_FORMAT_ENCODING");
    pickle_begin(pickle, PICKLE_ARGUMENTS);
    pickle_integer(pickle, CONTIGUOUS_FORMAT);
    pickle_end(pickle, PICKLE_ARGUMENTS);
    pickle_bool(pickle, false); /* pinned */
    pickle_end(pickle, PICKLE_STATE);
}

static void write_description(struct pickle_writer *pickle, const struct dcp_written *item)
{
    pickle_text(pickle, item->key);
    begin_object(pickle, item->values ? "TensorStorageMetadata" : "BytesStorageMetadata");
    if (item->values) {
        const struct shape *shape = &item->values->shape;
        pickle_text(pickle, "properties");
        write_properties(pickle, item->values->dtype);
        write_size(pickle, "size", shape);
        pickle_text(pickle, "chunks");
        pickle_begin(pickle, PICKLE_LIST);
        begin_object(pickle, "ChunkStorageMetadata");
        write_size(pickle, "offsets", &(struct shape){ .rank = shape->rank });
        write_size(pickle, "sizes", shape);
        pickle_end(pickle, PICKLE_FIELDS);
        pickle_end(pickle, PICKLE_LIST);
    }
    pickle_end(pickle, PICKLE_FIELDS);
}

static void write_path(struct pickle_writer *pickle, const struct dcp_written *item)
{
    pickle_text(pickle, item->key);
    pickle_begin(pickle, PICKLE_TUPLE);
    for (unsigned i = 0; i < DCP_MAX_PATH && item->path.parts[i]; i++)
        if (i && i == item->path.list_part)
            pickle_integer(pickle, strtoll(item->path.parts[i], NULL, 10));
        else
            pickle_text(pickle, item->path.parts[i]);
    pickle_end(pickle, PICKLE_TUPLE);
}

static void write_location(struct pickle_writer *pickle, const struct dcp_written *item)
{
    begin_object(pickle, "MetadataIndex");
    pickle_text(pickle, "fqn");
    pickle_text(pickle, item->key);
    if (item->values)
        write_size(pickle, "offset", &(struct shape){ .rank = item->values->shape.rank });
    pickle_end(pickle, PICKLE_FIELDS);

    pickle_global(pickle, "torch.distributed.checkpoint.filesystem", "_StorageInfo");
    pickle_begin(pickle, PICKLE_FIELDS);
    pickle_text(pickle, "relative_path");
    pickle_text(pickle, data_name);
    pickle_integer_item(pickle, "offset", (int64_t)item->offset);
    pickle_integer_item(pickle, "length", (int64_t)item->size);
    pickle_end(pickle, PICKLE_FIELDS);
}

bool dcp_writer_finish(struct dcp_writer *writer)
{
    static const struct {
        const char *name;
        void (*write_item)(struct pickle_writer *, const struct dcp_written *);
    } tables[] = {
        { "state_dict_metadata", write_description },
        { "planner_data", write_path },
        { "storage_data", write_location },
    };
    CLEANUP(pickle_free)
    struct pickle_writer pickle = pickle_start(writer->archiver.arena, writer->archiver.error);
    begin_object(&pickle, "Metadata");
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        pickle_text(&pickle, tables[i].name);
        pickle_begin(&pickle, PICKLE_DICT);
        vector_each (item, &writer->items)
            tables[i].write_item(&pickle, item);
        pickle_end(&pickle, PICKLE_DICT);
    }
    pickle_end(&pickle, PICKLE_FIELDS);
    pickle_stop(&pickle);
    return splice_save(&pickle.out, writer->folder, ".metadata");
}

#include "container/torch_tensor.h"

#include "base/text.h"
#include "container/torch_file.h"

enum { MAX_WRAPPERS = 8 };

/* A stride of 0 lets a few stored bytes stand for any number. */
#define MAX_REPEATED_ELEMENTS (UINT64_C(1) << 31)

/* A rebuild function with its arguments, once the calls that only decorate a tensor are peeled off. */
struct rebuild {
    const char *function;
    const struct value *arguments, *state;
};

static struct rebuild peel(const struct value *value)
{
    static const char *const decorators[] = { "_rebuild_parameter*", "_rebuild_device_tensor_from_cpu_tensor",
                                              NULL };
    if (!value || value->kind != VALUE_OBJECT)
        return (struct rebuild){ 0 };
    struct rebuild call = { value_class(value), value->object->arguments, NULL };
    for (int i = 0; i < MAX_WRAPPERS; i++) {
        const struct value *first = value_at(call.arguments, 0);
        if (text_match(call.function, "_rebuild_from_type*", NULL))
            call = (struct rebuild){ value_class(first), value_at(call.arguments, 2),
                                     value_at(call.arguments, 3) };
        else if (text_match_any(call.function, decorators) && first && first->kind == VALUE_OBJECT)
            call = (struct rebuild){ value_class(first), first->object->arguments, call.state };
        else
            break;
    }
    return call;
}

bool torch_is_tensor(const struct value *value)
{
    return value && value->kind == VALUE_OBJECT && text_after(value_class(value), "_rebuild_");
}

bool torch_is_wrapper(const struct value *value)
{
    return text_equals(peel(value).function, "_rebuild_wrapper_subclass");
}

const struct value *torch_tensor_attribute(const struct value *value, const char *name)
{
    return value_get(peel(value).state, name);
}

static bool no_such_dtype(const char *name, struct error *error)
{
    return error_set(error, ERROR_UNSUPPORTED, "has the type %s, which safetensors cannot hold",
                     name ? name : "None");
}

bool torch_wrapper_parse(const struct value *value, struct torch_wrapper *wrapper, struct error *error)
{
    struct rebuild call = peel(value);
    const char *class_name = value_class(value_at(call.arguments, 0)),
               *dtype = value_class(value_at(call.arguments, 1));
    *wrapper = (struct torch_wrapper){ .class_name = class_name ? class_name : "unnamed",
                                       .dtype = dtype_parse(dtype, SPELLING_TORCH),
                                       .state = call.state };
    return (wrapper->dtype || no_such_dtype(dtype, error)) &&
           value_shape(value_at(call.arguments, 2), &wrapper->shape, error);
}

static bool apply_flags(const struct value *flags, struct stored_tensor *tensor, struct error *error)
{
    const uint64_t real_sign = UINT64_C(1) << 31, imaginary_sign = UINT64_C(1) << 63;
    bool is_complex = tensor->dtype == DTYPE_C64;
    if (is_complex && value_integer(value_get(flags, "conj"), 0))
        tensor->flipped_bits = imaginary_sign;
    if (!value_integer(value_get(flags, "neg"), 0))
        return true;
    if (!is_complex && !dtype_is_castable(tensor->dtype) && tensor->dtype != DTYPE_F64)
        return error_set(error, ERROR_UNSUPPORTED, "is a negated view of %s",
                         dtype_name(tensor->dtype, SPELLING_USER));
    tensor->flipped_bits ^=
        is_complex ? real_sign | imaginary_sign : UINT64_C(1) << (8 * dtype_size(tensor->dtype) - 1);
    return true;
}

static bool refuse(struct rebuild call, struct error *error)
{
    static const char *const kinds[][2] = {
        { "_rebuild_meta_tensor*", "a meta tensor, which has no values" },
        { "_rebuild_qtensor", "a quantized tensor" },
        { "_rebuild_sparse*", "a sparse tensor" },
        { "_rebuild_nested*", "a nested tensor" },
    };
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (text_match(call.function, kinds[i][0], NULL))
            return error_set(error, ERROR_UNSUPPORTED, "is %s", kinds[i][1]);
    const char *name = text_equals(call.function, "_rebuild_wrapper_subclass")
                           ? value_class(value_at(call.arguments, 0))
                           : call.function;
    return error_set(error, ERROR_UNSUPPORTED, "is not a plain tensor%s%s", name ? " but a " : "",
                     name ? name : "");
}

static bool check_repeats(const struct stored_tensor *tensor, struct error *error)
{
    uint64_t stored = tensor->blob.size / dtype_size(tensor->dtype);
    return shape_count(&tensor->shape) <= stored + MAX_REPEATED_ELEMENTS ||
           error_set(error, ERROR_UNSUPPORTED,
                     "its shape %s repeats %" PRIu64 " stored elements past the limit of %" PRIu64,
                     shape_text(&tensor->shape).text, stored, MAX_REPEATED_ELEMENTS);
}

bool torch_tensor_parse(const struct value *value, struct stored_tensor *tensor, struct error *error)
{
    enum { STORAGE, OFFSET, SHAPE, STRIDES, FLAGS_OR_DTYPE = 6 };
    struct rebuild call = peel(value);
    bool states_dtype = text_equals(call.function, "_rebuild_tensor_v3");
    if (!states_dtype && !text_equals(call.function, "_rebuild_tensor_v2") &&
        !text_equals(call.function, "_rebuild_tensor"))
        return refuse(call, error);
    const struct value *external = value_at(call.arguments, STORAGE);
    const struct torch_storage *storage =
        external && external->kind == VALUE_STORAGE ? external->external : NULL;
    if (!storage || !storage->is_located)
        return error_set(error, ERROR_CORRUPT, "has no storage");

    const char *dtype =
        states_dtype ? value_class(value_at(call.arguments, FLAGS_OR_DTYPE)) : storage->class_name;
    *tensor =
        (struct stored_tensor){ .blob = storage->blob,
                                .dtype = states_dtype ? dtype_parse(dtype, SPELLING_TORCH) : storage->dtype,
                                .offset = (uint64_t)value_integer(value_at(call.arguments, OFFSET), -1) };
    return (tensor->dtype || no_such_dtype(dtype, error)) &&
           value_shape(value_at(call.arguments, SHAPE), &tensor->shape, error) &&
           value_shape(value_at(call.arguments, STRIDES), &tensor->strides, error) &&
           apply_flags(value_at(call.arguments, FLAGS_OR_DTYPE + states_dtype), tensor, error) &&
           stored_tensor_check(tensor, error) && check_repeats(tensor, error);
}

bool torch_number(const struct value *value, double *number)
{
    if (value && (value->kind == VALUE_INTEGER || value->kind == VALUE_REAL)) {
        *number = value->kind == VALUE_REAL ? value->real : (double)value->integer;
        return true;
    }
    struct error ignored;
    struct stored_tensor tensor = { 0 };
    union {
        float f32;
        double f64;
        int32_t i32;
        int64_t i64;
    } element;
    if (!torch_is_tensor(value) || !torch_tensor_parse(value, &tensor, &ignored) ||
        shape_count(&tensor.shape) != 1)
        return false;
    size_t size = dtype_size(tensor.dtype);
    if (!blob_read(&tensor.blob, tensor.offset * size, size, &element, &ignored))
        return false;
    switch (tensor.dtype) {
    case DTYPE_F32:
        *number = element.f32;
        return true;
    case DTYPE_F64:
        *number = element.f64;
        return true;
    case DTYPE_I32:
        *number = element.i32;
        return true;
    case DTYPE_I64:
        *number = (double)element.i64;
        return true;
    default:
        return false;
    }
}

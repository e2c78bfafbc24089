/* Interprets the calls by which torch pickles a tensor. */
#pragma once

#include "container/blob.h"
#include "container/value.h"

/* True for every kind of tensor, also those that torch_tensor_parse refuses. */
bool torch_is_tensor(const struct value *value);

bool torch_tensor_parse(const struct value *value, struct stored_tensor *tensor, struct error *error);

/* A tensor subclass that wraps other tensors, such as DTensor. */
struct torch_wrapper {
    const char *class_name;
    enum dtype dtype;
    struct shape shape;
    const struct value *state;
};

bool torch_is_wrapper(const struct value *value);
bool torch_wrapper_parse(const struct value *value, struct torch_wrapper *wrapper, struct error *error);

/* An attribute that was set on a plain tensor, or NULL. */
const struct value *torch_tensor_attribute(const struct value *value, const char *name);

/* Gives a Python number, or the value of a tensor with one element. False if it is neither. */
bool torch_number(const struct value *value, double *number);

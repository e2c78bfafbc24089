#include "container/pickle.h"

#include "container/pickle_token.h"
#include "container/value_bounds.h"

#include <string.h>

struct machine {
    struct cursor *in;
    pickle_resolver *resolve;
    void *context;
    struct arena *arena;
    struct error *error;
    struct arena scratch; /* holds the stack, the memo and the marks, which end with the parse */
    VECTOR(struct value *) stack, memo;
    VECTOR(size_t) marks;
    struct value *small_integers[256];
};

static bool malformed(struct machine *machine, const char *what)
{
    return error_set(machine->error, ERROR_CORRUPT, "is not a valid pickle: %s", what);
}

static bool push(struct machine *machine, struct value *value)
{
    return value && vector_push(&machine->scratch, &machine->stack, value, machine->error);
}

/* Returns the top `count` values, which must lie above the last mark. */
static struct value **peek(struct machine *machine, size_t count)
{
    size_t floor = machine->marks.count ? machine->marks.items[machine->marks.count - 1] : 0;
    if (machine->stack.count - floor >= count)
        return machine->stack.items + machine->stack.count - count;
    malformed(machine, "its stack runs empty");
    return NULL;
}

static struct value **pop(struct machine *machine, size_t count)
{
    struct value **top = peek(machine, count);
    machine->stack.count -= top ? count : 0;
    return top;
}

/* Drops the last mark, and gives the number of values above it. */
static bool close_mark(struct machine *machine, size_t *count)
{
    if (!machine->marks.count)
        return malformed(machine, "a mark is missing");
    *count = machine->stack.count - machine->marks.items[--machine->marks.count];
    return true;
}

static struct value *make(struct machine *machine, struct value value)
{
    return arena_copy(machine->arena, &value, sizeof value, machine->error);
}

static bool push_integer(struct machine *machine, int64_t integer)
{
    struct value **cached = (uint64_t)integer < 256 ? &machine->small_integers[integer] : NULL;
    if (cached && *cached)
        return push(machine, *cached);
    struct value *value = make(machine, (struct value){ .kind = VALUE_INTEGER, .integer = integer });
    if (cached)
        *cached = value;
    return push(machine, value);
}

static bool push_long(struct machine *machine, uint64_t size)
{
    const uint8_t *bytes = cursor_take(machine->in, size, machine->error);
    if (!bytes || size > 8)
        return bytes && push(machine, make(machine, (struct value){ .kind = VALUE_BYTES }));
    uint64_t sign = size && size < 8 && bytes[size - 1] & 0x80 ? UINT64_MAX << 8 * size : 0;
    return push_integer(machine, (int64_t)(little_endian(bytes, size) | sign));
}

static bool push_real(struct machine *machine, uint64_t big_endian_bits)
{
    struct value value = { .kind = VALUE_REAL };
    uint64_t bits = __builtin_bswap64(big_endian_bits);
    memcpy(&value.real, &bits, sizeof bits);
    return push(machine, make(machine, value));
}

static bool push_string(struct machine *machine, enum value_kind kind, uint64_t size)
{
    const uint8_t *bytes = cursor_take(machine->in, size, machine->error);
    if (!bytes)
        return false;
    if (kind == VALUE_BYTES || memchr(bytes, 0, size))
        return push(machine, make(machine, (struct value){ .kind = VALUE_BYTES }));
    const char *text = arena_string(machine->arena, bytes, size, machine->error);
    struct value value = { .kind = kind, .count = (uint32_t)min_u64(size, UINT32_MAX), .text = text };
    return text && push(machine, make(machine, value));
}

static bool push_global(struct machine *machine, const char *name)
{
    if (!name)
        return malformed(machine, "a class has no name");
    const char *dot = strrchr(name, '.');
    return push(machine, make(machine, (struct value){ .kind = VALUE_GLOBAL, .text = dot ? dot + 1 : name }));
}

static const char *take_line(struct machine *machine)
{
    const uint8_t *end = memchr(machine->in->next, '\n', machine->in->left);
    size_t size = end ? (size_t)(end - machine->in->next) : machine->in->left;
    const uint8_t *line = cursor_take(machine->in, size + 1, machine->error);
    return line ? arena_string(machine->arena, line, size, machine->error) : NULL;
}

static bool append_all(struct machine *machine, struct value *container, struct value **items, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!value_append(container, items[i], machine->arena, machine->error))
            return false;
    return true;
}

static bool push_tuple(struct machine *machine, size_t count)
{
    struct value *tuple = make(machine, (struct value){ .kind = VALUE_LIST });
    struct value **items = count ? pop(machine, count) : NULL;
    return tuple && (items || !count) && append_all(machine, tuple, items, count) && push(machine, tuple);
}

/* Moves the top `count` values into the list, dict or object below them. */
static bool add_items(struct machine *machine, enum value_kind kind, size_t count)
{
    struct value **top = peek(machine, count + 1);
    if (!top)
        return false;
    struct value *container = top[0];
    if (container->kind == VALUE_OBJECT) {
        struct object *object = container->object;
        if (!object->items && !(object->items = make(machine, (struct value){ .kind = kind })))
            return false;
        container = object->items;
    }
    if (container->kind != kind || (kind == VALUE_DICT && count % 2))
        return malformed(machine, "items are added to something that cannot hold them");
    machine->stack.count -= count;
    return append_all(machine, container, top + 1, count);
}

static bool push_call(struct machine *machine, size_t operands)
{
    struct value **top = pop(machine, operands);
    if (!top)
        return false;
    /* Protocol 2 spells a nested class as getattr(Outer, "Inner"). */
    if (top[0]->kind == VALUE_GLOBAL && value_is_a(top[0], "getattr") && value_text(value_at(top[1], 1)))
        return push_global(machine, value_text(value_at(top[1], 1)));
    struct object call = { .callable = top[0], .arguments = top[1] };
    struct object *object = arena_copy(machine->arena, &call, sizeof call, machine->error);
    return object && push(machine, make(machine, (struct value){ .kind = VALUE_OBJECT, .object = object }));
}

static bool set_state(struct machine *machine)
{
    struct value **top = peek(machine, 2);
    if (!top)
        return false;
    if (top[0]->kind != VALUE_OBJECT)
        return malformed(machine, "state is given to something that is no object");
    top[0]->object->state = top[1];
    machine->stack.count--;
    return true;
}

static bool memoize(struct machine *machine, uint64_t index)
{
    /* Python numbers its memo in order (Python 2 from 1), so a far index is only a way to waste memory. */
    struct value **top = peek(machine, 1);
    if (!top || index > machine->memo.count + 1)
        return top && malformed(machine, "its memo skips ahead");
    while (machine->memo.count <= index)
        if (!vector_push(&machine->scratch, &machine->memo, NULL, machine->error))
            return false;
    machine->memo.items[index] = *top;
    return true;
}

static bool step(struct machine *machine, enum opcode opcode, uint64_t operand)
{
    struct value **top;
    const char *name;
    size_t count;
    switch (opcode) {
    case PROTO:
    case FRAME:
        return true;
    case MARK:
        if (machine->marks.count == MAX_PICKLE_NESTING)
            return value_bounds_too_deep(machine->error);
        return vector_push(&machine->scratch, &machine->marks, machine->stack.count, machine->error);
    case POP:
        return pop(machine, 1) != NULL;
    case POP_MARK:
        return close_mark(machine, &count) && (!count || pop(machine, count));
    case NONE:
        return push(machine, make(machine, (struct value){ .kind = VALUE_NONE }));
    case NEWTRUE:
    case NEWFALSE:
        return push(machine,
                    make(machine, (struct value){ .kind = VALUE_BOOL, .integer = opcode == NEWTRUE }));
    case BININT1:
    case BININT2:
    case BININT:
        return push_integer(machine, (int32_t)operand);
    case LONG1:
    case LONG4:
        return push_long(machine, operand);
    case BINFLOAT:
        return push_real(machine, operand);
    case SHORT_BINUNICODE:
    case BINUNICODE:
    case BINUNICODE8:
    case SHORT_BINSTRING:
    case BINSTRING:
        return push_string(machine, VALUE_TEXT, operand);
    case SHORT_BINBYTES:
    case BINBYTES:
    case BINBYTES8:
    case BYTEARRAY8:
        return push_string(machine, VALUE_BYTES, operand);
    case EMPTY_TUPLE:
    case EMPTY_LIST:
    case EMPTY_SET:
        return push_tuple(machine, 0);
    case TUPLE1:
    case TUPLE2:
    case TUPLE3:
        return push_tuple(machine, opcode - TUPLE1 + 1);
    case TUPLE:
    case FROZENSET:
        return close_mark(machine, &count) && push_tuple(machine, count);
    case EMPTY_DICT:
        return push(machine, make(machine, (struct value){ .kind = VALUE_DICT }));
    case APPEND:
        return add_items(machine, VALUE_LIST, 1);
    case APPENDS:
    case ADDITEMS:
        return close_mark(machine, &count) && add_items(machine, VALUE_LIST, count);
    case SETITEM:
        return add_items(machine, VALUE_DICT, 2);
    case SETITEMS:
        return close_mark(machine, &count) && add_items(machine, VALUE_DICT, count);
    case BINPUT:
    case LONG_BINPUT:
        return memoize(machine, operand);
    case MEMOIZE:
        return memoize(machine, machine->memo.count);
    case BINGET:
    case LONG_BINGET:
        if (operand >= machine->memo.count || !machine->memo.items[operand])
            return malformed(machine, "it refers to a value that it never stored");
        return push(machine, machine->memo.items[operand]);
    case GLOBAL:
        return take_line(machine) && (name = take_line(machine)) && push_global(machine, name);
    case STACK_GLOBAL:
        return (top = pop(machine, 2)) && push_global(machine, value_text(top[1]));
    case REDUCE:
    case NEWOBJ:
        return push_call(machine, 2);
    case NEWOBJ_EX:
        return push_call(machine, 3);
    case BUILD:
        return set_state(machine);
    case BINPERSID:
        return (top = pop(machine, 1)) &&
               push(machine,
                    machine->resolve ? machine->resolve(machine->context, *top, machine->error) : *top);
    default:
        return error_set(machine->error, ERROR_CORRUPT, "is not a pickle of protocol 2 to 5: opcode 0x%02x",
                         opcode);
    }
}

static struct value *run(struct machine *machine)
{
    uint64_t opcode, operand;
    while (cursor_integer(machine->in, 1, &opcode, machine->error)) {
        if (opcode == STOP) {
            struct value **top = pop(machine, 1);
            return top ? *top : NULL;
        }
        if (!cursor_integer(machine->in, operand_width[opcode], &operand, machine->error) ||
            !step(machine, (enum opcode)opcode, operand))
            break;
    }
    return NULL;
}

const struct value *pickle_parse(struct cursor *in, pickle_resolver *resolve, void *context,
                                 struct arena *arena, struct error *error)
{
    struct machine machine = {
        .in = in, .resolve = resolve, .context = context, .arena = arena, .error = error
    };
    size_t size = in->left;
    struct value *root = run(&machine);
    arena_destroy(&machine.scratch);
    return root && value_bounds_check(root, size - in->left, error) ? root : NULL;
}

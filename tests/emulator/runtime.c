/* Runs a kernel's threads one after another, and checks each access to memory. One launch runs at a time. */

#include <float.h>
#include <math.h>
#include <setjmp.h>
#include <string.h>

#include "runtime.h"

/* A row of the table that memory.py keeps. An address's high bits are the number of its row. */
typedef struct {
    u64 start, size;
    u8 *host;
} Region;

typedef struct {
    const Region *regions;
    u64 region_count, region_bits, stack_bytes;
    const char *fault; /* out: null, or what ended the launch */
    u64 fault_line;
} Launch;

static Launch *launch;
static Region stack;
static jmp_buf on_fault;

static void fail(const char *fault, int line) {
    launch->fault = fault;
    launch->fault_line = line;
    longjmp(on_fault, 1);
}

void run(Launch *given, KERNEL, const u64 *arguments, const s64 *order, u64 threads, u64 block_size) {
    _Alignas(16) u8 stack_memory[given->stack_bytes + 1];
    launch = given;
    stack = (Region){STACK_START, given->stack_bytes, stack_memory};
    if (setjmp(on_fault)) return;
    for (u64 turn = 0; turn < threads; turn++) {
        spoil(stack.host, stack.size);
        kernel(arguments, order[turn] / block_size, block_size, order[turn] % block_size);
    }
}

/* The pattern is a large number in every type, so that its use changes a result. */
void spoil(void *memory, u64 size) { memset(memory, 0x6B, size); }

void *checked(u64 address, u64 size, int line) {
    u64 row = address >> launch->region_bits;
    const Region *region = row > 0 && row < launch->region_count ? &launch->regions[row] : &stack;
    u64 offset = address - region->start;
    if (offset >= region->size || size > region->size - offset) fail("out of bounds", line);
    if (address % size) fail("misaligned", line);
    return region->host + offset;
}

s128 nonzero(s128 value, int line) {
    if (!value) fail("division by zero", line);
    return value;
}

/* PTX clamps a float to the integer's range, where C leaves the result undefined. */
u64 saturated(f64 whole, int source_bits, int bits, int is_signed) {
    if (isnan(whole)) return source_bits == 64 || bits == 64 ? 1ull << (bits - 1) : 0;
    s128 limit = (s128)1 << (bits - is_signed), least = is_signed ? -limit : 0;
    return whole >= limit ? limit - 1 : whole <= least ? least : (s128)whole;
}

/* Each four bits choose one of the eight bytes. The highest of the four asks for that byte's sign instead. */
u32 permuted_bytes(u32 low, u32 high, u32 selectors) {
    u64 bytes = (u64)high << 32 | low;
    u32 result = 0;
    for (int place = 0; place < 4; place++, selectors >>= 4) {
        s8 byte = bytes >> 8 * (selectors & 7);
        result |= (u32)(u8)(selectors & 8 ? byte >> 7 : byte) << 8 * place;
    }
    return result;
}

f64 flushed(f32 value) { return fabsf(value) < FLT_MIN ? copysignf(0, value) : value; }

/* The farther of the two floats around the exact value, which PTX allows of every approximate instruction. */
f32 approximately(f64 exact) {
    f32 nearest = exact;
    if (nearest == exact || !isfinite(nearest)) return flushed(nearest);
    return flushed(nextafterf(nearest, exact > nearest ? INFINITY : -INFINITY));
}

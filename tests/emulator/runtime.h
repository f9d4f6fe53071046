/* What a translated kernel may use. It includes no other header, so that each kernel compiles quickly. */

typedef unsigned char u8, b8, pred;
typedef unsigned short u16, b16;
typedef unsigned int u32, b32;
typedef unsigned long long u64, b64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

/* A PTX register holds bits, and each instruction says how to read them. */
typedef union {
    u64 u64, b64;
    u32 u32, b32;
    u16 u16, b16;
    u8 u8, b8, pred;
    s64 s64;
    s32 s32;
    s16 s16;
    s8 s8;
    f64 f64;
    f32 f32;
} Register;

#define KERNEL void kernel(const u64 *arguments, u32 block, u32 block_size, u32 thread)
#define STACK_START 0x100000ull
#define divisor(value) nonzero(value, __LINE__)

void spoil(void *memory, u64 size);
void *checked(u64 address, u64 size, int line);
s128 nonzero(s128 value, int line);
u64 saturated(f64 whole, int source_bits, int bits, int is_signed);
u32 permuted_bytes(u32 low, u32 high, u32 selectors);
f64 flushed(f32 value);
f32 approximately(f64 exact);

// What a translated kernel and the scheduler share, and the meaning of PTX's instructions.
#include <stdint.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef unsigned __int128 u128;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

#define INLINE static inline __attribute__((always_inline))

// FAULT and what follows it end a launch; kernels.py has their messages.
enum State { READY, AT_BARRIER, AT_SHUFFLE, EXITED, FAULT, DEADLOCK, BAD_SHUFFLE };

const int COUNTERS = 1 << 20;

struct Allocation { u64 start, end; };

struct Launch {  // mirrored in kernels.py
    const u64* parameters;
    const Allocation* allocations;  // in order of address
    u64 allocation_count, blocks, threads, seed;
    u64 bytes_read, bytes_written, atomic_bytes, atomics, most_on_one_word;
    u32* atomics_by_word;  // COUNTERS of them, which words far apart may share
    u64 shared_size, local_size;
};

struct Thread {
    u64* registers;
    char *shared, *local;
    u32 index, block;
    int resume;  // which pause to go on from, or 0 to start
    int turn;    // how many more accesses it may make before another thread runs
    State state;
    struct { u32 word, distance, clamp, mask; } shuffle;
    u32 received;
};

struct Program {
    State (*step)(Launch*, Thread*);
    u64 registers, shared_size, local_size;
};

// Registers

template <class T> INLINE T as(u64 bits) { return (T)bits; }
template <> inline f64 as<f64>(u64 bits) { return __builtin_bit_cast(f64, bits); }
template <> inline f32 as<f32>(u64 bits) { return __builtin_bit_cast(f32, (u32)bits); }
template <class T> INLINE u64 bits_of(T x) { return (u64)x; }
INLINE u64 bits_of(f64 x) { return __builtin_bit_cast(u64, x); }
INLINE u64 bits_of(f32 x) { return __builtin_bit_cast(u32, x); }

// Arithmetic. Unlike C++, PTX defines long shifts, and does not trap on a division by zero.

template <class T> INLINE T ptx_abs(T x) { return x < 0 ? -x : x; }
template <class T> INLINE T ptx_min(T x, T y) { return x < y ? x : y; }
template <class T> INLINE T ptx_max(T x, T y) { return x > y ? x : y; }
template <class T> INLINE T ptx_div(T x, T y) { return y ? x / y : -1; }
template <class T> INLINE T ptx_rem(T x, T y) { return y ? x % y : -1; }
template <class T> INLINE T ptx_shl(T x, u32 n) { return n < 8 * sizeof x ? x << n : 0; }
template <class T> INLINE T ptx_shr(T x, u32 n) { return n < 8 * sizeof x ? x >> n : -(x < 0); }
INLINE f64 ptx_abs(f64 x) { return __builtin_fabs(x); }
INLINE f64 ptx_min(f64 x, f64 y) { return __builtin_fmin(x, y); }
INLINE f64 ptx_max(f64 x, f64 y) { return __builtin_fmax(x, y); }
INLINE f64 ptx_div(f64 x, f64 y) { return x / y; }
INLINE f64 ptx_rcp(f64 x) { return 1 / x; }
INLINE f64 ptx_sqrt(f64 x) { return __builtin_sqrt(x); }
INLINE f64 ptx_fma(f64 x, f64 y, f64 z) { return __builtin_fma(x, y, z); }

template <class T> INLINE T ptx_bfi(T field, T into, T position, T length) {
    T mask = (((u128)1 << length) - 1) << position;
    return (into & ~mask) | (field << position & mask);
}

INLINE s64 truncate(f64 x) { return x >= 0x1p63 ? INT64_MAX : x > -0x1p63 ? (s64)x : INT64_MIN; }

// Memory. Each returns null for an access that is misaligned or out of bounds.

INLINE char* within(char* space, u64 space_size, u64 offset, u64 size) {
    return offset % size == 0 && offset < space_size && size <= space_size - offset ? space + offset : 0;
}

INLINE char* in_shared(Launch* launch, Thread* t, u64 offset, u64 size) {
    return within(t->shared, launch->shared_size, (u32)offset, size);
}

INLINE char* in_local(Launch* launch, Thread* t, u64 offset, u64 size) {
    return within(t->local, launch->local_size, offset, size);
}

static __attribute__((noinline)) char* in_global(Launch* launch, Thread*, u64 address, u64 size) {
    u64 low = 0, high = launch->allocation_count;
    while (low < high) {
        u64 middle = (low + high) / 2;
        const Allocation& allocation = launch->allocations[middle];
        if (address < allocation.start) high = middle;
        else if (address + size > allocation.end) low = middle + 1;
        else return address % size ? 0 : (char*)address;
    }
    return 0;
}

template <class T> INLINE T replace(Launch* launch, T* word, T value) {
    u32 count = ++launch->atomics_by_word[(u64)word / sizeof(T) % COUNTERS];
    launch->most_on_one_word = ptx_max<u64>(launch->most_on_one_word, count);
    launch->atomics++;
    T old = *word;
    *word = value;
    return old;
}

template <class T> INLINE T atomic_add(Launch* l, T* w, T x) { return replace<T>(l, w, *w + x); }
template <class T> INLINE T atomic_or(Launch* l, T* w, T x) { return replace<T>(l, w, *w | x); }
template <class T> INLINE T atomic_max(Launch* l, T* w, T x) { return replace(l, w, ptx_max(*w, x)); }
template <class T> INLINE T atomic_cas(Launch* l, T* w, T expected, T x) {
    return replace(l, w, *w == expected ? x : *w);
}
template <class T> INLINE T atomic_exch(Launch* l, T* w, T x) { return replace(l, w, x); }

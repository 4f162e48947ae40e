// A CUDA driver in which every call succeeds and does nothing, unless it has been given a body.
#include <stddef.h>
#include <stdint.h>
#include <string.h>

static struct { const char* name; void* body; } given[64];
static int count;

static int succeed(void) { return 0; }
static int version(int* out) { *out = 13000; return 0; }
static int not_capturing(void* stream, int* status) { *status = 0; return 0; }
static int read_zeros(void* host, uint64_t at, size_t size) { memset(host, 0, size); return 0; }

// This must come before the first call through cuda.bindings, which looks up every name at once.
void give(const char* name, void* body) {
    given[count].name = strdup(name);
    given[count++].body = body;
}

int cuGetProcAddress_v2(const char* name, void** body, int release, uint64_t flags, int* status) {
    *body = succeed;
    if (!strcmp(name, "cuGetProcAddress")) *body = cuGetProcAddress_v2;
    if (!strcmp(name, "cuDriverGetVersion")) *body = version;
    if (!strcmp(name, "cuStreamIsCapturing")) *body = not_capturing;
    if (!strcmp(name, "cuMemcpyDtoHAsync")) *body = read_zeros;
    for (int i = 0; i < count; i++)
        if (!strcmp(name, given[i].name)) *body = given[i].body;
    if (status) *status = 0;
    return 0;
}

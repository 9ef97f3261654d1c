// NVIDIA's libraries for a machine that has no card. They keep accounts of memory and kernels, and compute nothing.
// TOOLKIT is the major version. A function that is not here does nothing, and succeeds.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kOutOfMemory = 2, kUnavailable = 46, kBadImage = 200, kMostCards = 8, kHeader = 256 };

static struct Card {
  int architecture, processors;
  size_t total, free;
  char state[16];  // "fine", "taken" by another process, or "broken"
  int holders;
} cards[kMostCards];
static int card_count, is_busy;
static __thread struct Card* current[16];
static __thread int depth;

// What the tests read.
long taken_bytes, pinned_bytes, pool_bytes, pool_used_bytes, modules, modules_dropped_in_use, trims;
int holders(int card) { return cards[card].holders; }

static long setting(const char* name) { return atol(getenv(name)); }

__attribute__((constructor)) static void read_cards(void) {
  const char* text = getenv("MOCK_CARDS");
  for (int used = 0; card_count < kMostCards; text += used, ++card_count) {
    struct Card* card = &cards[card_count];
    if (sscanf(text, "%d %d %zu %zu %15s%n", &card->architecture, &card->processors, &card->total, &card->free,
               card->state, &used) != 5)
      return;
  }
}

int cuDriverGetVersion(int* version) { return *version = setting("MOCK_DRIVER"), 0; }
int cuDeviceGetCount(int* count) { return *count = card_count, 0; }
int cuDeviceGetName(char* name, int size, int card) { return snprintf(name, size, "Mock %d", card), 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int card) { return *bytes = cards[card].total, 0; }
int cuDeviceGetAttribute(int* value, int which, int card) {
  switch (which) {
    case 16: return *value = cards[card].processors, 0;
    case 75: return *value = cards[card].architecture / 10, 0;
    case 76: return *value = cards[card].architecture % 10, 0;
    case 97: return *value = 64 << 10, 0;
    default: return *value = 1, 0;
  }
}

int cuDevicePrimaryCtxRetain(struct Card** context, int card) {
  if (strcmp(cards[card].state, "taken") == 0) return kUnavailable;
  return ++(*context = &cards[card])->holders, 0;
}
int cuDevicePrimaryCtxRelease_v2(int card) { return --cards[card].holders, 0; }
int cuDevicePrimaryCtxGetState(int card, unsigned* flags, int* is_active) {
  return *flags = 0, *is_active = cards[card].holders > 0, 0;
}
int cuCtxPushCurrent_v2(struct Card* context) { return current[++depth] = context, 0; }
int cuCtxPopCurrent_v2(struct Card** context) { return *context = current[depth--], 0; }

// A block begins with its size. Its pages are never touched.
static int take(char** memory, long bytes, long* account) {
  char* block = aligned_alloc(kHeader, (bytes + 2 * kHeader) / kHeader * kHeader);
  if (!block) return kOutOfMemory;
  *account += *(long*)block = bytes;
  return *memory = block + kHeader, 0;
}
static int give_back(char* memory, long* account) {
  *account -= *(long*)(memory - kHeader);
  return free(memory - kHeader), 0;
}
int cuMemGetInfo_v2(size_t* free, size_t* total) {
  return *free = current[depth]->free - taken_bytes - pool_bytes, *total = current[depth]->total, 0;
}
int cuMemAlloc_v2(char** memory, size_t bytes) { return take(memory, bytes, &taken_bytes); }
int cuMemFree_v2(char* memory) { return give_back(memory, &taken_bytes); }
int cuMemAllocHost_v2(char** memory, size_t bytes) { return take(memory, bytes, &pinned_bytes); }
int cuMemFreeHost(char* memory) { return give_back(memory, &pinned_bytes); }
int cuMemAllocFromPoolAsync(char** memory, size_t bytes) {
  const int result = take(memory, bytes, &pool_used_bytes);
  if (pool_bytes < pool_used_bytes) pool_bytes = pool_used_bytes;
  return result;
}
int cuMemFreeAsync(char* memory) { return is_busy = 1, give_back(memory, &pool_used_bytes); }
int cuMemPoolTrimTo(void) { return ++trims, pool_bytes = is_busy ? pool_bytes : pool_used_bytes, 0; }

int cuModuleLoadData(void** module) {
  if (strcmp(current[depth]->state, "broken") == 0) return kBadImage;
  return ++modules, *module = &modules, 0;
}
int cuModuleUnload(void) { return --modules, modules_dropped_in_use += is_busy || depth == 0, 0; }
int cuModuleGetFunction(void** function) { return *function = &modules, 0; }
int cuFuncGetAttribute(int* value, int which) { return *value = which == 0 ? 1024 : setting("MOCK_STATIC_BYTES"), 0; }
int cuLaunchKernelEx(void) { return is_busy = 1, 0; }
int cuGraphInstantiateWithFlags(void** graph) { return *graph = &modules, 0; }
int cuGraphLaunch(void) { return is_busy = 1, 0; }
int cuStreamSynchronize(void) { return is_busy = 0, 0; }

int nvrtcVersion(int* major, int* minor) { return *major = TOOLKIT, *minor = 0, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = TOOLKIT == 12 ? 5 : 3, 0; }
int nvrtcGetSupportedArchs(int* all) {
  static const int known[] = {61, 70, 75, 80, 90};
  return TOOLKIT == 12 ? memcpy(all, known, sizeof known) : memcpy(all, known + 2, 3 * sizeof(int)), 0;
}
size_t cublasLtGetVersion(void) { return TOOLKIT * 10000; }
size_t cudnnGetVersion(void) { return setting("MOCK_CUDNN"); }
size_t cudnnGetCudartVersion(void) { return TOOLKIT * 1000; }

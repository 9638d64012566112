/* Loaded before torch, in place of the few calls by which its C++ code asks about a card. */

#include <string.h>

/* cudaDeviceProp, as far as it is read. These offsets hold in CUDA 12 and 13. */
static struct {
    char name[256];
    char identity[32];
    size_t memory;
    char limits[64];
    int major, minor;
    char rest[4096];
} card;
static signed char cards;

void pose(const char *name, int major, int minor, size_t memory) {
    strncpy(card.name, name, sizeof card.name - 1);
    card.major = major;
    card.minor = minor;
    card.memory = memory;
    cards = 8; /* as many as torch's stand-in for a device guard counts */
}

/* c10::cuda::device_count */
signed char _ZN3c104cuda12device_countEv(void) { return cards; }

/* at::cuda::getCurrentDeviceProperties and at::cuda::getDeviceProperties */
void *_ZN2at4cuda26getCurrentDevicePropertiesEv(void) { return &card; }
void *_ZN2at4cuda19getDevicePropertiesEa(signed char index) { return &card; }

int cuDevicePrimaryCtxGetState(int index, unsigned *flags, int *active) {
    *flags = 0;
    *active = 1;
    return 0;
}

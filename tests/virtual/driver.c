// For tests: a stand-in for libcuda that shows one card as several GPUs, each with its own UUID and context.
// It is linked against the real driver under the name REAL_DRIVER, which so answers every call that is not defined
// here.
//
//   WARPRING_TEST_GPUS     how many there are, from 2 to 8
//   WARPRING_TEST_LINKS    which can map each other's memory:
//                            all, none
//                            islands  those in the same half
//                            false    all claim to, but the last GPU's link to the first leads nowhere
//                            legacy   all, but memory on a hidden GPU only by legacy IPC
//                            hangs    all claim to, but a kernel of the last GPU never ends once it has mapped the
//                            first's
//   WARPRING_TEST_QUIRKS   any of these, with commas between them:
//                            sm86        they claim that architecture, and refuse what only Hopper can do
//                            pcie        their links are not NVLink
//                            few-sms     each has 6 SMs
//                            watchdog    each drives a display
//                            slow-unmap  cuMemUnmap waits for all the context's work
//                            no-vmm      VMM memory cannot be exported, though the driver says that it can
//                            no-export   nor can memory be shared by legacy IPC
//                            no-import   no handle can be opened, even on its own GPU
//   WARPRING_TEST_RECORDS  a folder. The file named for a process gets "context GPU" and "access GPU OWNER" lines.
//
// A `gpu` is the same number in every process. A `device` is an ordinal under CUDA_VISIBLE_DEVICES.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

typedef uint64_t u64;
typedef struct {
  int kind, device;
} Location;
typedef struct {
  int type, handle_types;
  Location location;
  u64 rest[2];
} Properties;
typedef struct {
  Location location;
  int flags;
} Access;
typedef struct {
  unsigned char bytes[64];
} IpcHandle;

enum { OK, INVALID_VALUE, NO_DEVICE = 100, INVALID_DEVICE, INVALID_CONTEXT = 201, NO_PEER_ACCESS = 217 };
enum { NOT_READY = 600, NOT_SUPPORTED = 801 };
enum { KERNEL_EXEC_TIMEOUT = 17, MAJOR = 75, MINOR };
enum { MULTIPROCESSOR_COUNT = 16, MPS_ENABLED = 133, DEVICE_ORDINAL = 9, PINNED = 1, ON_DEVICE = 1 };
enum { MOST_GPUS = 8, MOST_NOTES = 1 << 14 };

#define REAL(function) ((__typeof__(function)*)real(#function))
#define TRY(call)                  \
  do {                             \
    const int error = (call);      \
    if (error != OK) return error; \
  } while (0)

// The real driver's.
int cuCtxCreate_v2(void** context, unsigned flags, int device);
int cuCtxGetCurrent(void** context);
int cuCtxPopCurrent_v2(void** context);
int cuMemAlloc_v2(u64* address, size_t bytes);
int cuMemFree_v2(u64 address);
int cuMemGetAddressRange_v2(u64* base, size_t* bytes, u64 address);
int cuMemsetD8_v2(u64 address, unsigned char value, size_t bytes);
int cuCtxSynchronize(void);
int cuMemRelease(u64 handle);

static void* real(const char* name) { return dlsym(dlopen(REAL_DRIVER, RTLD_LAZY), name); }

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int gpus, devices, gpu_of[MOST_GPUS];
static const char *links, *quirks, *records;
static bool is_hung;
static void* contexts[MOST_GPUS];  // by device

static void record(const char* format, ...) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%d", records, getpid());
  FILE* file = fopen(path, "ae");
  if (!file) abort();
  va_list arguments;
  va_start(arguments, format);
  vfprintf(file, format, arguments);
  va_end(arguments);
  fclose(file);
}

static bool has(const char* quirk) { return quirks && strstr(quirks, quirk); }

// Devices and contexts

static int device_of(int gpu) {
  for (int device = 0; device < devices; device++)
    if (gpu_of[device] == gpu) return device;
  return -1;
}

static bool are_linked(int one, int other) {
  if (one == other) return true;
  return strcmp(links, "islands") ? strcmp(links, "none") : (one < gpus / 2) == (other < gpus / 2);
}

static bool leads_nowhere(int from, int to) { return !strcmp(links, "false") && from == gpus - 1 && to == 0; }

// Every byte of a GPU's UUID is 0xa0 plus its number. As in the driver, the list ends at an entry that is no GPU.
static void read_visible(const char* list) {
  for (int gpu = 0; !list && gpu < gpus; gpu++) gpu_of[devices++] = gpu;
  for (int gpu; list && (sscanf(list, "%d", &gpu) == 1 || sscanf(list, "GPU-a%1d", &gpu) == 1);) {
    if (gpu < 0 || gpu >= gpus || device_of(gpu) >= 0) break;
    gpu_of[devices++] = gpu;
    if ((list = strchr(list, ','))) list++;
  }
}

int cuInit(unsigned flags);
static int started;

static void start(void) {
  const char *count = getenv("WARPRING_TEST_GPUS"), *visible = getenv("CUDA_VISIBLE_DEVICES");
  links = getenv("WARPRING_TEST_LINKS");
  quirks = getenv("WARPRING_TEST_QUIRKS");
  records = getenv("WARPRING_TEST_RECORDS");
  gpus = count ? atoi(count) : 0;
  if (gpus < 2 || gpus > MOST_GPUS || !links || !records) {
    fputs("the virtual driver needs WARPRING_TEST_GPUS (2 to 8), _LINKS and _RECORDS\n", stderr);
    abort();
  }
  read_visible(visible);
  // The real driver reads it only here.
  char* kept = visible ? strdup(visible) : NULL;
  unsetenv("CUDA_VISIBLE_DEVICES");
  started = devices ? REAL(cuInit)(0) : NO_DEVICE;
  if (kept) setenv("CUDA_VISIBLE_DEVICES", kept, 1);
  free(kept);
}

int cuInit(unsigned flags) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start);
  return flags ? INVALID_VALUE : started;
}

static int check(int device) { return device >= 0 && device < devices ? OK : INVALID_DEVICE; }

int cuDeviceGetCount(int* count) { return *count = devices, started; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, check(ordinal); }

int cuDeviceGetName(char* name, int room, int device) {
  TRY(check(device));
  const int prefix = snprintf(name, room, "Virtual ");
  return REAL(cuDeviceGetName)(name + prefix, room - prefix, 0);
}

int cuDeviceGetUuid_v2(unsigned char* uuid, int device) {
  TRY(check(device));
  return memset(uuid, 0xa0 + gpu_of[device], 16), OK;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  int is_under_mps;
  TRY(check(device));
  TRY(REAL(cuDeviceGetAttribute)(value, attribute, 0));
  TRY(REAL(cuDeviceGetAttribute)(&is_under_mps, MPS_ENABLED, 0));
  // Under MPS the GPUs' kernels are resident together, so each has only its share of the card.
  if (attribute == MULTIPROCESSOR_COUNT && is_under_mps) *value /= gpus;
  if (attribute == MULTIPROCESSOR_COUNT && has("few-sms")) *value = 6;
  if (attribute == KERNEL_EXEC_TIMEOUT) *value = has("watchdog");
  if ((attribute == MAJOR || attribute == MINOR) && has("sm86")) *value = attribute == MAJOR ? 8 : 6;
  return OK;
}

// The library uses it only for launches that start early.
int cuLaunchKernelEx(const void* config, void* function, void** arguments, void** extra) {
  return has("sm86") ? NOT_SUPPORTED : REAL(cuLaunchKernelEx)(config, function, arguments, extra);
}

int cuStreamQuery(void* stream) { return is_hung ? NOT_READY : REAL(cuStreamQuery)(stream); }

int cuMemUnmap(u64 address, size_t bytes) {
  if (has("slow-unmap")) TRY(cuCtxSynchronize());
  return REAL(cuMemUnmap)(address, bytes);
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  TRY(check(device));
  int error = OK;
  pthread_mutex_lock(&lock);
  if (!contexts[device] && (error = cuCtxCreate_v2(&contexts[device], 0, 0)) == OK) {
    error = cuCtxPopCurrent_v2(context);
    record("context %d\n", gpu_of[device]);
  }
  *context = contexts[device];
  pthread_mutex_unlock(&lock);
  return error;
}

int cuDevicePrimaryCtxRelease_v2(int device) { return check(device); }

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  TRY(check(device));
  return *flags = 0, *is_active = contexts[device] != NULL, OK;
}

static int find_device(int* device, void* context) {
  for (*device = 0; *device < devices; ++*device)
    if (context && contexts[*device] == context) return OK;
  return INVALID_CONTEXT;
}

int cuCtxGetDevice(int* device) {
  void* context;
  TRY(cuCtxGetCurrent(&context));
  return find_device(device, context);
}

int cuDeviceCanAccessPeer(int* can, int from, int to) {
  TRY(check(from));
  TRY(check(to));
  return *can = from != to && are_linked(gpu_of[from], gpu_of[to]), OK;
}

// It is asked only for native atomics, which show NVLink.
int cuDeviceGetP2PAttribute(int* value, int attribute, int from, int to) {
  (void)attribute;
  return has("pcie") ? *value = 0, OK : cuDeviceCanAccessPeer(value, from, to);
}

int cuCtxEnablePeerAccess(void* peer, unsigned flags) {
  int from, to;
  TRY(cuCtxGetDevice(&from));
  TRY(find_device(&to, peer));
  if (!are_linked(gpu_of[from], gpu_of[to])) return NO_PEER_ACCESS;
  record("access %d %d\n", gpu_of[from], gpu_of[to]);
  return REAL(cuCtxEnablePeerAccess)(peer, flags);
}

// Which GPU holds what. The driver reuses handles and addresses, so the latest note counts.

typedef struct {
  enum { HANDLE, MAPPING, DECOY } kind;
  u64 start, bytes;
  int owner;
} Note;

static Note notes[MOST_NOTES];
static u64 note_count;

static void note(Note new_note) {
  pthread_mutex_lock(&lock);
  notes[note_count++ % MOST_NOTES] = new_note;
  pthread_mutex_unlock(&lock);
}

static int recall(Note* found, bool is_handle, u64 key) {
  int error = INVALID_VALUE;
  pthread_mutex_lock(&lock);
  for (u64 age = 1; error != OK && age <= note_count && age <= MOST_NOTES; age++) {
    *found = notes[(note_count - age) % MOST_NOTES];
    if ((found->kind == HANDLE) == is_handle && key - found->start < found->bytes) error = OK;
  }
  pthread_mutex_unlock(&lock);
  return error;
}

int cuPointerGetAttribute(void* value, int attribute, u64 address) {
  Note mapping;
  if (attribute != DEVICE_ORDINAL) return REAL(cuPointerGetAttribute)(value, attribute, address);
  TRY(recall(&mapping, false, address));
  return *(int*)value = device_of(mapping.owner), OK;
}

// VMM handles

int cuMemGetAllocationGranularity(size_t* granule, const Properties* properties, int option) {
  Properties on_card = *properties;
  on_card.location.device = 0;
  return REAL(cuMemGetAllocationGranularity)(granule, &on_card, option);
}

int cuMemCreate(u64* handle, size_t bytes, const Properties* properties, u64 flags) {
  Properties on_card = *properties;
  on_card.location.device = 0;
  TRY(check(properties->location.device));
  TRY(REAL(cuMemCreate)(handle, bytes, &on_card, flags));
  return note((Note){HANDLE, *handle, 1, gpu_of[properties->location.device]}), OK;
}

// The exported descriptor is a socket, in which one message waits: the owner, and the real descriptor.
typedef struct {
  int owner;
  struct iovec part;
  struct msghdr message;
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
} Parcel;

static int* descriptor_in(Parcel* parcel) {
  parcel->part = (struct iovec){&parcel->owner, sizeof parcel->owner};
  parcel->message = (struct msghdr){NULL, 0, &parcel->part, 1, parcel->control, sizeof parcel->control, 0};
  struct cmsghdr* head = CMSG_FIRSTHDR(&parcel->message);
  *head = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  return (int*)CMSG_DATA(head);
}

int cuMemExportToShareableHandle(void* shareable, u64 handle, int type, u64 flags) {
  Note made;
  if (has("no-vmm") || has("no-export")) return NOT_SUPPORTED;
  TRY(recall(&made, true, handle));
  Parcel parcel = {.owner = made.owner};
  int *descriptor = descriptor_in(&parcel), ends[2];
  TRY(REAL(cuMemExportToShareableHandle)(descriptor, handle, type, flags));
  if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) || sendmsg(ends[0], &parcel.message, 0) < 0) abort();
  close(*descriptor);
  close(ends[0]);
  return *(int*)shareable = ends[1], OK;
}

// The real driver answers INVALID_DEVICE for a GPU that a job's cgroup hides.
int cuMemImportFromShareableHandle(u64* handle, void* shareable, int type) {
  Parcel parcel = {0};
  if (has("no-import")) return NOT_SUPPORTED;
  const int* descriptor = descriptor_in(&parcel);
  if (recvmsg((intptr_t)shareable, &parcel.message, MSG_PEEK | MSG_DONTWAIT) <= 0) return INVALID_VALUE;
  const bool is_refused = device_of(parcel.owner) < 0 && (!strcmp(links, "legacy") || !strcmp(links, "none"));
  const int error =
      is_refused ? INVALID_DEVICE : REAL(cuMemImportFromShareableHandle)(handle, (void*)(intptr_t)*descriptor, type);
  close(*descriptor);
  if (error == OK) note((Note){HANDLE, *handle, 1, parcel.owner});
  return error;
}

int cuMemRetainAllocationHandle(u64* handle, void* address) {
  Note mapping;
  TRY(recall(&mapping, false, (u64)address));
  TRY(REAL(cuMemRetainAllocationHandle)(handle, address));
  return note((Note){HANDLE, *handle, 1, mapping.owner}), OK;
}

int cuMemMap(u64 address, size_t bytes, size_t offset, u64 handle, u64 flags) {
  Note mapped;
  TRY(recall(&mapped, true, handle));
  TRY(REAL(cuMemMap)(address, bytes, offset, handle, flags));
  return note((Note){MAPPING, address, bytes, mapped.owner}), OK;
}

// A decoy may be memory that a real region has had.
static int blank(u64 address, size_t bytes) {
  TRY(cuMemsetD8_v2(address, 0, bytes));
  return cuCtxSynchronize();
}

// Stores there succeed, and can even be read back, but never reach the owner.
static int map_decoy(u64 address, size_t bytes) {
  const Properties properties = {.type = PINNED, .location = {ON_DEVICE, 0}};
  u64 decoy;
  TRY(REAL(cuMemCreate)(&decoy, bytes, &properties, 0));
  TRY(cuMemUnmap(address, bytes));
  TRY(REAL(cuMemMap)(address, bytes, 0, decoy, 0));
  return cuMemRelease(decoy);
}

int cuMemSetAccess(u64 address, size_t bytes, const Access* grants, size_t count) {
  Note mapping;
  TRY(recall(&mapping, false, address));
  for (const Access* grant = grants; grant < grants + count; grant++) {
    TRY(check(grant->location.device));
    const int gpu = gpu_of[grant->location.device];
    if (!are_linked(gpu, mapping.owner)) return INVALID_DEVICE;
    // A GPU on which this process has no context never uses its access.
    const bool is_used = contexts[grant->location.device], is_decoy = is_used && leads_nowhere(gpu, mapping.owner);
    if (is_decoy) TRY(map_decoy(address, bytes));
    TRY(REAL(cuMemSetAccess)(address, bytes, &(Access){{ON_DEVICE, 0}, grant->flags}, 1));
    if (is_decoy) TRY(blank(address, bytes));
    is_hung |= is_used && !strcmp(links, "hangs") && gpu == gpus - 1 && mapping.owner == 0;
    record("access %d %d\n", gpu, mapping.owner);
  }
  return OK;
}

// Legacy handles. They have no room for an owner, so that is in a file named for the handle.

static FILE* open_owner_of(const IpcHandle* handle, const char* mode) {
  char path[4096];
  int length = snprintf(path, sizeof path - 2 * sizeof *handle, "%s/ipc-", records);
  for (size_t at = 0; at < sizeof *handle; at++) length += sprintf(path + length, "%02x", handle->bytes[at]);
  return fopen(path, mode);
}

int cuIpcGetMemHandle(IpcHandle* handle, u64 address) {
  int device;
  if (has("no-export")) return NOT_SUPPORTED;
  TRY(cuCtxGetDevice(&device));
  TRY(REAL(cuIpcGetMemHandle)(handle, address));
  FILE* file = open_owner_of(handle, "we");
  if (!file) abort();
  fputc(gpu_of[device], file);
  return fclose(file), OK;
}

int cuIpcCloseMemHandle(u64 address);

int cuIpcOpenMemHandle_v2(u64* address, IpcHandle handle, unsigned flags) {
  int device;
  if (has("no-import")) return NOT_SUPPORTED;
  TRY(cuCtxGetDevice(&device));
  FILE* file = open_owner_of(&handle, "re");
  if (!file) return INVALID_VALUE;
  const int gpu = gpu_of[device], owner = fgetc(file);
  fclose(file);
  if (!are_linked(gpu, owner)) return NO_PEER_ACCESS;
  size_t bytes;
  TRY(REAL(cuIpcOpenMemHandle_v2)(address, handle, flags));
  TRY(cuMemGetAddressRange_v2(NULL, &bytes, *address));
  if (leads_nowhere(gpu, owner)) {
    TRY(REAL(cuIpcCloseMemHandle)(*address));
    TRY(cuMemAlloc_v2(address, bytes));
    TRY(blank(*address, bytes));
  }
  note((Note){leads_nowhere(gpu, owner) ? DECOY : MAPPING, *address, bytes, owner});
  return record("access %d %d\n", gpu, owner), OK;
}

int cuIpcCloseMemHandle(u64 address) {
  Note mapping;
  TRY(recall(&mapping, false, address));
  return mapping.kind == DECOY ? cuMemFree_v2(address) : REAL(cuIpcCloseMemHandle)(address);
}

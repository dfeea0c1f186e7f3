// warpring for C99 and C++. docs/c.md is the manual.
//
// - A call that can fail returns a status, and warpring_last_error() then says why.
// - No pointer may be NULL unless its call says so, or it points to no bytes.
// - A call that fails to make a handle stores NULL. Every handle must be freed, also after a close.
// - A handle may move between threads, but takes one call at a time.
// - A timeout is in seconds, and bounds each wait for the peer. It may be 0 or INFINITY.

#ifndef WARPRING_H
#define WARPRING_H

// Generated from c/src by `WARPRING_WRITE_HEADER=1 cargo test -p warpring-c --test header`.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define WARPRING_MAX_DIMS 16

// In a header's `flags`: `tag` is set.
#define WARPRING_HAS_TAG 1

// In a header's `flags`: `dims` and `shape` are set. It needs a dtype.
#define WARPRING_HAS_SHAPE 2

// In a ring's `flags`: up to 64 consumers come and go, and each sees every message sent meanwhile.
#define WARPRING_BROADCAST 1

// In a spec's `flags`: admit any user who can reach the name's directory.
#define WARPRING_ALLOW_OTHER_USERS 2

// The size of warpring::RingConfig, for code that does not include warpring.cuh.
#define WARPRING_CONFIG_BYTES 80

// In an event's `kind`: a new client, whose channel is now yours. The listener waits on it until its
// consumer is freed.
#define WARPRING_EVENT_JOINED 1

// In an event's `kind`: the client's next receive will find a message, or that it has left.
#define WARPRING_EVENT_READY 2

// For `color` in warpring_group_split.
#define WARPRING_NO_COLOR 4294967295

// For `from` in warpring_group_recv_tagged.
#define WARPRING_ANY_RANK 4294967295

// The receiving end of a ring. The CPU drives it until it is handed to streams or kernels.
typedef struct warpring_consumer warpring_consumer;

// One rank of a group of up to 8, on the CPU or on a GPU. All make the same collectives in the same order.
//
// Counts are in elements. A group on the CPU ignores `stream`. On a GPU each call is enqueued on it, on the
// terms of warpring_stream_send, but the stream may be destroyed once the call has returned.
// An output may be its input, or this rank's own part of it.
typedef struct warpring_group warpring_group;

// Lets any number of threads check or abort a group, even while another is inside one of its calls. It may outlive
// the group.
typedef struct warpring_group_handle warpring_group_handle;

// A message that is read in place. Leases may be held together, released in any order, and outlive
// their consumer.
typedef struct warpring_lease warpring_lease;

// A name that outlives its clients, and gives each a fresh channel.
typedef struct warpring_listener warpring_listener;

// The time for which receivers may read a shared value.
typedef struct warpring_loan warpring_loan;

// Memory from which a producer can share a value with no copy on its side. A receiver maps whole regions of it, so
// it can read and write more than it was sent.
typedef struct warpring_pool warpring_pool;

// Bytes in a pool. It may outlive the pool.
typedef struct warpring_pool_buffer warpring_pool_buffer;

// The sending end of a ring. The CPU drives it until it is handed to streams or kernels.
typedef struct warpring_producer warpring_producer;

// WARPRING_OK, or why a call failed. Later releases may add codes.
typedef int32_t warpring_status;

// Where a ring is.
typedef uint32_t warpring_memory;

// What ring to create. A zero field takes its default, and a NULL spec is the default host ring.
typedef struct warpring_spec {
  // Set it to sizeof(warpring_spec).
  uint32_t size;
  uint32_t flags;
  // A power of two.
  size_t slots;
  size_t slot_bytes;
  warpring_memory memory;
  // The CUDA ordinal of a GPU ring.
  uint32_t gpu;
} warpring_spec;

// What a ring is.
typedef struct warpring_info {
  // Set it to sizeof(warpring_info) before the call.
  uint32_t size;
  uint32_t flags;
  size_t slots;
  // The most that can be reserved or borrowed.
  size_t slot_bytes;
  warpring_memory memory;
  // How many will see a producer's next message. It is 0 in a consumer's info.
  uint32_t consumers;
} warpring_info;

// The element type of a message. `warpring::DType` in warpring.cuh has the same codes.
typedef uint32_t warpring_dtype;

// What a message says about itself. All zeros, or a NULL pointer to one, means plain bytes.
//
// A receiver passes one to say what it expects. Dtypes and shapes must be equal if both sides give
// one, and a tag that the receiver gives must be on the message.
typedef struct warpring_header {
  // In bytes. The library writes it and never reads it, since each call takes a length.
  size_t length;
  uint64_t tag;
  warpring_dtype dtype;
  uint32_t flags;
  size_t dims;
  // Dense and row-major.
  size_t shape[WARPRING_MAX_DIMS];
} warpring_header;

// How a stream waits for its peer.
typedef uint32_t warpring_wait;

// Settings for a stream end. A zero field takes its default, as all do for a NULL pointer.
typedef struct warpring_stream_options {
  // Set it to sizeof(warpring_stream_options).
  uint32_t size;
  warpring_wait wait;
  // The most thread blocks that one call uses.
  uint32_t blocks;
} warpring_stream_options;

// Two rings between two processes, one each way. Each end is used and freed on its own.
typedef struct warpring_channel {
  struct warpring_producer *producer;
  struct warpring_consumer *consumer;
} warpring_channel;

// What a listener found.
typedef struct warpring_event {
  // Ignore a kind that you do not know.
  uint32_t kind;
  // A number that no other client of this listener gets.
  uint64_t client;
  // Both ends are NULL unless the client has just joined.
  struct warpring_channel channel;
} warpring_event;

// How a reduction combines values.
typedef uint32_t warpring_op;

// What a group from warpring_group_shrink or warpring_group_split is made of.
typedef struct warpring_survivors {
  // This rank, and the number of ranks.
  uint32_t rank;
  uint32_t size;
  // Each rank's number in the old group. The `size` of them last until this group is freed.
  const size_t *old_ranks;
  // The last collective of the old group which all of these ranks completed, counted from 1, or else 0.
  uint64_t last_completed;
} warpring_survivors;

// One send or receive of warpring_group_send_recv.
typedef struct warpring_transfer {
  // A send only reads it.
  void *data;
  size_t count;
  warpring_dtype dtype;
  // The other rank, which may be this one.
  uint32_t peer;
  bool is_send;
} warpring_transfer;

#define WARPRING_OK 0

// The library panicked. Free the handles that the call was given.
#define WARPRING_PANIC 1

// A failure that has no code of its own.
#define WARPRING_OTHER 2

// The peer closed its end. A consumer has by then received every message.
#define WARPRING_CLOSED 3

// The peer exited without closing, or gave up.
#define WARPRING_PEER_DIED 4

// A wait outlasted its timeout.
#define WARPRING_TIMED_OUT 5

// A call that never waits found no room.
#define WARPRING_FULL 6

// A call that never waits found no message.
#define WARPRING_EMPTY 7

// The next message is not the one that was asked for, or the ranks of a group called different collectives.
#define WARPRING_MISMATCH 8

// A live process holds the name.
#define WARPRING_NAME_IN_USE 9

// The ring's creator turned this process away.
#define WARPRING_REFUSED 10

// The two sides were built with different layouts.
#define WARPRING_LAYOUT_VERSION 11

// The peer broke the protocol.
#define WARPRING_CORRUPT 12

// A bad argument, or a call that the end cannot take in its present state.
#define WARPRING_INVALID 13

// A request past one of the library's limits.
#define WARPRING_LIMIT 14

// There is no memory for the ring.
#define WARPRING_OUT_OF_MEMORY 15

// The handle was made before a fork.
#define WARPRING_FORKED 16

// The driver, the GPU or the link between two GPUs is missing.
#define WARPRING_NO_GPU 17

// The CUDA driver reported an error.
#define WARPRING_CUDA 18

// The operating system reported an error.
#define WARPRING_OS 19

// Plain bytes.
#define WARPRING_UNTYPED 0

#define WARPRING_F64 1

#define WARPRING_F32 2

#define WARPRING_F16 3

#define WARPRING_BF16 4

#define WARPRING_F8E4M3 5

#define WARPRING_F8E5M2 6

#define WARPRING_I8 7

#define WARPRING_I16 8

#define WARPRING_I32 9

#define WARPRING_I64 10

#define WARPRING_U8 11

#define WARPRING_U16 12

#define WARPRING_U32 13

#define WARPRING_U64 14

#define WARPRING_BOOL 15

// Complex: two `F32`.
#define WARPRING_C64 16

// Complex: two `F64`.
#define WARPRING_C128 17

#define WARPRING_MEMORY_HOST 0

// On a GPU, shared by VMM handle where the GPU has them and by legacy IPC handle elsewhere.
#define WARPRING_MEMORY_GPU 1

#define WARPRING_MEMORY_GPU_VMM 2

#define WARPRING_MEMORY_GPU_IPC 3

// Park while the peer may share a time-sliced GPU, and spin otherwise.
#define WARPRING_WAIT_AUTO 0

#define WARPRING_WAIT_SPIN 1

#define WARPRING_WAIT_PARK 2

#define WARPRING_SUM 0

// Each rank first multiplies its values by its `factor`, which the other operations ignore.
#define WARPRING_PRE_MUL_SUM 1

#define WARPRING_AVERAGE 2

#define WARPRING_PRODUCT 3

#define WARPRING_MIN 4

#define WARPRING_MAX 5

#define WARPRING_AND 6

#define WARPRING_OR 7

#define WARPRING_XOR 8

// As WARPRING_PRE_MUL_SUM, with the factor in GPU memory that warpring_group_set_factor has named.
#define WARPRING_PRE_MUL_SUM_BY 9

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Why this thread's latest failed call failed, in UTF-8, or "" if none has. The text is valid until
// the thread's next call into the library.
const char *warpring_last_error(void);

// The rank that this thread's latest failed call blamed, if that gave WARPRING_PEER_DIED in a group. Otherwise -1.
int32_t warpring_last_error_rank(void);

// Creates a ring under `name` and takes its sending end, without waiting for a consumer. `spec` may be NULL.
warpring_status warpring_producer_create(const char *name,
                                         const struct warpring_spec *spec,
                                         struct warpring_producer **producer);

// Takes the sending end of the ring that a consumer creates under `name`, waiting for it to appear.
warpring_status warpring_producer_open(const char *name, double timeout, struct warpring_producer **producer);

// Describes the ring.
warpring_status warpring_producer_info(struct warpring_producer *producer, struct warpring_info *info);

// Waits until at least `count` consumers will see the next message.
warpring_status warpring_wait_for_consumers(struct warpring_producer *producer, size_t count, double timeout);

// Sends host memory of any length as one message, from a CPU end. `header` may be NULL.
warpring_status warpring_send(struct warpring_producer *producer,
                              const void *data,
                              size_t length,
                              const struct warpring_header *header,
                              double timeout);

// Waits until everything sent from a CPU or stream end has been received and released.
warpring_status warpring_flush(struct warpring_producer *producer, double timeout);

// Ends the ring, so that the consumer gets WARPRING_CLOSED after the last message. It waits for a
// consumer that has not come yet, and fails if one has left with messages unread. A stream end
// synchronises first; a kernel end's kernels must have finished.
warpring_status warpring_producer_close(struct warpring_producer *producer, double timeout);

// Ends the ring of a CPU or stream end as a failure, so that the consumer gets WARPRING_PEER_DIED
// after the last whole message. A reserved slot is not sent.
warpring_status warpring_producer_abort(struct warpring_producer *producer);

// Frees the handle, which may be NULL. A ring that is still open is closed without waiting for the consumer.
void warpring_producer_free(struct warpring_producer *producer);

// Creates a ring under `name` and takes its receiving end, without waiting for a producer. `spec` may be NULL.
warpring_status warpring_consumer_create(const char *name,
                                         const struct warpring_spec *spec,
                                         struct warpring_consumer **consumer);

// Takes a receiving end of the ring that a producer creates under `name`, waiting for it to appear.
warpring_status warpring_consumer_open(const char *name, double timeout, struct warpring_consumer **consumer);

// Describes the ring.
warpring_status warpring_consumer_info(struct warpring_consumer *consumer, struct warpring_info *info);

// Waits for a CPU end's next message, and describes it without taking it.
warpring_status warpring_peek(struct warpring_consumer *consumer, double timeout, struct warpring_header *header);

// Receives a CPU end's next message into host memory. It must be exactly `length` bytes long and match
// `expected`, or it stays in the ring. `expected` and `found` may be NULL, or the same.
warpring_status warpring_recv_into(struct warpring_consumer *consumer,
                                   void *buffer,
                                   size_t length,
                                   const struct warpring_header *expected,
                                   double timeout,
                                   struct warpring_header *found);

// Closes the end and frees the handle, which may be NULL. The producer gets WARPRING_CLOSED.
void warpring_consumer_free(struct warpring_consumer *consumer);

// Waits for a slot of a CPU end, and gives `length` bytes of it to write, aligned to 16. The producer
// then takes only publish, unreserve, abort and free, and each ends the use of `data`. `header` may be NULL.
warpring_status warpring_reserve(struct warpring_producer *producer,
                                 size_t length,
                                 const struct warpring_header *header,
                                 double timeout,
                                 void **data);

// Sends the reserved slot as one message. It never waits.
warpring_status warpring_publish(struct warpring_producer *producer);

// Gives the reserved slot back unsent.
warpring_status warpring_unreserve(struct warpring_producer *producer);

// Takes a CPU end's next message without copying it. It must fit one slot.
warpring_status warpring_borrow(struct warpring_consumer *consumer, double timeout, struct warpring_lease **lease);

// Gives the message's bytes, which are aligned to 16 and last until the release. `header` may be NULL.
warpring_status warpring_lease_read(const struct warpring_lease *lease,
                                    const void **data,
                                    struct warpring_header *header);

// Releases the slot and frees the lease, which may be NULL. It frees it even when it fails, which means
// that what was read cannot be trusted.
warpring_status warpring_release(struct warpring_lease *lease);

// Hands a CPU end to CUDA streams on the GPU with this ordinal. `options` may be NULL. If there is no
// such GPU, the end stays as it was; a failure in setting it up there ends the ring.
warpring_status warpring_producer_for_streams(struct warpring_producer *producer,
                                              uint32_t gpu,
                                              const struct warpring_stream_options *options);

// As warpring_producer_for_streams.
warpring_status warpring_consumer_for_streams(struct warpring_consumer *consumer,
                                              uint32_t gpu,
                                              const struct warpring_stream_options *options);

// Enqueues a send of device memory, which must stay until it has run. `header` may be NULL.
//
// `stream` is a cudaStream_t or CUstream of the GPU's primary context, or NULL for the default stream.
// It must live until the end is freed, or has had an uncaptured call on another stream. A graph that
// captures the call must be launched in order with the end's other work, and never after its close or free.
warpring_status warpring_stream_send(struct warpring_producer *producer,
                                     const void *data,
                                     size_t length,
                                     const struct warpring_header *header,
                                     void *stream);

// Enqueues a receive into device memory, on the terms of warpring_stream_send. A message that is not
// `length` bytes long or does not match `expected` ends the ring. `expected` may be NULL.
//
// Unless it is captured, it returns once the producer has queued the message, or with the reason why none will come.
warpring_status warpring_stream_recv_into(struct warpring_consumer *consumer,
                                          void *buffer,
                                          size_t length,
                                          const struct warpring_header *expected,
                                          void *stream);

// Waits on the CPU for the message that a stream end would receive next, and describes it.
warpring_status warpring_stream_peek(struct warpring_consumer *consumer,
                                     void *stream,
                                     double timeout,
                                     struct warpring_header *header);

// Waits for everything that a stream end has enqueued, and reports its first failure.
warpring_status warpring_producer_synchronize(struct warpring_producer *producer);

// As warpring_group_hold_on_failure, for the receives of a consumer on streams.
warpring_status warpring_consumer_hold_on_failure(struct warpring_consumer *consumer);

// If `posts_ahead` is not zero, a receive returns at once, even if its message has not been sent. The work behind it
// then runs on a stale buffer if the ring ends first.
warpring_status warpring_consumer_post_ahead(struct warpring_consumer *consumer, uint32_t posts_ahead);

// As warpring_group_synchronize, for a consumer on streams.
warpring_status warpring_consumer_synchronize(struct warpring_consumer *consumer);

// Makes an empty pool in host memory.
warpring_status warpring_pool_on_host(struct warpring_pool **pool);

// Makes an empty pool on the GPU with this ordinal.
warpring_status warpring_pool_on_gpu(uint32_t gpu, struct warpring_pool **pool);

// Takes `length` bytes with unspecified contents, aligned to 512. `data` gets their address, in the pool's kind of
// memory. After a failure the pool is still usable.
warpring_status warpring_pool_alloc(struct warpring_pool *pool,
                                    size_t length,
                                    struct warpring_pool_buffer **buffer,
                                    void **data);

// Frees the handle, which may be NULL. The bytes are reused once no loan has them. On a GPU that waits for queued work.
void warpring_pool_buffer_free(struct warpring_pool_buffer *buffer);

// Gives back all of the pool's memory that holds no buffer.
warpring_status warpring_pool_trim(struct warpring_pool *pool);

// Frees the handle, which may be NULL.
void warpring_pool_free(struct warpring_pool *pool);

// As warpring_send, but bytes that lie in a pool's buffer stay there. Do not write them until the loan has ended. Other
// bytes are copied into a pool. The consumer gets all of the message or none, and can borrow it whatever its length.
warpring_status warpring_share(struct warpring_producer *producer,
                               const void *data,
                               size_t length,
                               const struct warpring_header *header,
                               double timeout,
                               struct warpring_loan **loan);

// The same for device memory, on the terms of warpring_stream_send. It cannot be captured.
warpring_status warpring_stream_share(struct warpring_producer *producer,
                                      const void *data,
                                      size_t length,
                                      const struct warpring_header *header,
                                      void *stream,
                                      struct warpring_loan **loan);

// Waits until every receiver is done, after which the bytes may be written again. So they may after
// WARPRING_PEER_DIED or WARPRING_CLOSED, which say that a receiver went away without them.
warpring_status warpring_loan_wait(struct warpring_loan *loan, double timeout);

// Frees the handle, which may be NULL. That does not end the loan.
void warpring_loan_free(struct warpring_loan *loan);

// Hands a CPU end to your own kernels on the GPU with this ordinal. It fails as
// warpring_producer_for_streams does.
warpring_status warpring_producer_for_kernels(struct warpring_producer *producer, uint32_t gpu);

// As warpring_producer_for_kernels.
warpring_status warpring_consumer_for_kernels(struct warpring_consumer *consumer, uint32_t gpu);

// Fills in a warpring::RingConfig of `size` bytes for a kernel to take by value. It is valid until
// the end is closed or freed.
warpring_status warpring_producer_config(struct warpring_producer *producer, void *config, size_t size);

// As warpring_producer_config.
warpring_status warpring_consumer_config(struct warpring_consumer *consumer, void *config, size_t size);

// How long one wait on the GPU may last, for a stream end's later calls or a kernel end's later
// configs. It starts at 60 s.
warpring_status warpring_producer_set_timeout(struct warpring_producer *producer, double timeout);

// As warpring_producer_set_timeout.
warpring_status warpring_consumer_set_timeout(struct warpring_consumer *consumer, double timeout);

// The first failure so far of a stream or kernel end. It does not wait for the GPU.
warpring_status warpring_producer_check(struct warpring_producer *producer);

// As warpring_producer_check.
warpring_status warpring_consumer_check(struct warpring_consumer *consumer);

// Waits under `name` for one peer. `spec` describes the ring on which this side receives, and may be NULL.
warpring_status warpring_channel_create(const char *name,
                                        const struct warpring_spec *spec,
                                        double timeout,
                                        struct warpring_channel *channel);

// Connects to the channel or listener at `name`, waiting for it to appear and to accept. `spec` is as in
// warpring_channel_create.
warpring_status warpring_channel_open(const char *name,
                                      const struct warpring_spec *spec,
                                      double timeout,
                                      struct warpring_channel *channel);

// Takes `name`. `spec` describes each ring on which this side will receive, and may be NULL.
warpring_status warpring_listener_bind(const char *name,
                                       const struct warpring_spec *spec,
                                       struct warpring_listener **listener);

// Waits for the next client. warpring_listener_wait does not watch a channel from here.
warpring_status warpring_listener_accept(struct warpring_listener *listener,
                                         double timeout,
                                         struct warpring_channel *channel);

// Waits for a new client, or for news from any that it has announced. The listener outlives a failure.
warpring_status warpring_listener_wait(struct warpring_listener *listener,
                                       double timeout,
                                       struct warpring_event *event);

// Frees the name and the handle, which may be NULL. Its channels go on.
void warpring_listener_free(struct warpring_listener *listener);

// Waits until all `size` ranks have joined under `name`. `timeout` also bounds each of the group's waits.
warpring_status warpring_group_join(const char *name,
                                    uint32_t rank,
                                    uint32_t size,
                                    double timeout,
                                    struct warpring_group **group);

// Makes a group of the same ranks for CUDA streams, this one on the GPU with this ordinal. It is a collective.
warpring_status warpring_group_for_streams(struct warpring_group *group, uint32_t gpu, struct warpring_group **on_gpu);

// How long one wait for another rank may last, from now on.
warpring_status warpring_group_set_timeout(struct warpring_group *group, double timeout);

// Sends `length` bytes to one rank, apart from the collectives.
warpring_status warpring_group_send(struct warpring_group *group,
                                    const void *data,
                                    size_t length,
                                    uint32_t to,
                                    void *stream);

// Receives that rank's next send, which must be `length` bytes long.
warpring_status warpring_group_recv(struct warpring_group *group,
                                    void *buffer,
                                    size_t length,
                                    uint32_t from,
                                    void *stream);

// Waits for everything that a group on a GPU has enqueued, and reports its first failure.
//
// A collective or a receive that fails holds its stream, so that no later work can use its output. The stream goes on
// once a call on the group has returned the error, or the group is freed. If neither happens within the call's
// timeout, or 10 s if that is longer, the process ends and prints the cause. So wait here, and not in
// cudaStreamSynchronize.
warpring_status warpring_group_synchronize(struct warpring_group *group);

// Makes a collective or a receive that fails hold its stream, even under WARPRING_ON_FAILURE=fill.
warpring_status warpring_group_hold_on_failure(struct warpring_group *group);

// Lets a large all-reduce in place work in the ranks' own buffers, when all of them lie in the memory that their pools
// have now. Every rank calls it, with a pool on its own GPU. Call it again after a pool has grown.
warpring_status warpring_group_register(struct warpring_group *group, struct warpring_pool *pool);

// Leaves the group, and fails the work that it still has queued. The handle may be NULL.
void warpring_group_free(struct warpring_group *group);

// Names one float in GPU memory for the group's later calls with WARPRING_PRE_MUL_SUM_BY. Each reads it when it runs.
warpring_status warpring_group_set_factor(struct warpring_group *group, const void *factor, warpring_dtype dtype);

// Limits the thread blocks that this rank's later collectives have on the GPU at once. Zero lifts the limit.
warpring_status warpring_group_set_max_blocks(struct warpring_group *group, uint32_t blocks);

// Waits, or holds the stream, until every rank has come this far.
warpring_status warpring_barrier(struct warpring_group *group, void *stream);

// Gives every rank the root's `count` elements.
warpring_status warpring_broadcast(struct warpring_group *group,
                                   void *buffer,
                                   size_t count,
                                   warpring_dtype dtype,
                                   uint32_t root,
                                   void *stream);

// The same, but leaves the root's input as it is. Other ranks' inputs may be NULL.
warpring_status warpring_broadcast_into(struct warpring_group *group,
                                        void *output,
                                        const void *input,
                                        size_t count,
                                        warpring_dtype dtype,
                                        uint32_t root,
                                        void *stream);

// Gives every rank the reduction of the inputs' `count` elements.
warpring_status warpring_all_reduce(struct warpring_group *group,
                                    void *output,
                                    const void *input,
                                    size_t count,
                                    warpring_dtype dtype,
                                    warpring_op op,
                                    double factor,
                                    void *stream);

// Adds the sum of every rank's input to `residual`, and writes the RMSNorm of each row of that to `output`:
// residual / sqrt(mean(residual^2) + eps) * weight. Those three hold `rows` rows of `width` elements, and `weight`
// holds one. The dtype is bf16, f16 or f32. The output may be exactly the input, and nothing else may overlap.
warpring_status warpring_all_reduce_rms_norm(struct warpring_group *group,
                                             void *output,
                                             const void *input,
                                             void *residual,
                                             const void *weight,
                                             size_t rows,
                                             size_t width,
                                             warpring_dtype dtype,
                                             float eps,
                                             void *stream);

// Gives the root the reduction of the inputs' `count` elements. Other ranks' outputs may be NULL.
warpring_status warpring_reduce(struct warpring_group *group,
                                void *output,
                                const void *input,
                                size_t count,
                                warpring_dtype dtype,
                                warpring_op op,
                                double factor,
                                uint32_t root,
                                void *stream);

// Gives rank r the reduction of part r of the inputs, which hold `count` elements for each rank.
warpring_status warpring_reduce_scatter(struct warpring_group *group,
                                        void *output,
                                        const void *input,
                                        size_t count,
                                        warpring_dtype dtype,
                                        warpring_op op,
                                        double factor,
                                        void *stream);

// Gives every rank each input's `count` elements, in rank order.
warpring_status warpring_all_gather(struct warpring_group *group,
                                    void *output,
                                    const void *input,
                                    size_t count,
                                    warpring_dtype dtype,
                                    void *stream);

// Gives the root each input's `count` elements, in rank order. Other ranks' outputs may be NULL.
warpring_status warpring_gather(struct warpring_group *group,
                                void *output,
                                const void *input,
                                size_t count,
                                warpring_dtype dtype,
                                uint32_t root,
                                void *stream);

// Gives rank r part r of the root's input, `count` elements. Other ranks' inputs may be NULL.
warpring_status warpring_scatter(struct warpring_group *group,
                                 void *output,
                                 const void *input,
                                 size_t count,
                                 warpring_dtype dtype,
                                 uint32_t root,
                                 void *stream);

// Sends part r of the input to rank r, and puts what rank r sends in part r of the output. Each array of counts has
// one for each rank, and the two buffers must not overlap.
warpring_status warpring_all_to_all(struct warpring_group *group,
                                    void *output,
                                    const size_t *output_counts,
                                    const void *input,
                                    const size_t *input_counts,
                                    warpring_dtype dtype,
                                    void *stream);

// Makes a handle of the group.
warpring_status warpring_group_get_handle(struct warpring_group *group, struct warpring_group_handle **made);

// Reports the group's first failure so far, without waiting for the GPU. An error lets its held streams go.
warpring_status warpring_group_check(const struct warpring_group_handle *handle);

// Ends the group as a failure of this rank. Every call of it that waits, on the CPU or on the GPU, then fails. The
// group must still be freed, and can be shrunk first.
warpring_status warpring_group_abort(const struct warpring_group_handle *handle);

// The handle may be NULL.
void warpring_group_handle_free(struct warpring_group_handle *handle);

// Ends the group, and makes a new one of the ranks that are left, numbered in their old order. Every survivor calls it,
// and all get the same members. Free the old group afterwards.
//
// It waits for each rank that is alive and has not freed the group, unless some survivor names it among the
// `stalled_count` ranks in `stalled`. After WARPRING_TIMED_OUT it may be called again.
warpring_status warpring_group_shrink(struct warpring_group *group,
                                      const uint32_t *stalled,
                                      uint32_t stalled_count,
                                      struct warpring_group **shrunk);

// Makes a group of the ranks that give the same `color`, numbered in the order of their keys, and then of their ranks
// here. A rank that gives WARPRING_NO_COLOR gets NULL. Every rank calls it, and this group goes on.
warpring_status warpring_group_split(struct warpring_group *group,
                                     uint32_t color,
                                     int64_t key,
                                     struct warpring_group **part);

// Describes a group from warpring_group_shrink or warpring_group_split.
warpring_status warpring_group_survivors(struct warpring_group *group, struct warpring_survivors *survivors);

// Sends `length` bytes to any rank of a group on the CPU, this one included, for a receive with the same `tag`.
// It waits only once 1 MiB or 16 tagged messages to that rank are unread.
warpring_status warpring_group_send_tagged(struct warpring_group *group,
                                           const void *data,
                                           size_t length,
                                           uint32_t to,
                                           uint64_t tag);

// Receives the oldest message with this `tag` from the rank `from`, or from any if that is WARPRING_ANY_RANK.
// Its sender goes to `source`, which may be NULL. A message that is not `length` bytes long stays, with
// WARPRING_MISMATCH.
//
// Either call may be repeated after a timeout, unless its message had begun to move. That ends the group.
warpring_status warpring_group_recv_tagged(struct warpring_group *group,
                                           void *buffer,
                                           size_t length,
                                           uint32_t from,
                                           uint64_t tag,
                                           uint32_t *source);

// Makes `count` sends and receives that move together, so that no order or size can deadlock. They are tagged messages
// with the tag 0, and only ranks that have some call it.
//
// On a GPU it returns once they are enqueued, for which their other sides must have been posted. It can be captured once
// each of its directions has carried a message, and a captured message needs a captured receive.
warpring_status warpring_group_send_recv(struct warpring_group *group,
                                         const struct warpring_transfer *transfers,
                                         size_t count,
                                         void *stream);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* WARPRING_H */

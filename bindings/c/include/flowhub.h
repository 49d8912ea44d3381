// flowhub's client library. Generated from bindings/c/src by `make header`; do not edit.
//
// Errors     A call that can fail returns a flowhub_status, and flowhub_last_error() says more.
// Ownership  A pointer that comes back in the last argument is yours, to pass once to its `_free`
//            function, in any order. It is NULL after a failure. Strings and payloads that you
//            pass are copied before the call returns. Strings are UTF-8.
// Threads    Any thread may use any handle at any time, except while it is being freed. To end
//            another thread's wait, close the handle; free it after that thread has returned.
// Timeouts   In milliseconds. 0 never waits, and FLOWHUB_FOREVER has no limit.
// Polling    When a handle's descriptor is readable, call with a timeout of 0 until the result is
//            FLOWHUB_TIMEOUT. The descriptor is the handle's: do not read or close it.

#ifndef FLOWHUB_H
#define FLOWHUB_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// For `since_unix_us`: only what is stored from now on.
#define FLOWHUB_SINCE_NOW -1

// As a timeout: wait without limit. So does any negative number.
#define FLOWHUB_FOREVER -1

// The outcome of a call.
typedef enum {
  FLOWHUB_OK = 0,
  // Nothing was ready within the timeout.
  FLOWHUB_TIMEOUT = 1,
  // From a command receiver: there is no fresh command, so the machine must stop.
  FLOWHUB_STOP = 2,
  FLOWHUB_CLOSED = 3,
  // An argument is NULL or not well formed.
  FLOWHUB_INVALID = 4,
  // The credential is missing, damaged, unknown to the hub, or revoked.
  FLOWHUB_CREDENTIAL = 5,
  FLOWHUB_UNREACHABLE = 6,
  FLOWHUB_FORBIDDEN = 7,
  FLOWHUB_NAME_HELD = 8,
  FLOWHUB_NO_SUCH_FLOW = 9,
  FLOWHUB_QOS_NOT_ACCEPTABLE = 10,
  FLOWHUB_SCHEMA_MISMATCH = 11,
  FLOWHUB_LIMIT_REACHED = 12,
  // The hub said no for another reason.
  FLOWHUB_REFUSED = 13,
  // The hub ended the publication, as when another publisher took its name.
  FLOWHUB_FLOW_CLOSED = 14,
  FLOWHUB_TOO_LARGE = 15,
  // Some reliable messages could not be sent again after a lost connection.
  FLOWHUB_UNCONFIRMED = 16,
  FLOWHUB_NO_SUCH_OPERATION = 17,
  // The Operation's server went away before it replied. It may have run.
  FLOWHUB_TARGET_GONE = 18,
  // The call's own timeout passed. It may have run, but will not start now.
  FLOWHUB_NO_REPLY = 19,
  // The Operation ran and reported an error.
  FLOWHUB_OPERATION_FAILED = 20,
  // The system refused a socket, descriptor or thread.
  FLOWHUB_SYSTEM = 21,
  // A fault in the library.
  FLOWHUB_INTERNAL = 22,
  // A subscriber has missed a message, or there was none.
  FLOWHUB_UNDELIVERED = 23,
} flowhub_status;

typedef enum {
  // They outlived their TTL.
  FLOWHUB_GAP_EXPIRED = 1,
  // This subscriber held up the others, so the publisher went on without it.
  FLOWHUB_GAP_TOO_SLOW = 2,
  // A connection or a hub went away while they were in transit.
  FLOWHUB_GAP_INTERRUPTED = 3,
  // Retention or an operator deleted them from the store.
  FLOWHUB_GAP_DELETED = 5,
} flowhub_gap_reason;

// The state of a connection. Flows run only while it is connected.
typedef enum {
  FLOWHUB_STATE_DISCONNECTED = 0,
  FLOWHUB_STATE_CONNECTED = 1,
  // The hub is silent.
  FLOWHUB_STATE_DEGRADED = 2,
  // The hub is back, and the path and the clock are being confirmed.
  FLOWHUB_STATE_RECOVERING = 3,
} flowhub_state;

typedef enum {
  // No fresh command has come within the deadline.
  FLOWHUB_STOP_DEADLINE = 1,
  // The connection to the hub is down.
  FLOWHUB_STOP_PAUSED = 2,
  // The commander has gone, or the receiver was closed.
  FLOWHUB_STOP_CLOSED = 3,
  // Another commander has the flow. Its commands follow.
  FLOWHUB_STOP_TAKEN_OVER = 4,
  // An operator has held the robot with `flowhub hold`.
  FLOWHUB_STOP_HELD = 5,
} flowhub_stop_reason;

// From FLOWHUB_CALLER_CANCELLED on, no reply can reach the caller.
typedef enum {
  FLOWHUB_CALLER_WAITING = 0,
  // The caller or this client has lost its connection. The reply is kept for its return.
  FLOWHUB_CALLER_AWAY = 1,
  FLOWHUB_CALLER_CANCELLED = 2,
  FLOWHUB_CALLER_GONE = 3,
  FLOWHUB_CALLER_TIMED_OUT = 4,
} flowhub_caller_state;

typedef enum {
  FLOWHUB_FLOW_STATE_NEGOTIATING = 0,
  FLOWHUB_FLOW_STATE_ACTIVE = 1,
  FLOWHUB_FLOW_STATE_PAUSED = 2,
  FLOWHUB_FLOW_STATE_CLOSING = 3,
  FLOWHUB_FLOW_STATE_CLOSED = 4,
  FLOWHUB_FLOW_STATE_EXPIRED = 5,
} flowhub_flow_state;

typedef enum {
  FLOWHUB_NOTICE_MESSAGE = 1,
  FLOWHUB_NOTICE_GAP = 2,
  FLOWHUB_NOTICE_OPENED = 3,
  FLOWHUB_NOTICE_CLOSED = 4,
  // The flow has been silent for longer than its deadline.
  FLOWHUB_NOTICE_DEADLINE_MISSED = 5,
  // A flow matches the pattern but not the options.
  FLOWHUB_NOTICE_REFUSED = 6,
} flowhub_notice_kind;

// How a server stands to the other servers of its Operation.
typedef enum {
  // It gets all the calls.
  FLOWHUB_SERVE_SOLE = 0,
  // Each call goes to one of the servers that have this mode.
  FLOWHUB_SERVE_SHARED = 1,
  // It gets calls only while no other mode's server, and no earlier standby, is within reach.
  FLOWHUB_SERVE_STANDBY = 2,
} flowhub_serve_mode;

typedef enum {
  FLOWHUB_CLASS_COMMAND = 1,
  FLOWHUB_CLASS_TELEMETRY = 2,
  FLOWHUB_CLASS_RELIABLE = 3,
  FLOWHUB_CLASS_STORED = 4,
} flowhub_class;

typedef enum {
  // For commands alone.
  FLOWHUB_PRIORITY_URGENT = 1,
  FLOWHUB_PRIORITY_HIGH = 2,
  FLOWHUB_PRIORITY_NORMAL = 3,
  FLOWHUB_PRIORITY_LOW = 4,
} flowhub_priority;

typedef enum {
  FLOWHUB_BEST_EFFORT = 1,
  FLOWHUB_RELIABLE = 2,
} flowhub_reliability;

// A connection to a hub that restores itself, with its flows and services, whenever it is lost.
typedef struct flowhub_client flowhub_client;

// Gets the commands of one flow, and says when to stop.
typedef struct flowhub_commands flowhub_commands;

// A call whose reply has not been taken yet.
typedef struct flowhub_pending_call flowhub_pending_call;

// The sending end of one flow.
typedef struct flowhub_publisher flowhub_publisher;

// Receives the calls of one Operation.
typedef struct flowhub_service flowhub_service;

// Gets the messages of every flow that matches its pattern, now or later.
typedef struct flowhub_subscriber flowhub_subscriber;

// Describes a flow's payloads. The hub never interprets it. A publisher may leave fields NULL.
typedef struct {
  // Such as "geometry_msgs/msg/Twist".
  const char *name;
  // How payloads are encoded, such as "cdr".
  const char *encoding;
  // The language of the definition, such as "ros2msg".
  const char *definition_encoding;
  const void *definition;
  size_t definition_size;
} flowhub_schema;

// What a publisher asks for, and what the hub grants. Start from a `flowhub_qos_*` function and
// adjust it. A time or rate of 0 means none.
typedef struct {
  // A `flowhub_class`.
  uint32_t flow_class;
  // A `flowhub_reliability`.
  uint32_t reliability;
  // A `flowhub_priority`.
  uint32_t priority;
  // How many messages may go back to back in spite of the rate.
  uint32_t burst;
  double max_rate_hz;
  // How long after its publish call a message may still be delivered.
  uint64_t ttl_us;
  // The silence after which a subscriber is told.
  uint64_t deadline_us;
  // How long the grant lasts.
  uint64_t lifetime_us;
  uint32_t max_message_bytes;
  // Whether a new subscriber first gets the last message.
  bool latched;
  // How many of its last messages a latched flow keeps. More than 1 latches the flow.
  uint16_t keep_last;
} flowhub_qos;

// A flow as a subscriber was granted it.
typedef struct {
  const char *name;
  // The identity that publishes it.
  const char *publisher;
  // NULL if it has none.
  const flowhub_schema *schema;
  flowhub_qos qos;
  bool json;
} flowhub_flow;

// One message of a batch. Its fields are those of `flowhub_message`.
typedef struct {
  const void *payload;
  size_t size;
  uint64_t sequence;
  uint64_t age_us;
  const flowhub_flow *flow;
} flowhub_batch_message;

// Messages of a reliable flow that this subscriber will not get.
typedef struct {
  const char *flow_name;
  // -1 if the flow was cut off, when it may be any number, or none.
  int64_t count;
  flowhub_gap_reason reason;
} flowhub_gap;

// What one call of `flowhub_subscriber_recv_many` has taken. Its pointers last until the next such
// call with it, or until it is freed.
typedef struct {
  const flowhub_batch_message *messages;
  size_t count;
  // What reliable flows missed before the first message. They miss nothing between its messages.
  const flowhub_gap *gaps;
  size_t gap_count;
} flowhub_batch;

// The parameters or the result of a call: bytes or JSON text, of up to 16 MiB.
typedef struct {
  // In a result, JSON is followed by a NUL that `size` does not count.
  const void *data;
  size_t size;
  bool is_json;
} flowhub_body;

// Where and as whom to connect. Any field may be NULL.
typedef struct {
  // A file from `flowhub enroll`. By default FLOWHUB_CREDENTIAL, else the local operator's.
  const char *credential;
  // Addresses in place of the credential's, with commas between them.
  const char *hub;
  // The name to take, with a credential for a pattern such as load-*.
  const char *name;
} flowhub_options;

// A change in the connection, or a warning about a flow, such as a path too slow for its TTL.
typedef struct {
  flowhub_state state;
  // A line for a log.
  char text[124];
} flowhub_event;

// The connection as it is now. The numbers are 0 between connections.
typedef struct {
  flowhub_state state;
  uint64_t round_trip_us;
  uint64_t sent_datagrams;
  uint64_t lost_datagrams;
} flowhub_link;

// What has become of a client's messages:
// published + received + copied = sent + delivered + dropped + queued.
typedef struct {
  uint64_t published;
  uint64_t received;
  uint64_t copied;
  uint64_t sent;
  uint64_t delivered;
  uint64_t dropped;
  int64_t queued;
} flowhub_ledger;

// A message that was within its TTL when it was taken. Its pointers last until it is freed.
typedef struct {
  // Not NUL-terminated, and not aligned.
  const void *payload;
  size_t size;
  // Counts from 1 on the hop from the hub, and starts again when the flow does. For a message from
  // the store it is the position, which is the same each time and higher than any stored before.
  uint64_t sequence;
  // The most time that can have passed between the publish call and the receive call.
  uint64_t age_us;
  // What reliable flows missed since the message before.
  const flowhub_gap *gaps;
  size_t gap_count;
  flowhub_flow flow;
} flowhub_message;

// What one of the hub's addresses gave. The numbers are 0 where nothing was measured.
typedef struct {
  // As the list has it. A name gives a diagnosis for each of its addresses.
  const char *hub;
  // NULL for a URL, and for a name that did not resolve.
  const char *address;
  // NULL if the hub accepted the credential.
  const char *problem;
  // Several lines for people to read.
  const char *text;
  uint64_t round_trip_us;
  // What the default command TTL leaves for the commander's own round trip to the hub.
  uint64_t command_ttl_left_us;
  // The largest IP packet that reached the hub.
  uint32_t mtu;
} flowhub_diagnosis;

// A call that had not expired when it was taken. Its pointers last until it is freed.
typedef struct {
  const char *operation;
  // The identity that calls.
  const char *caller;
  // JSON, which is `null` if the caller sent bytes.
  const char *params;
  // For how long the caller was sure to go on waiting, when the request was taken.
  uint64_t time_left_us;
  // The parameters if the caller sent bytes, and otherwise NULL.
  const void *bytes;
  size_t size;
} flowhub_request;

// What a publisher may say beside its QoS. All zero is the default.
typedef struct {
  const flowhub_schema *schema;
  // Declares the payloads to be JSON.
  bool json;
  // Displaces whoever holds the name, even in the middle of driving. The hub logs it.
  bool take;
} flowhub_publish_options;

// The least that a publisher or a subscriber accepts as its grant. Zero accepts anything.
typedef struct {
  uint64_t ttl_us;
  double rate_hz;
  uint32_t message_bytes;
  bool reliable;
} flowhub_minimum;

// One message for `flowhub_publish_many`.
typedef struct {
  const void *data;
  size_t size;
} flowhub_payload;

// Where a publication stands.
typedef struct {
  flowhub_flow_state state;
  // Whether anyone is subscribed, as far as the hub has said.
  bool subscribed;
  // The hub's grant, which may be less than was asked for. All zero while there is none.
  flowhub_qos grant;
  // How many subscribers of a reliable flow are out of reach. The hub keeps its messages for them.
  uint32_t away;
} flowhub_publication;

// How to read stored flows. All zero reads from the oldest message, under no name.
typedef struct {
  // Names the subscription, which then goes on where it stopped. A message counts as finished once
  // the program asks for the next, or acknowledges it.
  const char *durable;
  // Where to start, unless the name is known: a time by the hub's clock, or FLOWHUB_SINCE_NOW.
  int64_t since_unix_us;
  // No message counts as finished until it is acknowledged.
  bool acknowledge_manually;
} flowhub_stored_options;

// How to receive flows. Whatever is zero is inherited from each publisher.
typedef struct {
  // Has the hub thin each best-effort flow to this rate.
  double max_rate_hz;
  // Shortens the TTL.
  uint64_t ttl_us;
  // FLOWHUB_BEST_EFFORT takes reliable flows as best-effort; FLOWHUB_RELIABLE refuses others.
  uint32_t reliability;
  // A `flowhub_class`: refuses flows of any other.
  uint32_t flow_class;
  // Refuses flows whose schema has another name.
  const char *schema;
  // Fails if no such flow exists now, in place of waiting for one.
  bool must_exist;
} flowhub_subscribe_options;

// A message or an event of a subscription. Its pointers last until it is freed, and each is NULL
// where it does not apply.
typedef struct {
  flowhub_notice_kind kind;
  // For every kind but a refusal.
  const flowhub_flow *flow;
  // Part of the notice: do not free it.
  const flowhub_message *message;
  const flowhub_gap *gap;
  // Why a flow was closed or refused, or what a gap missed.
  const char *text;
} flowhub_notice;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Makes an empty batch, which each call fills with at most `most` messages.
flowhub_status flowhub_batch_new(size_t most, flowhub_batch **batch);

// Waits for a message, and fills `batch` with it and those that have come after it. A command comes
// by itself. After a failure the batch is empty.
flowhub_status flowhub_subscriber_recv_many(const flowhub_subscriber *subscriber,
                                            int32_t timeout_ms,
                                            flowhub_batch *batch);

void flowhub_batch_free(flowhub_batch *batch);

// Frees a result. A body that the application made is its own to free.
void flowhub_body_free(flowhub_body *body);

// The library's version, such as "0.1.0". The string is static.
const char *flowhub_version(void);

// Connects, and fails if no hub has accepted the credential in time. `options` may be NULL.
flowhub_status flowhub_connect(const flowhub_options *options,
                               int32_t timeout_ms,
                               flowhub_client **client);

// Returns at once and connects whenever a hub is there, as a robot should when it boots.
// Flows can be set up meanwhile; a refusal then shows in their later calls.
flowhub_status flowhub_start(const flowhub_options *options, flowhub_client **client);

// Puts a new key in the credential file, and has the hub retire the old one. No connection ends.
flowhub_status flowhub_client_replace_key(const flowhub_client *client);

// Gives FLOWHUB_UNREACHABLE if no hub has answered in time.
flowhub_status flowhub_client_wait_connected(const flowhub_client *client, int32_t timeout_ms);

// The name under which relative flow names lie. It lasts as long as the client.
const char *flowhub_client_name(const flowhub_client *client);

// Takes the next change in the connection.
flowhub_status flowhub_client_next_event(const flowhub_client *client,
                                         int32_t timeout_ms,
                                         flowhub_event *event);

// A descriptor to poll for `flowhub_client_next_event`, or -1.
int32_t flowhub_client_fd(const flowhub_client *client);

flowhub_status flowhub_client_link(const flowhub_client *client, flowhub_link *link);

flowhub_status flowhub_client_ledger(const flowhub_client *client, flowhub_ledger *ledger);

// Counts the drops under one reason, such as "expired" or "queue_full".
flowhub_status flowhub_client_drops(const flowhub_client *client,
                                    const char *reason,
                                    uint64_t *count);

// Gives what was published up to five seconds to reach the hub, says whether it did, and closes
// the connection with all its flows. Each handle must still be freed.
flowhub_status flowhub_client_close(const flowhub_client *client);

// The connection lasts until the last handle made from it is freed too. That call closes it as
// `flowhub_client_close` does, but cannot report a failure. Every `_free` function accepts NULL.
void flowhub_client_free(flowhub_client *client);

// Subscribes to one flow, and accepts it only with the command class.
flowhub_status flowhub_subscribe_commands(const flowhub_client *client,
                                          const char *name,
                                          flowhub_commands **commands);

// FLOWHUB_OK gives the newest command. FLOWHUB_STOP comes once a deadline without one, whatever
// becomes of the hub, and sets `reason` unless that is NULL. FLOWHUB_TIMEOUT means that the last
// answer still holds. On anything else, stop too.
flowhub_status flowhub_commands_recv(const flowhub_commands *commands,
                                     int32_t timeout_ms,
                                     flowhub_stop_reason *reason,
                                     flowhub_message **command);

// An error if commands can never come again, as when the credential has been revoked.
flowhub_status flowhub_commands_check(const flowhub_commands *commands);

// A descriptor to poll for `flowhub_commands_recv`, or -1. A stop makes it readable too.
int32_t flowhub_commands_fd(const flowhub_commands *commands);

// Unsubscribes. From then on it gives only FLOWHUB_STOP, at once.
void flowhub_commands_close(const flowhub_commands *commands);

// Closes it too.
void flowhub_commands_free(flowhub_commands *commands);

// Tries each of the hub's addresses by itself, as `flowhub ping --verbose` does. Then it calls
// `report` for each, on this thread, with a diagnosis that lasts until `report` returns.
// Each lookup and each connection may take `timeout_ms`. `options` may be NULL.
flowhub_status flowhub_diagnose(const flowhub_options *options,
                                int32_t timeout_ms,
                                void (*report)(const flowhub_diagnosis *diagnosis, void *context),
                                void *context);

void flowhub_message_free(flowhub_message *message);

// Calls an Operation with JSON `params`, or NULL for none. Its handler runs at most once, and never
// starts after the timeout. Free the JSON `result` with `flowhub_string_free`.
flowhub_status flowhub_call(const flowhub_client *client,
                            const char *operation,
                            const char *params,
                            int32_t timeout_ms,
                            char **result);

// As `flowhub_call`, where the parameters or the result may be bytes. NULL `params` are JSON's
// null. Free the `result` with `flowhub_body_free`.
flowhub_status flowhub_call_with(const flowhub_client *client,
                                 const char *operation,
                                 const flowhub_body *params,
                                 int32_t timeout_ms,
                                 flowhub_body **result);

void flowhub_string_free(char *string);

// As `flowhub_call`, without waiting for the reply.
flowhub_status flowhub_call_start(const flowhub_client *client,
                                  const char *operation,
                                  const char *params,
                                  int32_t timeout_ms,
                                  flowhub_pending_call **call);

// As `flowhub_call_with`, without waiting for the reply.
flowhub_status flowhub_call_start_with(const flowhub_client *client,
                                       const char *operation,
                                       const flowhub_body *params,
                                       int32_t timeout_ms,
                                       flowhub_pending_call **call);

// Takes the call's outcome, once. After FLOWHUB_TIMEOUT the call is still under way.
flowhub_status flowhub_pending_call_result(const flowhub_pending_call *call,
                                           int32_t timeout_ms,
                                           char **result);

// As `flowhub_pending_call_result`, where the result may be bytes. Free it with
// `flowhub_body_free`.
flowhub_status flowhub_pending_call_body(const flowhub_pending_call *call,
                                         int32_t timeout_ms,
                                         flowhub_body **result);

// Takes the handler's next report as JSON, which you free with `flowhub_string_free`.
// FLOWHUB_CLOSED says that there will be no more, and that the outcome can be taken.
flowhub_status flowhub_pending_call_progress(const flowhub_pending_call *call,
                                             int32_t timeout_ms,
                                             char **progress);

// Tells the handler, which may finish all the same. Waits on the call return FLOWHUB_CLOSED.
void flowhub_pending_call_cancel(const flowhub_pending_call *call);

// A descriptor to poll for `flowhub_pending_call_result` or `_progress`, or -1.
int32_t flowhub_pending_call_fd(const flowhub_pending_call *call);

// A call that is freed before its reply is cancelled.
void flowhub_pending_call_free(flowhub_pending_call *call);

// Serves an Operation. A name with no leading slash lies under the client's own.
flowhub_status flowhub_serve(const flowhub_client *client,
                             const char *operation,
                             flowhub_service **service);

// As `flowhub_serve`, for an Operation that has several servers. `mode` is a `flowhub_serve_mode`.
flowhub_status flowhub_serve_as(const flowhub_client *client,
                                const char *operation,
                                uint32_t mode,
                                flowhub_service **service);

// Takes the next request whose caller is still waiting.
flowhub_status flowhub_service_recv(const flowhub_service *service,
                                    int32_t timeout_ms,
                                    flowhub_request **request);

// A descriptor to poll for `flowhub_service_recv`, or -1.
int32_t flowhub_service_fd(const flowhub_service *service);

// Stops serving. Calls that are waiting return FLOWHUB_CLOSED.
void flowhub_service_close(const flowhub_service *service);

// Closes it too.
void flowhub_service_free(flowhub_service *service);

// For how much longer the caller waits: 0 once the call is known to have ended, or is answered.
uint64_t flowhub_request_time_left_us(const flowhub_request *request);

// Waits until the call has ended or `timeout_ms` has passed, and says how its caller stands.
flowhub_caller_state flowhub_request_caller_state(const flowhub_request *request,
                                                  int32_t timeout_ms);

// A descriptor to poll for the end of the call, with `flowhub_request_caller_state`, or -1.
int32_t flowhub_request_fd(const flowhub_request *request);

// Sends the caller up to 3 KiB of JSON, and never waits. If the call has ended, it fails as
// `flowhub_request_reply` does.
flowhub_status flowhub_request_progress(const flowhub_request *request, const char *progress);

// Answers with a JSON `result`, or NULL for none. The request must still be freed.
// FLOWHUB_NO_REPLY says that the time is up, and FLOWHUB_TARGET_GONE that the call ended early.
flowhub_status flowhub_request_reply(const flowhub_request *request, const char *result);

// As `flowhub_request_reply`, with `size` bytes as the result.
flowhub_status flowhub_request_reply_bytes(const flowhub_request *request,
                                           const void *result,
                                           size_t size);

// Answers with an error, which the caller gets as FLOWHUB_OPERATION_FAILED with this text.
flowhub_status flowhub_request_fail(const flowhub_request *request, const char *why);

// A request that is freed unanswered fails its call.
void flowhub_request_free(flowhub_request *request);

// Opens a flow and, if the client is connected, waits for the hub's grant. A name with no leading
// slash lies under the client's own. `options` may be NULL.
flowhub_status flowhub_advertise(const flowhub_client *client,
                                 const char *name,
                                 flowhub_qos qos,
                                 const flowhub_publish_options *options,
                                 flowhub_publisher **publisher);

// As `flowhub_advertise`, but refused if the hub's rules cut the grant below `minimum`.
flowhub_status flowhub_advertise_at_least(const flowhub_client *client,
                                          const char *name,
                                          flowhub_qos qos,
                                          const flowhub_publish_options *options,
                                          flowhub_minimum minimum,
                                          flowhub_publisher **publisher);

// As `flowhub_advertise` for a stored flow. It keeps what the hub has not confirmed in `directory`,
// and first sends what an earlier run has left there. Each publish call waits for the disk.
flowhub_status flowhub_advertise_with_outbox(const flowhub_client *client,
                                             const char *name,
                                             flowhub_qos qos,
                                             const flowhub_publish_options *options,
                                             const char *directory,
                                             flowhub_publisher **publisher);

// Publishes one message. Only a reliable flow waits, while its queue is full or its rate is used
// up. After FLOWHUB_TIMEOUT the message has not been published.
flowhub_status flowhub_publish(const flowhub_publisher *publisher,
                               const void *payload,
                               size_t size,
                               int32_t timeout_ms);

// As `flowhub_publish` for each of `count` payloads, and much quicker for small ones. If one is too
// large, none is published. `published`, which may be NULL, gets how many were, even on a failure.
flowhub_status flowhub_publish_many(const flowhub_publisher *publisher,
                                    const flowhub_payload *payloads,
                                    size_t count,
                                    int32_t timeout_ms,
                                    size_t *published);

// A descriptor that is readable while `flowhub_publish` may have room, or -1. Poll it only after
// FLOWHUB_TIMEOUT, since there usually is room.
int32_t flowhub_publisher_fd(const flowhub_publisher *publisher);

// Waits until all that was published has been sent and, if reliable, the hub has it.
flowhub_status flowhub_publisher_flush(const flowhub_publisher *publisher, int32_t timeout_ms);

// Waits until every subscriber has taken all that was published so far. It returns
// `FLOWHUB_UNDELIVERED` if one has missed a message since the last call, or none had them all.
flowhub_status flowhub_publisher_wait_delivered(const flowhub_publisher *publisher,
                                                int32_t timeout_ms);

// Waits until the flow has a subscriber.
flowhub_status flowhub_publisher_wait_subscribed(const flowhub_publisher *publisher,
                                                 int32_t timeout_ms);

// Fills in `publication`. If the hub refused or ended the flow, it also returns that error.
flowhub_status flowhub_publisher_status(const flowhub_publisher *publisher,
                                        flowhub_publication *publication);

// Closes the flow after what was published has gone, without waiting for that.
void flowhub_publisher_close(const flowhub_publisher *publisher);

// Closes it too.
void flowhub_publisher_free(flowhub_publisher *publisher);

// Best-effort and urgent, with a TTL of 200 ms and a deadline of 250 ms.
flowhub_qos flowhub_qos_command(void);

// Best-effort, with a TTL of one second.
flowhub_qos flowhub_qos_telemetry(void);

// In order and exactly once, or with an explicit gap. No TTL.
flowhub_qos flowhub_qos_reliable(void);

// Reliable, and kept on the hub's disk with or without subscribers.
flowhub_qos flowhub_qos_stored(void);

// A few words for a `flowhub_status`. The string is static.
const char *flowhub_status_text(int32_t status);

// A sentence on this thread's last status other than FLOWHUB_OK, with its cause and remedy.
// It is never NULL, and lasts until another call on this thread gives such a status.
const char *flowhub_last_error(void);

// Reads the stored flows that match a pattern. Each message's `sequence` is its position. `options`
// may be NULL.
flowhub_status flowhub_subscribe_stored(const flowhub_client *client,
                                        const char *pattern,
                                        const flowhub_stored_options *options,
                                        flowhub_subscriber **subscriber);

// For a named subscription: the program has finished with what it has received, up to this position
// and with it. UINT64_MAX stands for all, and suits a group too. Closing acknowledges nothing.
flowhub_status flowhub_subscriber_acknowledge(const flowhub_subscriber *subscriber,
                                              uint64_t position);

// For a named subscription: waits until the hub's disk has what has been acknowledged.
flowhub_status flowhub_subscriber_flush(const flowhub_subscriber *subscriber, int32_t timeout_ms);

// Subscribes to a name, or to a pattern in which `*` is one segment and `**` any number.
// `options` may be NULL.
flowhub_status flowhub_subscribe(const flowhub_client *client,
                                 const char *pattern,
                                 const flowhub_subscribe_options *options,
                                 flowhub_subscriber **subscriber);

// As `flowhub_subscribe`, but refuses each flow whose grant is below `minimum`.
flowhub_status flowhub_subscribe_at_least(const flowhub_client *client,
                                          const char *pattern,
                                          const flowhub_subscribe_options *options,
                                          flowhub_minimum minimum,
                                          flowhub_subscriber **subscriber);

// As `flowhub_subscribe_at_least`, but shares the flows with the other members of `group`, each flow
// going to one. A message counts as finished once you ask for the next, or close the subscriber.
flowhub_status flowhub_subscribe_in_group(const flowhub_client *client,
                                          const char *pattern,
                                          const flowhub_subscribe_options *options,
                                          flowhub_minimum minimum,
                                          const char *group,
                                          flowhub_subscriber **subscriber);

// Takes the next message. A flow that the options refuse gives an error once, and the
// subscription goes on.
flowhub_status flowhub_subscriber_recv(const flowhub_subscriber *subscriber,
                                       int32_t timeout_ms,
                                       flowhub_message **message);

// Takes the next message or event, in the order in which they happened.
flowhub_status flowhub_subscriber_next(const flowhub_subscriber *subscriber,
                                       int32_t timeout_ms,
                                       flowhub_notice **notice);

void flowhub_notice_free(flowhub_notice *notice);

// A descriptor to poll for `flowhub_subscriber_recv` or `flowhub_subscriber_next`, or -1.
int32_t flowhub_subscriber_fd(const flowhub_subscriber *subscriber);

// Unsubscribes. Calls that are waiting return FLOWHUB_CLOSED.
void flowhub_subscriber_close(const flowhub_subscriber *subscriber);

// Closes it too.
void flowhub_subscriber_free(flowhub_subscriber *subscriber);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FLOWHUB_H */

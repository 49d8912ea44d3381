// Uses every function against the hub that the environment names.

#define _POSIX_C_SOURCE 200809L

#include <flowhub.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

// No wait in a passing test comes near it, however busy the machine is.
enum { PATIENCE_MS = 30000 };

static void check(bool holds, int line, const char *condition) {
    if (!holds) {
        fprintf(stderr, "api.c:%d: %s (last error: %s)\n", line, condition, flowhub_last_error());
        abort();
    }
}

#define CHECK(condition) check(condition, __LINE__, #condition)
#define OK(call) CHECK((call) == FLOWHUB_OK)
#define SAME(text, expected) CHECK(strcmp(text, expected) == 0)
#define FAILS(call, status, cause) CHECK((call) == (status) && strstr(flowhub_last_error(), cause))

static bool is_readable(int descriptor, int timeout_ms) {
    struct pollfd source = {.fd = descriptor, .events = POLLIN};
    return poll(&source, 1, timeout_ms) == 1 && source.revents == POLLIN;
}

// Repeats a call with a timeout of 0, as an event loop would, and expects `status` from it.
#define POLLED(descriptor, call, status)                                                           \
    do {                                                                                           \
        flowhub_status outcome;                                                                    \
        do {                                                                                       \
            CHECK(is_readable(descriptor, PATIENCE_MS));                                           \
        } while ((outcome = (call)) == FLOWHUB_TIMEOUT);                                           \
        CHECK(outcome == (status));                                                                \
    } while (0)

static flowhub_client *connect_client(void) {
    flowhub_client *client;
    OK(flowhub_connect(NULL, PATIENCE_MS, &client));
    return client;
}

static flowhub_publisher *advertise(flowhub_client *client, const char *name, flowhub_qos qos) {
    flowhub_publisher *publisher;
    OK(flowhub_advertise(client, name, qos, NULL, &publisher));
    return publisher;
}

static flowhub_subscriber *subscribe(flowhub_client *client, const char *pattern) {
    flowhub_subscriber *subscriber;
    OK(flowhub_subscribe(client, pattern, NULL, &subscriber));
    return subscriber;
}

static void a_message_describes_its_flow_and_outlives_its_client(void) {
    flowhub_client *client = connect_client();
    flowhub_schema schema = {.name = "Pose", .definition = "{}", .definition_size = 2};
    flowhub_publish_options options = {.schema = &schema, .json = true};
    flowhub_subscribe_options wanted = {.schema = "Pose", .must_exist = true, .ttl_us = 50000000};
    flowhub_qos qos = flowhub_qos_reliable();
    qos.priority = FLOWHUB_PRIORITY_HIGH;
    qos.latched = true;
    qos.keep_last = 3;
    flowhub_publisher *publisher;
    flowhub_subscriber *subscriber;
    flowhub_message *message;
    flowhub_publication publication;
    flowhub_ledger ledger;

    FAILS(flowhub_subscribe(client, "pose", &wanted, &subscriber), FLOWHUB_NO_SUCH_FLOW, "pose");
    OK(flowhub_advertise(client, "pose", qos, &options, &publisher));
    OK(flowhub_publish(publisher, "a\0b", 3, FLOWHUB_FOREVER));
    OK(flowhub_publisher_flush(publisher, PATIENCE_MS));
    OK(flowhub_subscribe(client, "pose", &wanted, &subscriber));
    OK(flowhub_publisher_wait_subscribed(publisher, PATIENCE_MS));
    OK(flowhub_publisher_status(publisher, &publication));
    CHECK(publication.state == FLOWHUB_FLOW_STATE_ACTIVE && publication.subscribed);
    CHECK(publication.grant.latched && publication.grant.ttl_us == 0);
    CHECK(publication.grant.keep_last == 3);
    CHECK(flowhub_publisher_wait_delivered(publisher, 50) == FLOWHUB_TIMEOUT && !publication.away);
    OK(flowhub_subscriber_recv(subscriber, PATIENCE_MS, &message));
    OK(flowhub_publisher_wait_delivered(publisher, PATIENCE_MS));
    OK(flowhub_client_ledger(client, &ledger));
    CHECK(ledger.published == 1 && ledger.delivered == 1 && ledger.queued == 0);
    SAME(message->flow.publisher, flowhub_client_name(client));
    flowhub_client_free(client);
    flowhub_subscriber_free(subscriber);
    flowhub_publisher_free(publisher);

    CHECK(message->size == 3 && memcmp(message->payload, "a\0b", 3) == 0);
    CHECK(message->sequence == 1 && message->age_us > 0 && message->gap_count == 0);
    SAME(message->flow.name, "/operator/pose");
    SAME(message->flow.schema->name, "Pose");
    CHECK(memcmp(message->flow.schema->definition, "{}", 2) == 0 && message->flow.json);
    CHECK(message->flow.qos.priority == FLOWHUB_PRIORITY_HIGH);
    CHECK(message->flow.qos.ttl_us == wanted.ttl_us);
    flowhub_message_free(message);
}

static void notices_and_gaps_come_in_order(flowhub_client *client) {
    flowhub_qos qos = flowhub_qos_reliable();
    qos.ttl_us = 1000000;
    flowhub_subscriber *events = subscribe(client, "log"), *messages = subscribe(client, "log");
    flowhub_publisher *publisher = advertise(client, "log", qos);
    OK(flowhub_publish(publisher, "stale", 5, 0));
    poll(NULL, 0, 1100);
    OK(flowhub_publish(publisher, NULL, 0, 0));
    flowhub_publisher_close(publisher);
    FAILS(flowhub_publish(publisher, NULL, 0, 0), FLOWHUB_CLOSED, "closed");

    const flowhub_notice_kind kinds[] = {FLOWHUB_NOTICE_OPENED, FLOWHUB_NOTICE_GAP,
                                         FLOWHUB_NOTICE_MESSAGE, FLOWHUB_NOTICE_CLOSED};
    for (int index = 0; index < 4; index++) {
        flowhub_notice *notice;
        OK(flowhub_subscriber_next(events, PATIENCE_MS, &notice));
        CHECK(notice->kind == kinds[index]);
        SAME(notice->flow->name, "/operator/log");
        CHECK(index == 1 ? notice->gap->count == 1 : !notice->gap);
        CHECK(index == 2 ? notice->message->size == 0 : !notice->message);
        CHECK(index != 3 || strstr(notice->text, "PUBLISHER_STOPPED"));
        flowhub_notice_free(notice);
    }
    flowhub_message *message;
    OK(flowhub_subscriber_recv(messages, PATIENCE_MS, &message));
    CHECK(message->gap_count == 1 && message->gaps[0].reason == FLOWHUB_GAP_EXPIRED);
    uint64_t expired;
    OK(flowhub_client_drops(client, "expired", &expired));
    CHECK(expired == 2);
    flowhub_message_free(message);
    flowhub_publisher_free(publisher);
    flowhub_subscriber_free(events);
    flowhub_subscriber_free(messages);
}

static void one_thread_moves_a_flood_by_polling(flowhub_client *client) {
    flowhub_subscriber *subscriber = subscribe(client, "flood");
    flowhub_publisher *publisher = advertise(client, "flood", flowhub_qos_reliable());
    struct pollfd sources[] = {{.fd = flowhub_subscriber_fd(subscriber), .events = POLLIN},
                               {.fd = flowhub_publisher_fd(publisher), .events = POLLIN}};
    enum { COUNT = 2000 };
    int payload[2500] = {0}, received = 0, pushbacks = 0;
    flowhub_message *message;
    while (received < COUNT) {
        CHECK(poll(sources, payload[0] < COUNT ? 2 : 1, PATIENCE_MS) > 0);
        while (sources[1].revents && payload[0] < COUNT) {
            if (flowhub_publish(publisher, payload, sizeof payload, 0) == FLOWHUB_TIMEOUT) {
                pushbacks++;
                break;
            }
            payload[0]++;
        }
        while (sources[0].revents && !flowhub_subscriber_recv(subscriber, 0, &message)) {
            CHECK(memcmp(message->payload, &received, sizeof received) == 0);
            received++;
            flowhub_message_free(message);
        }
    }
    CHECK(pushbacks > 0);
    // A wake-up may be under way still, but an idle descriptor must settle.
    for (int tries = 0; is_readable(sources[0].fd, 20); tries++) {
        CHECK(flowhub_subscriber_recv(subscriber, 0, &message) == FLOWHUB_TIMEOUT && tries < 10);
    }
    flowhub_publisher_free(publisher);
    flowhub_subscriber_free(subscriber);
}

static void a_stop_makes_the_descriptor_readable(flowhub_client *client) {
    flowhub_commands *commands;
    flowhub_message *command;
    flowhub_stop_reason reason;
    OK(flowhub_subscribe_commands(client, "arm", &commands));
    int descriptor = flowhub_commands_fd(commands);
    for (int turn = 0; turn < 2; turn++) {
        POLLED(descriptor, flowhub_commands_recv(commands, 0, &reason, &command), FLOWHUB_STOP);
        CHECK(reason == FLOWHUB_STOP_DEADLINE && !command);
    }

    flowhub_qos lasting = flowhub_qos_command();
    lasting.ttl_us = lasting.deadline_us = 5000000;
    flowhub_publisher *publisher = advertise(client, "arm", lasting);
    OK(flowhub_publish(publisher, "up", 2, 0));
    while (flowhub_commands_recv(commands, FLOWHUB_FOREVER, NULL, &command) == FLOWHUB_STOP) {
    }
    CHECK(command->size == 2 && command->flow.qos.flow_class == FLOWHUB_CLASS_COMMAND);
    flowhub_message_free(command);

    flowhub_client *other = connect_client();
    flowhub_publish_options take = {.take = true};
    flowhub_publisher *taker;
    OK(flowhub_advertise(other, "arm", lasting, &take, &taker));
    POLLED(descriptor, flowhub_commands_recv(commands, 0, &reason, &command), FLOWHUB_STOP);
    CHECK(reason == FLOWHUB_STOP_TAKEN_OVER);
    OK(flowhub_publisher_wait_subscribed(taker, PATIENCE_MS));
    OK(flowhub_commands_check(commands));
    flowhub_commands_close(commands);
    CHECK(flowhub_commands_check(commands) == FLOWHUB_CLOSED);
    flowhub_commands_free(commands);
    flowhub_publisher_free(publisher);
    flowhub_publisher_free(taker);
    flowhub_client_free(other);
}

static void calls_carry_bytes(flowhub_client *client) {
    static unsigned char map[500000];
    memset(map + 1, 7, sizeof map - 1);
    const flowhub_body bytes = {map, sizeof map, false}, json = {"[1]junk", 3, true};
    flowhub_service *service;
    flowhub_pending_call *call;
    flowhub_request *request;
    flowhub_body *result;
    char *text;
    FAILS(flowhub_call_with(client, "map", NULL, PATIENCE_MS, &result), FLOWHUB_NO_SUCH_OPERATION,
          "map");
    OK(flowhub_serve(client, "map", &service));

    OK(flowhub_call_start_with(client, "map", &bytes, PATIENCE_MS, &call));
    OK(flowhub_service_recv(service, PATIENCE_MS, &request));
    CHECK(request->size == sizeof map && memcmp(request->bytes, map, sizeof map) == 0);
    OK(flowhub_request_reply(request, "[2]"));
    OK(flowhub_pending_call_body(call, PATIENCE_MS, &result));
    CHECK(result->is_json && result->size == 3 && strcmp(result->data, "[2]") == 0);
    flowhub_body_free(result);
    flowhub_request_free(request);
    flowhub_pending_call_free(call);

    for (int as_text = 0; as_text <= 1; as_text++) {
        OK(flowhub_call_start_with(client, "map", &json, PATIENCE_MS, &call));
        OK(flowhub_service_recv(service, PATIENCE_MS, &request));
        CHECK(!request->bytes && strcmp(request->params, "[1]") == 0);
        OK(flowhub_request_reply_bytes(request, map, sizeof map));
        if (as_text) {
            FAILS(flowhub_pending_call_result(call, PATIENCE_MS, &text), FLOWHUB_OPERATION_FAILED,
                  "bytes");
        } else {
            OK(flowhub_pending_call_body(call, PATIENCE_MS, &result));
            CHECK(!result->is_json && result->size == sizeof map);
            CHECK(memcmp(result->data, map, sizeof map) == 0);
            flowhub_body_free(result);
        }
        flowhub_request_free(request);
        flowhub_pending_call_free(call);
    }
    flowhub_service_free(service);
}

static void operations_are_called_and_served(flowhub_client *client) {
    flowhub_service *service;
    char *result;
    FAILS(flowhub_call(client, "echo", NULL, PATIENCE_MS, &result), FLOWHUB_NO_SUCH_OPERATION,
          "echo");
    OK(flowhub_serve(client, "echo", &service));
    CHECK(flowhub_call(client, "echo", NULL, 20, &result) == FLOWHUB_NO_REPLY && !result);

    enum { REPLY, FAIL, FORGET };
    for (int answer = REPLY; answer <= FORGET; answer++) {
        flowhub_pending_call *call;
        flowhub_request *request;
        OK(flowhub_call_start(client, "echo", "[1, \"\\u0000\"]", PATIENCE_MS, &call));
        POLLED(flowhub_service_fd(service), flowhub_service_recv(service, 0, &request), FLOWHUB_OK);
        CHECK(flowhub_pending_call_result(call, 1, &result) == FLOWHUB_TIMEOUT);
        SAME(request->operation, "/operator/echo");
        CHECK(request->time_left_us > 0);
        if (answer == REPLY) {
            FAILS(flowhub_request_reply(request, "{"), FLOWHUB_INVALID, "not valid JSON");
            OK(flowhub_request_reply(request, request->params));
            FAILS(flowhub_request_fail(request, "late"), FLOWHUB_INVALID, "answered already");
        } else if (answer == FAIL) {
            OK(flowhub_request_fail(request, "jammed"));
        }
        flowhub_request_free(request);
        POLLED(flowhub_pending_call_fd(call), flowhub_pending_call_result(call, 0, &result),
               answer == REPLY ? FLOWHUB_OK : FLOWHUB_OPERATION_FAILED);
        CHECK(answer == REPLY ? strcmp(result, "[1,\"\\u0000\"]") == 0
                              : !!strstr(flowhub_last_error(), answer == FAIL ? "jam" : "no reply"));
        flowhub_string_free(result);
        CHECK(flowhub_pending_call_result(call, 0, &result) == FLOWHUB_CLOSED);
        flowhub_pending_call_free(call);
    }

    flowhub_pending_call *abandoned;
    flowhub_request *request;
    OK(flowhub_call_start(client, "echo", NULL, 10 * PATIENCE_MS, &abandoned));
    OK(flowhub_service_recv(service, PATIENCE_MS, &request));
    CHECK(flowhub_request_time_left_us(request) > 0);
    flowhub_pending_call_free(abandoned);
    // The hub answers in order, so word of the abandoned call comes before this refusal.
    CHECK(flowhub_call(client, "none", NULL, PATIENCE_MS, &result) == FLOWHUB_NO_SUCH_OPERATION);
    CHECK(flowhub_request_time_left_us(request) == 0);
    FAILS(flowhub_request_reply(request, NULL), FLOWHUB_TARGET_GONE, "ended before the reply");
    flowhub_request_free(request);
    flowhub_service_close(service);
    flowhub_service_free(service);
}

static void long_calls_have_progress_and_can_be_cancelled(flowhub_client *client) {
    flowhub_service *service;
    flowhub_pending_call *call;
    flowhub_request *request;
    char *text;
    FAILS(flowhub_serve_as(client, "go", 7, &service), FLOWHUB_INVALID, "flowhub_serve_mode");
    OK(flowhub_serve_as(client, "go", FLOWHUB_SERVE_STANDBY, &service));
    for (int is_cancelled = 0; is_cancelled <= 1; is_cancelled++) {
        OK(flowhub_call_start(client, "go", NULL, 10 * PATIENCE_MS, &call));
        OK(flowhub_service_recv(service, PATIENCE_MS, &request));
        CHECK(flowhub_request_caller_state(request, 1) == FLOWHUB_CALLER_WAITING);
        OK(flowhub_request_progress(request, "0.5"));
        POLLED(flowhub_pending_call_fd(call), flowhub_pending_call_progress(call, 0, &text),
               FLOWHUB_OK);
        SAME(text, "0.5");
        flowhub_string_free(text);
        if (is_cancelled) {
            flowhub_pending_call_cancel(call);
            CHECK(flowhub_request_fd(request) >= 0);
            CHECK(flowhub_request_caller_state(request, PATIENCE_MS) == FLOWHUB_CALLER_CANCELLED);
            FAILS(flowhub_request_progress(request, "0.6"), FLOWHUB_TARGET_GONE, "ended");
        } else {
            OK(flowhub_request_reply(request, "1"));
        }
        CHECK(flowhub_pending_call_progress(call, PATIENCE_MS, &text) == FLOWHUB_CLOSED);
        CHECK(flowhub_pending_call_result(call, 0, &text) ==
              (is_cancelled ? FLOWHUB_CLOSED : FLOWHUB_OK));
        flowhub_string_free(text);
        flowhub_request_free(request);
        flowhub_pending_call_free(call);
    }
    flowhub_service_free(service);
}

static void a_group_goes_on_where_a_member_has_stopped(flowhub_client *client) {
    flowhub_subscriber *members[2];
    flowhub_publisher *publisher;
    flowhub_message *message;
    flowhub_minimum any = {0};
    flowhub_qos qos = flowhub_qos_reliable();
    FAILS(flowhub_subscribe_in_group(client, "jobs", NULL, any, "a b", &members[0]),
          FLOWHUB_INVALID, "a group's name");
    OK(flowhub_subscribe_in_group(client, "jobs", NULL, any, "workers", &members[0]));
    OK(flowhub_advertise(client, "jobs", qos, NULL, &publisher));
    OK(flowhub_subscribe_in_group(client, "jobs", NULL, any, "workers", &members[1]));
    OK(flowhub_publish(publisher, "a", 1, PATIENCE_MS));
    OK(flowhub_publish(publisher, "b", 1, PATIENCE_MS));
    for (int turn = 0; turn < 2; turn++) {
        OK(flowhub_subscriber_recv(members[turn], PATIENCE_MS, &message));
        CHECK(memcmp(message->payload, turn ? "b" : "a", 1) == 0);
        flowhub_message_free(message);
        OK(flowhub_subscriber_acknowledge(members[turn], UINT64_MAX));
        flowhub_subscriber_free(members[turn]);
    }
    flowhub_publisher_free(publisher);
}

static void *receive_until_closed(void *subscriber) {
    flowhub_message *message;
    CHECK(flowhub_subscriber_recv(subscriber, FLOWHUB_FOREVER, &message) == FLOWHUB_CLOSED);
    return NULL;
}

static void closing_ends_the_waits_of_other_threads(void) {
    flowhub_client *client;
    flowhub_event event;
    flowhub_link link;
    OK(flowhub_start(NULL, &client));
    POLLED(flowhub_client_fd(client), flowhub_client_next_event(client, 0, &event), FLOWHUB_OK);
    CHECK(event.state == FLOWHUB_STATE_CONNECTED && strstr(event.text, "127.0.0.1"));
    OK(flowhub_client_wait_connected(client, PATIENCE_MS));
    OK(flowhub_client_link(client, &link));
    CHECK(link.state == FLOWHUB_STATE_CONNECTED && link.round_trip_us > 0);

    for (int closes_client = 0; closes_client < 2; closes_client++) {
        flowhub_subscriber *subscriber = subscribe(client, "silent");
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, receive_until_closed, subscriber) == 0);
        poll(NULL, 0, 20);
        if (closes_client) {
            OK(flowhub_client_close(client));
        } else {
            flowhub_subscriber_close(subscriber);
        }
        pthread_join(thread, NULL);
        flowhub_subscriber_free(subscriber);
    }
    flowhub_client_free(client);
}

static void bad_arguments_are_errors(flowhub_client *client) {
    flowhub_options missing = {.credential = "/nonexistent/robot.toml"};
    flowhub_qos qos = flowhub_qos_telemetry();
    flowhub_client *other = client;
    flowhub_publisher *publisher;
    flowhub_subscriber *subscriber;
    char *result;
    FAILS(flowhub_connect(&missing, 0, &other), FLOWHUB_CREDENTIAL, "robot.toml");
    CHECK(!other);
    FAILS(flowhub_connect(NULL, 0, NULL), FLOWHUB_INVALID, "result pointer is NULL");
    FAILS(flowhub_subscribe(NULL, "a", NULL, &subscriber), FLOWHUB_INVALID, "client is NULL");
    FAILS(flowhub_subscribe(client, NULL, NULL, &subscriber), FLOWHUB_INVALID, "pattern is NULL");
    FAILS(flowhub_subscribe(client, "\xff", NULL, &subscriber), FLOWHUB_INVALID, "not UTF-8");
    FAILS(flowhub_call(client, "a", NULL, FLOWHUB_FOREVER, &result), FLOWHUB_INVALID, "timeout");
    FAILS(flowhub_advertise(client, "/hub/a", qos, NULL, &publisher), FLOWHUB_FORBIDDEN, "/hub/a");
    qos.max_message_bytes = 2;
    publisher = advertise(client, "small", qos);
    FAILS(flowhub_publish(publisher, "abc", 3, 0), FLOWHUB_TOO_LARGE, "limit of 2");
    FAILS(flowhub_publish(publisher, NULL, 1, 0), FLOWHUB_INVALID, "payload is NULL");
    FAILS(flowhub_publish(publisher, "a", (size_t)-1, 0), FLOWHUB_INVALID, "negative");
    flowhub_publisher_free(publisher);
    qos.priority = 99;
    FAILS(flowhub_advertise(client, "a", qos, NULL, &publisher), FLOWHUB_INVALID, "99 is not");
    CHECK(flowhub_subscriber_fd(NULL) == -1 && strlen(flowhub_version()) >= 5);
    flowhub_client_free(NULL);
    flowhub_request_free(NULL);
    for (int status = FLOWHUB_OK; status <= FLOWHUB_INTERNAL; status++) {
        CHECK(strcmp(flowhub_status_text(status), flowhub_status_text(-1)) != 0);
    }
}

static void a_forked_child_cannot_use_or_close_the_client(flowhub_client *client) {
    flowhub_publisher *publisher = advertise(client, "parent", flowhub_qos_reliable());
    int status = fork();
    if (status == 0) {
        FAILS(flowhub_publish(publisher, "a", 1, 0), FLOWHUB_INVALID, "fork");
        flowhub_publisher_free(publisher);
        flowhub_client_free(client);
        _exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
    OK(flowhub_publish(publisher, "a", 1, 0));
    OK(flowhub_publisher_flush(publisher, PATIENCE_MS));
    flowhub_publisher_free(publisher);
}

// Were a thread of the library to take this signal, it would end the program.
static void signals_are_left_to_the_program(void) {
    sigset_t signals;
    int number;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    kill(getpid(), SIGUSR1);
    CHECK(sigwait(&signals, &number) == 0 && number == SIGUSR1);
}

static void a_grant_below_the_minimum_is_refused(flowhub_client *client) {
    flowhub_minimum minimum = {.ttl_us = 2000000};
    flowhub_qos qos = flowhub_qos_telemetry();
    flowhub_publisher *publisher;
    flowhub_subscriber *subscriber;
    flowhub_message *message;
    FAILS(flowhub_advertise_at_least(client, "least", qos, NULL, minimum, &publisher),
          FLOWHUB_QOS_NOT_ACCEPTABLE, "below the minimum");
    publisher = advertise(client, "least", qos);
    OK(flowhub_subscribe_at_least(client, "least", NULL, minimum, &subscriber));
    FAILS(flowhub_subscriber_recv(subscriber, PATIENCE_MS, &message), FLOWHUB_QOS_NOT_ACCEPTABLE,
          "below the minimum");
    flowhub_subscriber_free(subscriber);
    flowhub_publisher_free(publisher);
}

static void many_messages_go_in_one_call(flowhub_client *client) {
    enum { COUNT = 300, MOST = 64 };
    static char text[COUNT];
    flowhub_payload payloads[COUNT];
    flowhub_subscriber *subscriber;
    flowhub_batch *batch;
    size_t published, taken = 0;
    for (size_t index = 0; index < COUNT; index++) {
        text[index] = (char)('a' + index % 26);
        payloads[index] = (flowhub_payload){.data = text, .size = index};
    }
    OK(flowhub_subscribe(client, "many", NULL, &subscriber));
    flowhub_publisher *publisher = advertise(client, "many", flowhub_qos_reliable());
    FAILS(flowhub_batch_new(0, &batch), FLOWHUB_INVALID, "at least one");
    OK(flowhub_batch_new(MOST, &batch));
    OK(flowhub_publish_many(publisher, payloads, COUNT, PATIENCE_MS, &published));
    CHECK(published == COUNT);
    while (taken < COUNT) {
        OK(flowhub_subscriber_recv_many(subscriber, PATIENCE_MS, batch));
        CHECK(batch->count >= 1 && batch->count <= MOST && batch->gap_count == 0);
        for (size_t index = 0; index < batch->count; index++, taken++) {
            const flowhub_batch_message *message = &batch->messages[index];
            CHECK(message->sequence == taken + 1 && message->size == taken);
            CHECK(memcmp(message->payload, text, taken) == 0);
            SAME(message->flow->publisher, flowhub_client_name(client));
        }
    }
    payloads[5].data = NULL;
    FAILS(flowhub_publish_many(publisher, payloads, COUNT, 0, &published), FLOWHUB_INVALID, "NULL");
    CHECK(published == 0);
    CHECK(flowhub_subscriber_recv_many(subscriber, 0, batch) == FLOWHUB_TIMEOUT && !batch->count);
    flowhub_batch_free(batch);
    flowhub_subscriber_free(subscriber);
    flowhub_publisher_free(publisher);
}

static void a_named_subscription_goes_on_where_it_stopped(flowhub_client *client) {
    flowhub_publisher *publisher;
    FAILS(flowhub_advertise_with_outbox(client, "kept", flowhub_qos_reliable(), NULL, "outbox",
                                        &publisher),
          FLOWHUB_INVALID, "stored");
    OK(flowhub_advertise_with_outbox(client, "kept", flowhub_qos_stored(), NULL, "outbox",
                                     &publisher));
    OK(flowhub_publish(publisher, "a", 1, PATIENCE_MS));
    OK(flowhub_publish(publisher, "b", 1, PATIENCE_MS));
    OK(flowhub_publisher_flush(publisher, PATIENCE_MS));
    flowhub_publisher_free(publisher);

    flowhub_stored_options options = {.durable = "log"};
    uint64_t last = 0;
    for (const char *expected = "ab"; *expected; expected++) {
        flowhub_subscriber *subscriber;
        flowhub_message *message;
        OK(flowhub_subscribe_stored(client, "kept", &options, &subscriber));
        OK(flowhub_subscriber_recv(subscriber, PATIENCE_MS, &message));
        CHECK(*(const char *)message->payload == *expected && message->sequence > last);
        CHECK(message->flow.qos.flow_class == FLOWHUB_CLASS_STORED);
        last = message->sequence;
        OK(flowhub_subscriber_acknowledge(subscriber, last));
        OK(flowhub_subscriber_flush(subscriber, PATIENCE_MS));
        flowhub_message_free(message);
        flowhub_subscriber_free(subscriber);
    }
}

static void count_accepted(const flowhub_diagnosis *diagnosis, void *context) {
    CHECK(!diagnosis->problem && strstr(diagnosis->text, diagnosis->hub));
    CHECK(diagnosis->mtu >= 1500 && diagnosis->round_trip_us > 0);
    SAME(diagnosis->address, diagnosis->hub);
    ++*(int *)context;
}

static void each_address_is_diagnosed(void) {
    int accepted = 0;
    OK(flowhub_diagnose(NULL, PATIENCE_MS, count_accepted, &accepted));
    CHECK(accepted == 1);
    FAILS(flowhub_diagnose(NULL, 0, NULL, NULL), FLOWHUB_INVALID, "NULL");
}

int main(void) {
    each_address_is_diagnosed();
    a_message_describes_its_flow_and_outlives_its_client();
    closing_ends_the_waits_of_other_threads();
    flowhub_client *client = connect_client();
    notices_and_gaps_come_in_order(client);
    one_thread_moves_a_flood_by_polling(client);
    a_stop_makes_the_descriptor_readable(client);
    operations_are_called_and_served(client);
    calls_carry_bytes(client);
    a_group_goes_on_where_a_member_has_stopped(client);
    long_calls_have_progress_and_can_be_cancelled(client);
    many_messages_go_in_one_call(client);
    a_named_subscription_goes_on_where_it_stopped(client);
    bad_arguments_are_errors(client);
    a_grant_below_the_minimum_is_refused(client);
    a_forked_child_cannot_use_or_close_the_client(client);
    signals_are_left_to_the_program();
    flowhub_client_free(client);
    puts("the C interface passed");
    return 0;
}

// Prints how many messages a second go from one client to another: flood BYTES MESSAGES AT_ONCE
#define _POSIX_C_SOURCE 200809L

#include <flowhub.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { PATIENCE_MS = 60000 };

static size_t bytes, messages, at_once;

static void check(flowhub_status status) {
    if (status != FLOWHUB_OK) {
        fprintf(stderr, "%s\n", flowhub_last_error());
        exit(1);
    }
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void *publish(void *publisher) {
    void *payload = calloc(bytes, 1);
    flowhub_payload *payloads = calloc(at_once, sizeof *payloads);
    if (!payload || !payloads) {
        abort();
    }
    for (size_t index = 0; index < at_once; index++) {
        payloads[index] = (flowhub_payload){.data = payload, .size = bytes};
    }
    for (size_t sent = 0; sent < messages; sent += at_once) {
        check(at_once == 1 ? flowhub_publish(publisher, payload, bytes, PATIENCE_MS)
                           : flowhub_publish_many(publisher, payloads, at_once, PATIENCE_MS, NULL));
    }
    free(payloads);
    free(payload);
    return NULL;
}

static void receive(flowhub_subscriber *subscriber) {
    flowhub_batch *batch;
    flowhub_message *message;
    check(flowhub_batch_new(at_once, &batch));
    for (size_t left = messages * bytes; left > 0;) {
        if (at_once == 1) {
            check(flowhub_subscriber_recv(subscriber, PATIENCE_MS, &message));
            left -= message->size;
            flowhub_message_free(message);
            continue;
        }
        check(flowhub_subscriber_recv_many(subscriber, PATIENCE_MS, batch));
        for (size_t index = 0; index < batch->count; index++) {
            left -= batch->messages[index].size;
        }
    }
    flowhub_batch_free(batch);
}

int main(int count, char **arguments) {
    flowhub_client *robot, *console;
    flowhub_publisher *publisher;
    flowhub_subscriber *subscriber;
    pthread_t thread;
    if (count != 4 || !(bytes = strtoul(arguments[1], NULL, 10)) ||
        !(at_once = strtoul(arguments[3], NULL, 10))) {
        fputs("usage: flood BYTES MESSAGES AT_ONCE\n", stderr);
        return 2;
    }
    messages = strtoul(arguments[2], NULL, 10) / at_once * at_once;
    check(flowhub_connect(NULL, PATIENCE_MS, &robot));
    check(flowhub_connect(NULL, PATIENCE_MS, &console));
    check(flowhub_subscribe(console, "flood", NULL, &subscriber));
    check(flowhub_advertise(robot, "flood", flowhub_qos_reliable(), NULL, &publisher));
    check(flowhub_publisher_wait_subscribed(publisher, PATIENCE_MS));

    double started = seconds();
    pthread_create(&thread, NULL, publish, publisher);
    receive(subscriber);
    printf("%.0f\n", (double)messages / (seconds() - started));

    pthread_join(thread, NULL);
    flowhub_publisher_free(publisher);
    flowhub_subscriber_free(subscriber);
    flowhub_client_free(robot);
    flowhub_client_free(console);
    return 0;
}

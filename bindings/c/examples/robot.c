// A robot in one poll() loop: it reports its odometry, obeys only fresh commands, and has an
// emergency stop. A command is a speed in metres a second, as text.
//
//   cc robot.c -o robot $(pkg-config --cflags --libs flowhub)
//   flowhub serve & ./robot &
//   flowhub pub /amr-7/cmd_vel 0.5 --rate 20 --repeat

#define _POSIX_C_SOURCE 200809L

#include <flowhub.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <time.h>
#include <unistd.h>

struct robot {
    flowhub_client *client;
    flowhub_publisher *odometry;
    flowhub_commands *commands;
    flowhub_service *emergency_stop;
    double x, speed, last_turn;
    bool is_halted;
};

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static double speed_of(const flowhub_message *command) {
    char text[32] = {0};
    memcpy(text, command->payload, command->size < sizeof text ? command->size : 0);
    double speed = strtod(text, NULL);
    return speed >= -1 && speed <= 1 ? speed : 0;
}

static void take_commands(struct robot *robot) {
    flowhub_message *command;
    flowhub_status status;
    while ((status = flowhub_commands_recv(robot->commands, 0, NULL, &command)) != FLOWHUB_TIMEOUT) {
        double speed = status == FLOWHUB_OK && !robot->is_halted ? speed_of(command) : 0;
        if (status == FLOWHUB_OK && speed != robot->speed) {
            printf("driven by %s at %.1f m/s\n", command->flow.publisher, speed);
        } else if (speed != robot->speed) {
            printf("stopped: %s\n", flowhub_last_error());
        }
        robot->speed = speed;
        flowhub_message_free(command);
    }
}

// Returns FLOWHUB_OK unless the emergency stop is no longer served.
static flowhub_status take_requests(struct robot *robot) {
    flowhub_request *request;
    flowhub_status status;
    while ((status = flowhub_service_recv(robot->emergency_stop, 0, &request)) == FLOWHUB_OK) {
        robot->is_halted = true;
        robot->speed = 0;
        printf("stopped: emergency stop by %s\n", request->caller);
        flowhub_request_reply(request, "{\"stopped\": true}");
        flowhub_request_free(request);
    }
    return status == FLOWHUB_TIMEOUT ? FLOWHUB_OK : status;
}

// Returns FLOWHUB_OK once `signals` is readable.
static flowhub_status run(struct robot *robot, int signals) {
    struct pollfd sources[] = {
        {.fd = signals, .events = POLLIN},
        {.fd = flowhub_commands_fd(robot->commands), .events = POLLIN},
        {.fd = flowhub_service_fd(robot->emergency_stop), .events = POLLIN},
    };
    flowhub_status status = FLOWHUB_OK;
    // A stop wakes it at least every 250 ms, whatever becomes of the console or the hub.
    while (status == FLOWHUB_OK && poll(sources, 3, -1) > 0 && !sources[0].revents) {
        double now = seconds_now();
        robot->x += robot->speed * (now - robot->last_turn);
        robot->last_turn = now;
        take_commands(robot);

        char pose[64];
        int size = snprintf(pose, sizeof pose, "{\"x\": %.6g}", robot->x);
        status = take_requests(robot);
        status = status ? status : flowhub_publish(robot->odometry, pose, (size_t)size, 0);
    }
    return status;
}

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    sigset_t endings;
    sigemptyset(&endings);
    sigaddset(&endings, SIGINT);
    sigaddset(&endings, SIGTERM);
    sigprocmask(SIG_BLOCK, &endings, NULL);
    int signals = signalfd(-1, &endings, 0);

    struct robot robot = {0};
    flowhub_publish_options json = {.json = true};
    // flowhub_start does not wait for the hub: the flows begin whenever it is there.
    bool has_failed =
        flowhub_start(NULL, &robot.client) ||
        flowhub_advertise(robot.client, "/amr-7/odometry", flowhub_qos_telemetry(), &json,
                          &robot.odometry) ||
        flowhub_subscribe_commands(robot.client, "/amr-7/cmd_vel", &robot.commands) ||
        flowhub_serve(robot.client, "/amr-7/emergency_stop", &robot.emergency_stop) ||
        run(&robot, signals);
    if (has_failed) {
        fprintf(stderr, "robot: %s\n", flowhub_last_error());
    }

    flowhub_service_free(robot.emergency_stop);
    flowhub_commands_free(robot.commands);
    flowhub_publisher_free(robot.odometry);
    flowhub_client_free(robot.client);
    close(signals);
    return has_failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

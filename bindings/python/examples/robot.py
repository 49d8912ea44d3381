"""A robot that reports its odometry, obeys only fresh commands, and has an emergency stop.

Start `flowhub serve`, then `python robot.py` and `python console.py`. With no FLOWHUB_CREDENTIAL
it borrows the local operator's. An argument names a robot other than amr-7.
"""

import contextlib
import json
import sys
import threading
import time

import flowhub


def speed_of(command: flowhub.Message) -> float:
    try:
        speed = float(command.json()["speed"])
    except (KeyError, TypeError, ValueError):
        return 0.0
    return speed if abs(speed) <= 1.0 else 0.0


def main(name: str) -> None:
    # It holds until the robot restarts.
    emergency = threading.Event()

    def emergency_stop(request: flowhub.Request) -> dict[str, bool]:
        emergency.set()
        return {"stopped": True}

    # `start` does not wait for the hub: the flows begin whenever it is there.
    with flowhub.start() as client:
        odometry = client.publisher(f"/{name}/odometry", flowhub.Qos.telemetry(), codec="json")
        service = client.serve(f"/{name}/emergency_stop")
        threading.Thread(target=service.run, args=[emergency_stop]).start()

        x, speed, last_turn, last_status = 0.0, 0.0, time.monotonic(), ""
        # This turns at least every 250 ms, whatever becomes of the console or the hub.
        for drive in client.commands(f"/{name}/cmd_vel"):
            now = time.monotonic()
            x, last_turn = x + speed * (now - last_turn), now
            if emergency.is_set():
                speed, status = 0.0, "stopped: emergency stop"
            elif isinstance(drive, flowhub.Stop):
                speed, status = 0.0, f"stopped: {drive.reason}"
            else:
                speed, status = speed_of(drive), f"driven by {drive.flow.publisher}"
            if status != last_status:
                print(last_status := status, flush=True)
            odometry.publish(json.dumps({"x": x, "speed": speed}))


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main(sys.argv[1] if len(sys.argv) > 1 else "amr-7")

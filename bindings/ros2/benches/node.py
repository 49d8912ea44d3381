"""One end of the benchmark: node.py robot|console PREFIX COMMAND_QOS CAMERA_QOS LOG

Each message has the time of its publish call. LOG gets a line when one is sent or received.
"""

import array
import random
import sys
import time

import rclpy
from geometry_msgs.msg import Twist, Vector3
from rclpy.qos import QoSProfile, qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage

COMMAND_HZ, CAMERA_HZ, FRAME_BYTES = 50, 9.7, 100_000
QOS = {"reliable": QoSProfile(depth=10), "best-effort": qos_profile_sensor_data}


def main() -> None:
    side, prefix, command_qos, camera_qos, path = sys.argv[1:]
    rclpy.init()
    node = rclpy.create_node(side)
    commands = (Twist, f"{prefix}/cmd_vel")
    frames = (CompressedImage, f"{prefix}/camera")
    frame = CompressedImage(data=array.array("B", random.randbytes(FRAME_BYTES)))

    with open(path, "w", buffering=1) as log:

        def received(sent: float) -> None:
            # The bridge's brake has no time.
            if sent:
                print("received", sent, time.monotonic(), file=log)

        def send() -> None:
            now = time.monotonic()
            frame.format = repr(now)
            publisher.publish(frame if side == "robot" else Twist(linear=Vector3(x=now)))
            print("sent", now, now, file=log)

        if side == "robot":
            publisher = node.create_publisher(*frames, QOS[camera_qos])
            node.create_subscription(*commands, lambda it: received(it.linear.x), QOS[command_qos])
        else:
            publisher = node.create_publisher(*commands, QOS[command_qos])
            node.create_subscription(
                *frames, lambda it: received(float(it.format)), QOS[camera_qos]
            )
        node.create_timer(1 / (CAMERA_HZ if side == "robot" else COMMAND_HZ), send)
        rclpy.spin(node)


if __name__ == "__main__":
    main()

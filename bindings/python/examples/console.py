"""An asyncio console that drives a robot for one metre, then calls its emergency stop.

Start `flowhub serve`, then `python robot.py` and `python console.py`. An argument names a robot
other than amr-7.
"""

import asyncio
import json
import sys

import flowhub


async def drive(commands: flowhub.aio.Publisher) -> None:
    # The robot moves only while these keep coming.
    while True:
        await commands.publish(json.dumps({"speed": 1.0}))
        await asyncio.sleep(0.05)


async def main(robot: str) -> None:
    async with flowhub.aio.connect() as client:
        odometry = await client.subscribe(f"/{robot}/odometry", max_rate=4)
        start = x = (await odometry.recv(timeout=30)).json()["x"]

        commands = await client.publisher(f"/{robot}/cmd_vel", flowhub.Qos.command(), codec="json")
        driving = asyncio.create_task(drive(commands))
        try:
            while x < start + 1:
                x = (await odometry.recv(timeout=30)).json()["x"]
                print(f"{robot} is at x = {x:.2f} m")
            print("emergency stop:", await client.call(f"/{robot}/emergency_stop"))
        finally:
            driving.cancel()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "amr-7"))

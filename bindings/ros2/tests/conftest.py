import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from fleet import CONSOLE, ROBOT, Fleet, Program, RosNode

for name in [name for name in os.environ if name.startswith(("ROS_", "AMENT_", "CYCLONEDDS_"))]:
    del os.environ[name]


@pytest.fixture
def fleet(tmp_path: Path) -> Iterator[Fleet]:
    with Fleet(tmp_path) as fleet:
        fleet.start_hub()
        yield fleet
        for program in fleet.programs:
            print(program.process.args, program.output()[-3000:], sep="\n")
            assert "panicked" not in program.output()


@pytest.fixture
def bridges(fleet: Fleet) -> tuple[Program, Program]:
    """The robot's and the console's, with no configuration."""
    return fleet.robot(), fleet.console()


@pytest.fixture
def robot(fleet: Fleet) -> RosNode:
    return fleet.node(ROBOT)


@pytest.fixture
def console(fleet: Fleet) -> RosNode:
    return fleet.node(CONSOLE)

import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from fleet import CONSOLE, ROBOT, Fleet, Program, RosNode

for name in [name for name in os.environ if name.startswith(("ROS_", "AMENT_", "CYCLONEDDS_"))]:
    del os.environ[name]


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """With FLOWHUB_TEST_PART=2/4, runs every fourth test from the second on."""
    part, parts = map(int, os.environ.get("FLOWHUB_TEST_PART", "1/1").split("/"))
    items[:] = items[part - 1 :: parts]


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

"""Real gloo processes on loopback. The scenarios are in ranks.py."""

import os
import subprocess
import sys
from pathlib import Path


def test_two_ranks_and_then_three(tmp_path, pytestconfig):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(pytestconfig.rootpath)}
    for world in (2, 3):  # the three also resume from what the two saved
        logs = [tmp_path / f"log-{world}-{rank}" for rank in range(world)]
        ranks = []
        try:
            for rank, log in enumerate(logs):
                arguments = [Path(__file__).with_name("ranks.py"), str(rank), str(world), tmp_path]
                with log.open("w") as file:
                    ranks.append(
                        subprocess.Popen(
                            [sys.executable, *arguments],
                            env=os.environ | environment,
                            stdout=file,
                            stderr=file,
                        )
                    )
            codes = [rank.wait(300) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
        assert codes == [0] * world, "\n".join(log.read_text()[-3000:] for log in logs)

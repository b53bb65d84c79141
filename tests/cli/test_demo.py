import re

from samediff.cli import main


def test_the_demo_learns_the_digits_and_serves_them(capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr()
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", printed.out)[1]) >= 98
    assert re.search(r"Device: .*agrees with the graph.*Latency", printed.out, re.DOTALL)
    assert "epoch 20/20" in printed.err

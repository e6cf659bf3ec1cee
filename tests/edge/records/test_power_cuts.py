import random

from tests.benchmarks.power_cuts import audit, interrupt, new_node
from tests.support.disks import Card, needs_card


def test_kills_lose_nothing_committed_and_count_nothing_twice(tmp_path):
    node, rng = new_node(tmp_path / "node"), random.Random(1)
    for _ in range(4):
        interrupt(node, rng)
    audit(node)


@needs_card()
def test_nor_do_power_cuts_which_discard_what_was_not_synchronised(tmp_path):
    with Card(tmp_path / "card") as card:
        node, rng = new_node(card.folder / "node"), random.Random(1)
        (card.folder / "unsynchronised").write_text("this is lost")
        card.cut_power()
        card.restore_power()
        assert not any(each.stat().st_size for each in card.folder.glob("unsynchronised"))
        for _ in range(4):
            interrupt(node, rng, card)
        audit(node)

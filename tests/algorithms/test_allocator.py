from hypothesis import given
from hypothesis import strategies as st

from opquant.algorithms.allocator import Move, Option, ranked, schemes_after, within

SIZES = st.lists(st.tuples(st.integers(1, 50), st.integers(0, 50)), min_size=1, max_size=4)


@given(st.lists(SIZES, max_size=6), st.integers(0, 120))
def test_moves_keep_to_the_room_and_leave_no_gain_that_fits(tensors, room):
    options = {
        key: [Option({key: index}, *pair) for index, pair in enumerate(sorted(sizes))]
        for key, sizes in enumerate(tensors)
    }
    chosen = schemes_after(list(ranked(options, room)))
    final = {key: offered[chosen.get(key, 0)] for key, offered in options.items()}
    left = room - sum(final[key].cost - offered[0].cost for key, offered in options.items())
    assert left >= 0
    for key, offered in options.items():
        assert final[key].loss <= offered[0].loss
        assert not any(other.loss < final[key].loss and other.cost - final[key].cost <= left for other in offered)


def test_the_best_gain_per_cost_comes_first():
    gains = {"small": (10, 5), "large": (100, 20), "useless": (1, 0)}
    options = {key: [Option({}, 0, gain), Option({key: "wide"}, cost, 0)] for key, (cost, gain) in gains.items()}
    assert list(ranked(options, 1000)) == [Move({"small": "wide"}, 0.5), Move({"large": "wide"}, 0.2)]


@given(st.lists(st.integers(1, 30), max_size=12), st.integers(0, 200))
def test_within_takes_each_move_that_still_fits(costs, limit):
    expected = []
    for cost in costs:
        expected += [cost] if sum(expected) + cost <= limit else []
    moves = [Move({}, cost) for cost in costs]
    assert [move.worth for move in within(moves, lambda some: sum(move.worth for move in some) <= limit)] == expected

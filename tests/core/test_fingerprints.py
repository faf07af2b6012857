import pytest

from opquant.core.fingerprints import code_of

SCRIPT = """
import dataclasses, functools
FACTOR, calls, count = 2, [], 0

@functools.cache
def helper(x, power=3):
    return FACTOR * x**power if x in {"a", "b"} else helper(x - 1)

class Base:
    worthwhile = 0.5

@dataclasses.dataclass(frozen=True)
class Step(Base):
    rounds: int = 7

    def apply(self):
        global count
        count += 1
        calls.append([helper(each) for each in range(4)])
"""


def described(source):
    exec(source, own := {"__name__": __name__})
    return code_of([own["Step"]])


@pytest.mark.parametrize("edit", [("= 2,", "= 4,"), ("=3", "=2"), ("0.5", "0.6"), ("= 7", "= 8"), ("(4)", "(5)")])
def test_an_edit_to_what_a_class_does_is_noticed(edit):
    assert described(SCRIPT) != described(SCRIPT.replace(*edit))


def test_other_edits_and_state_are_not():
    assert described(SCRIPT) == described(f"# A comment\n\n{SCRIPT}\nunrelated = 1\ncalls.append(1)\ncount = 5")

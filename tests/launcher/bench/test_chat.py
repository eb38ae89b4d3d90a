from itertools import pairwise

from launcher.bench.chat import ChatWorkload, run_chat_level
from launcher.bench.targets import Answer, Endpoint

WORKLOAD = ChatWorkload(prompt_tokens=20, new_tokens=12, system_tokens=30, turns=3)


class Parrot(Endpoint):
    def __init__(self, word):
        self.word, self.requests = word, {}

    def answer(self, request):
        self.requests[request.id] = request
        return Answer([2e9] * request.max_new_tokens, f" {self.word}{request.id}" * request.max_new_tokens)


def requests_of(word, first_number=0):
    target = Parrot(word)
    run_chat_level(target, WORKLOAD, 5, 4, first_number)
    return [request for _, request in sorted(target.requests.items())]


def test_each_turn_continues_the_last_one_and_its_answer():
    requests = requests_of("yes")
    assert len(requests) == 5 * 4 * 3
    for earlier, later in pairwise(requests):
        history = earlier.inputs + f" yes{earlier.id}" * earlier.max_new_tokens
        assert later.inputs.startswith(f"{history}\nUser: ") == bool(later.id % WORKLOAD.turns)


def test_a_level_shares_one_system_prompt_that_no_other_level_has():
    (first,), (second,) = ({each.inputs.partition("\n")[0] for each in requests_of("a", n)} for n in (0, 20))
    assert first != second
    assert len(first.split()) == 30


def test_lengths_are_uneven_within_the_longest_and_do_not_depend_on_the_answers():
    ours, theirs = (
        [(each.inputs.rpartition("User:")[2], each.max_new_tokens) for each in requests_of(word)]
        for word in ("yes", "no")
    )
    assert ours == theirs
    assert len({len(question.split()) for question, _ in ours}) > 10
    assert len({count for _, count in ours}) > 10
    assert max(count for _, count in ours) == WORKLOAD.longest.new_tokens
    words = max(len(each.inputs.split()) for each in requests_of("a")) - 2 * WORKLOAD.turns
    assert 0.7 < words / WORKLOAD.longest.prompt_tokens <= 1

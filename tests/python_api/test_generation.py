import asyncio
import itertools
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from neuron_shard import InputError, LoRARequest, SamplingParams, StructuredOutputsParams
from shard.system.progress import Progress
from shard.text import Vocabulary
from tests.support.models import oracle
from tests.support.shards import CHUNKED, running_shard, scripted_shard, wait_until

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)
CHAT = [{"role": "user", "content": "Paris"}]


@pytest.fixture(scope="module")
def running(llm_before, tiny_model):
    shard = running_shard(tiny_model(), dtype="float32", **CHUNKED | {"prefill_chunk_tokens": 16})
    return llm_before(shard, tiny_model(), max_concurrent_requests=8)


@pytest.fixture
def llm(running):
    return running[0]


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    return Vocabulary.load(tiny_model())


def ids_of(results):
    return [result.outputs[0].token_ids for result in results]


def test_more_prompts_than_places_get_transformers_tokens_in_order(llm, tiny_model, vocabulary):
    prompts = [f"{'Paris' if n % 2 else 'The sea'} {n % 5}" for n in range(50)]
    expected = {each: oracle(tiny_model()).greedy(vocabulary.encode(each), 4) for each in set(prompts)}

    results = llm.generate(iter(prompts), GREEDY)

    assert ids_of(results) == [expected[prompt] for prompt in prompts]
    assert [(each.request_id, each.prompt) for each in results] == [
        (str(n), p) for n, p in enumerate(prompts)
    ]
    assert results[1].prompt_token_ids == vocabulary.encode(prompts[1])
    assert results[1].outputs[0].finish_reason == "length"
    assert llm.generate([]) == [] == llm.chat([])


def test_every_form_of_a_prompt_gives_the_same(llm, vocabulary):
    ids = vocabulary.encode("Paris")
    forms = [{"prompt": "Paris"}, {"prompt_token_ids": np.array(ids)}, ids, np.array(["Paris"]), ("Paris",)]
    assert [ids_of(llm.generate(each, GREEDY)) for each in forms] == [
        ids_of(llm.generate("Paris", GREEDY))
    ] * 5
    each_its_own = [SamplingParams(max_tokens=np.int64(n), ignore_eos=True) for n in (1, 3)]
    assert [*map(len, ids_of(llm.generate(["a", "b"], each_its_own)))] == [1, 3]


@pytest.mark.parametrize(("use_tqdm", "shown"), [(True, ["3 of 3 inputs"]), (False, [])])
def test_its_progress_is_shown_as_the_commands_show_theirs(use_tqdm, shown, llm, monkeypatch):
    counts = []
    monkeypatch.setattr(Progress, "_keep_showing", lambda progress, *_: counts.append(progress.count))
    llm.generate(["a", "b", "c"], GREEDY, use_tqdm=use_tqdm)
    wait_until(lambda: len(counts) >= len(shown))
    assert [*map(str, counts)] == shown


def test_max_tokens_is_lowered_to_the_room_that_is_left(llm):
    [result] = llm.generate([5] * 120, SamplingParams(max_tokens=9999, ignore_eos=True))
    room = llm._session.get("/info")["max_total_tokens"] - 120
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (room, "length")
    assert len(ids_of(llm.chat(CHAT, GREEDY, max_completion_tokens=2))[0]) == 2


def test_logprobs_are_by_id_for_the_output_and_the_prompt(llm, tiny_model):
    asked = SamplingParams(**vars(GREEDY) | {"logprobs": 1, "prompt_logprobs": 3, "n": 2})
    [result], [plain] = llm.generate("The capital of", asked), llm.generate("The capital of", GREEDY)
    output = result.outputs[1]
    tokens = result.prompt_token_ids + output.token_ids
    truth = oracle(tiny_model()).logprobs(tokens)

    assert (output.index, output.text, result.prompt_logprobs[0]) == (1, plain.outputs[0].text, None)
    rows = result.prompt_logprobs[1:] + output.logprobs
    for row, token, expected in zip(rows, tokens[1:], truth[:-1], strict=True):
        most = 1 if any(row is each for each in output.logprobs) else 3
        best = [int(each) for each in np.argsort(-expected)[:most]]
        assert set(row) == {token, *best} and [row[each].rank for each in best] == [*range(1, most + 1)]
        assert all(abs(each.logprob - expected[id_]) < 1e-3 for id_, each in row.items())
    assert output.cumulative_logprob == sum(
        row[t].logprob for row, t in zip(output.logprobs, output.token_ids, strict=True)
    )


def test_a_chat_is_its_template_continued(llm, vocabulary):
    [one], [first, other] = llm.chat(CHAT, GREEDY), llm.chat(iter([CHAT, CHAT * 2]), GREEDY)
    assert one.prompt == "<s>user: Paris<|eot|>assistant:" and other.prompt.count("Paris") == 2
    assert one.prompt_token_ids == vocabulary.encode(one.prompt, False)
    assert ids_of([one]) == ids_of([first]) == ids_of(llm.generate(one.prompt_token_ids, GREEDY))
    assert llm.chat(CHAT, GREEDY, add_generation_prompt=False)[0].prompt.endswith("<|eot|>")


def test_the_servers_options_reach_it(llm):
    choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"]))
    assert llm.generate("Paris", choice)[0].outputs[0].text == "yes"
    assert ids_of(llm.generate("a", SamplingParams(max_tokens=2, logit_bias={77: 100}))) == [[77, 77]]
    cut = llm.generate("The capital of France", SamplingParams(truncate_prompt_tokens=2, max_tokens=1))
    assert len(cut[0].prompt_token_ids) == 2
    assert "".join(token["text"] for token in llm.post("/tokenize", {"inputs": "Paris"})) == "Paris"


def test_a_chat_gives_its_tool_calls_whole_or_streamed(llm_before, tiny_model):
    shape = {"max_input_tokens": 1024, "max_total_tokens": 1200}
    script = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    llm, _ = llm_before(
        scripted_shard(tiny_model(), script, **shape), tiny_model(), tool_call_format="hermes"
    )
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]

    [output] = llm.chat(CHAT, SamplingParams(max_tokens=150, temperature=0), tools=tools)[0].outputs
    pieces = list(llm.stream_chat(CHAT, SamplingParams(max_tokens=150, temperature=0), tools=tools))

    [call] = output.tool_calls
    assert (json.loads(call["function"]["arguments"]), output.finish_reason) == (
        {"city": "Paris"},
        "tool_calls",
    )
    streamed = "".join(part["function"]["arguments"] for piece in pieces for part in piece.tool_calls)
    assert streamed == call["function"]["arguments"]
    assert [token for piece in pieces for token in piece.token_ids] == output.token_ids


@pytest.mark.parametrize(
    ("whole", "stream", "inputs"),
    [("generate", "stream", ["Paris", "The sea"]), ("chat", "stream_chat", [CHAT, CHAT * 2])],
)
def test_a_stream_adds_up_to_the_whole(whole, stream, inputs, llm):
    params = SamplingParams(n=2, seed=3, max_tokens=5, ignore_eos=True)
    pieces = list(getattr(llm, stream)(inputs, params))
    for number, result in enumerate(getattr(llm, whole)(inputs, params)):
        for output in result.outputs:
            own = [each for each in pieces if (each.prompt_index, each.index) == (number, output.index)]
            assert "".join(each.text for each in own) == output.text
            assert [token for each in own for token in each.token_ids] == output.token_ids
            assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + ["length"]


def is_idle(service):
    return not service.queue.replicas.batchers[0].load


def test_a_stream_reads_only_what_it_needs_and_leaving_it_stops_its_requests(running):
    llm, service = running
    numbers, done_before = itertools.count(), service.metrics.successes._value.get()
    for _ in llm.stream((f"Paris {number}" for number in numbers), ENDLESS):
        break
    wait_until(lambda: is_idle(service))
    assert next(numbers) == 36 and service.metrics.successes._value.get() - done_before < 8


def test_ctrl_c_cancels_the_call_and_leaves_the_model_usable(running):
    llm, service = running

    def interrupt():
        wait_until(lambda: not is_idle(service))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            llm.generate(["Paris"] * 2000, ENDLESS, use_tqdm=False)
    finally:
        signal.signal(signal.SIGUSR1, before)
    wait_until(lambda: is_idle(service))
    assert len(ids_of(llm.generate("Paris", GREEDY))[0]) == 4


def test_it_works_under_a_running_loop_and_from_several_threads(llm):
    async def in_a_notebook():
        return ids_of(llm.generate("Paris", GREEDY))

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: asyncio.run(in_a_notebook()), range(8)))
    assert answers == [ids_of(llm.generate("Paris", GREEDY))] * 8


@pytest.mark.parametrize(
    ("call", "index", "message"),
    [
        (lambda llm: llm.generate(["a", None]), 1, "a NoneType of this form is not a prompt"),
        (lambda llm: llm.generate([["a", "b"]]), 0, "a list of this form is not a prompt"),
        (lambda llm: llm.generate(CHAT), 0, "Messages go to `chat`"),
        (lambda llm: llm.generate("\ud83d"), 0, "Failed to parse"),
        (lambda llm: llm.generate("a" * 3_000_000), 0, "exceeds the payload limit"),
        (lambda llm: llm.generate("a", SamplingParams(top_p=2)), 0, "`top_p`"),
        (
            lambda llm: llm.generate("a", SamplingParams(temperature=float("nan"))),
            0,
            "cannot be sent as JSON",
        ),
        (lambda llm: llm.generate("a", {"temperature": 0}), None, "must be neuron_shard's SamplingParams"),
        (lambda llm: llm.generate(["a"], [GREEDY] * 2), None, "1 inputs and 2 of `sampling_params`"),
        (lambda llm: llm.generate("a", lora_request="sql"), 0, "the adapter 'sql' is not loaded"),
        (lambda llm: llm.generate("a", lora_request=LoRARequest("sql", 1, ".")), 0, "`enable_lora=True`"),
        (lambda llm: llm.generate("a", lora_request={"sql": "."}), 0, "must be a LoRARequest"),
        (lambda llm: list(llm.stream(["a", ""])), 1, "cannot be empty"),
        (lambda llm: llm.chat("Hello"), None, "A chat is a list of messages"),
        (lambda llm: llm.chat(CHAT, chat_template="x"), 0, "`chat_template` is not supported"),
        (lambda llm: llm.chat(CHAT, stream=True), None, "use `stream` or `stream_chat`"),
        (lambda llm: llm.chat(CHAT, model="sql"), None, "`lora_request`"),
        (lambda llm: llm.embed("a"), None, "needs a model for feature-extraction.*use generate"),
        (lambda llm: llm.post("/nowhere", {}), None, "Not Found"),
    ],
)
def test_a_mistake_names_its_input_and_its_cause(call, index, message, llm):
    with pytest.raises(InputError, match=message) as caught:
        call(llm)
    assert caught.value.index == index


def test_an_error_keeps_the_results_that_had_come(llm):
    with pytest.raises(InputError, match="^Input 0: ") as caught:
        llm.generate(["z " * 999, *["Paris"] * 40], SamplingParams(max_tokens=1))
    refused, *others = caught.value.results
    assert refused is None and len(others) == 40 and {each.prompt for each in others if each} == {"Paris"}

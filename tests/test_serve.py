"""The server, through the official client. vLLM's half needs a GPU, and starts two engines."""

import asyncio
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock, patch

import numpy as np
import openai
import pytest
from langchain_openai import ChatOpenAI

from tests.servers import (
    EVERY,
    KEY,
    PROBLEMS,
    ask,
    at_once,
    fit_folder,
    metric,
    serving,
    status_of,
    streamed,
    wait_until,
    whole,
)
from tests.test_engines import ENGINES, engine_and_model, reference, window_likeness
from thinktrim.configs.model import ModelConfig
from thinktrim.configs.serve import KEY_VARIABLE, MAX_BODY_BYTES, ServeConfig
from thinktrim.configs.solve import SolveConfig
from thinktrim.engines import Request
from thinktrim.engines.on_vllm.server import VllmBackend
from thinktrim.errors import UserError
from thinktrim.generation.runtime import Runtime
from thinktrim.grading.boxes import last_box
from thinktrim.models.model import read_model
from thinktrim.regressor.solve import solve
from thinktrim.regressor.storage import FILE, load_regressor
from thinktrim.serve.backends import SteppedBackend
from thinktrim.serve.gateway import Gateway
from thinktrim.serve.guard import listen
from thinktrim.serve.server import Server, url_of
from thinktrim.serve.service import open_run
from thinktrim.store.folders import write_folder
from thinktrim.tasks import Math
from thinktrim.tasks.languages import LANGUAGES

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # /v1/completions, says openai
STORED = Path(__file__).parent / "fixtures" / "format_1"
FINISHES = {"length": "length"}
USER = {"role": "user", "content": "1 + 1?"}
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module", params=ENGINES)
def server(request, tiny, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    engine, model = engine_and_model(request.param, tiny)
    fit_folder(run / "regressor", model, reply_tokens=100)
    for_vllm = {"gpu_memory_utilization": 0.05, "cache_gib": 0.1, "tool_call_parser": "hermes"}
    with serving(run, engine=engine, max_prompt_tokens=400, **for_vllm) as server:
        server.engine = engine
        yield server


@pytest.mark.parametrize(
    ("style", "kind", "control", "endings"),
    [
        ("r1", "dynamic", "forced", {"policy", "budget"}),
        ("plain", "dynamic", "forced", {"policy", "budget"}),
        ("r1", "static", "forced", {"budget"}),
        ("r1", "static", "prompted", {"budget"}),
        ("r1", "fixed", "forced", {"budget"}),
        ("qwen3", "no-thinking", "forced", set()),
    ],
)
def test_greedy_replies_equal_those_of_solve(tiny, tmp_path, style, kind, control, endings):
    run = fit_folder(tmp_path / "fit", tiny(style), control=control)
    config = SolveConfig(
        model=str(tiny(style)),
        engine="transformers",
        type=kind,
        regressor=run / FILE,
        out=tmp_path / "solved",
    )
    with Runtime(read_model(config)) as runtime:
        solved = solve(config, runtime, PROBLEMS, load_regressor(run / FILE))
    solved = solved.set_index("problem_id")
    assert endings <= set(solved["ended"])
    assert solved["thinking_tokens"].nunique() > 1 or kind in ("fixed", "no-thinking")
    assert solved["trial_tokens"].any() == (kind == "dynamic")

    with serving(run, type=kind) as server:
        replies = at_once(server)
        assert at_once(server, streamed) == replies
    for problem, reply in zip(PROBLEMS, replies, strict=True):
        row = solved.loc[problem.id]
        assert (reply.thinking, reply.total) == (row["thinking_tokens"], row["total_tokens"])
        assert (reply.ended, reply.finish) == (row["ended"], FINISHES.get(row["ended"], "stop"))
        assert reply.trials == row["trial_tokens"]
        text = row["text"].lstrip()
        assert text.startswith(reply.reasoning)
        assert text.removeprefix(reply.reasoning).replace("</think>", "").lstrip() == reply.answer


@pytest.mark.parametrize("how", [whole, streamed])
def test_concurrent_clients_share_the_engine_and_all_get_answers(server, how):
    server.most = 0
    replies = at_once(server, how, temperature=0.7, seed=1)
    assert server.most > 1
    assert all("\\boxed{" in reply.answer for reply in replies)
    cut = [reply for reply in replies if reply.ended == "policy"]
    assert cut and all(reply.thinking % EVERY == 0 for reply in cut)
    assert all(reply.answer.startswith("The final answer is \\boxed{") for reply in cut)
    assert not any("final answer" in reply.reasoning for reply in cut)
    assert any(reply.trials for reply in cut)
    assert all(reply.answer.count("final answer") == 1 for reply in cut)


def test_a_seed_gives_one_reply_streamed_or_not(server):
    fields = {"temperature": 1.0, "reasoning_effort": "max"}
    whole(server, PROBLEMS[0], seed=1, **fields)  # so that both find the prompt in the cache
    reply = whole(server, PROBLEMS[0], seed=1, **fields)
    assert streamed(server, PROBLEMS[0], seed=1, **fields) == reply
    assert whole(server, PROBLEMS[0], seed=2, **fields) != reply


def test_efforts_that_share_a_batch_each_get_their_own_thinking(server):
    efforts = ["none", "low", "medium", "high", "max"]
    with ThreadPoolExecutor(len(efforts)) as clients:
        replies = list(clients.map(lambda e: at_once(server, reasoning_effort=e), efforts))
    none, low, medium, high, most = (sum(reply.thinking for reply in each) for each in replies)
    assert 0 == none < low < medium < high <= most
    assert "policy" not in {reply.ended for reply in replies[-1]}


def test_effort_moves_the_static_policy_too(tiny, tmp_path):
    with serving(fit_folder(tmp_path, tiny()), type="static") as server:
        low, medium, high = (
            sum(reply.thinking for reply in at_once(server, reasoning_effort=effort))
            for effort in ("low", "medium", "high")
        )
    assert low < medium < high


def test_effort_is_refused_where_there_is_no_price_to_move(tiny, tmp_path):
    with serving(fit_folder(tmp_path, tiny(), price=None)) as server:
        with pytest.raises(openai.BadRequestError, match="needs a calibrated policy"):
            ask(server, reasoning_effort="low")
        assert whole(server, PROBLEMS[0], reasoning_effort="none").thinking == 0


@pytest.mark.parametrize("how", [whole, streamed])
def test_max_tokens_cuts_the_same_reply_short(server, how):
    replies = ((problem, whole(server, problem)) for problem in PROBLEMS)
    problem = next(p for p, reply in replies if reply.ended == "policy" and reply.trials)
    full = whole(server, problem)
    thought = full.thinking + full.trials
    for limit in (1, EVERY + 3, thought, thought + 2, full.total - 1):
        short = how(server, problem, max_tokens=limit)
        assert (short.finish, short.total) == ("length", limit)
        assert short.thinking == (full.thinking if limit >= thought else short.thinking) <= limit
        assert full.reasoning.startswith(short.reasoning.rstrip("\ufffd"))
    assert how(server, problem, max_completion_tokens=full.total) == full


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_is_dropped(server, stream):
    start, dropped = (
        len(server.requests),
        metric(server, "thinktrim_replies_total", ended="dropped"),
    )
    server.gate.clear()
    try:
        with pytest.raises(openai.APITimeoutError):
            ask(server, stream=stream, timeout=0.3)
        wait_until(lambda: not server.running)
    finally:
        server.gate.set()
    assert [request.ids for request in server.requests[start:]] == [[]]
    assert metric(server, "thinktrim_replies_total", ended="dropped") == dropped + 1
    assert metric(server, "thinktrim_requests_in_flight") == 0


@pytest.mark.parametrize("after", [0, 3], ids=["waiting", "running"])
def test_a_dropped_request_leaves_the_engine(server, after):
    ask(server, max_tokens=1)
    thinker = server.service.thinker
    requests = [
        Request(thinker.prompt(problem, 0), 64, thinker.sampling, 0, budget=60, effort=inf)
        for problem in PROBLEMS
    ]

    async def drop():
        running = [asyncio.create_task(server.backend.run(request)) for request in requests]
        await asyncio.sleep(0)
        while max(len(request.ids) for request in requests) < after:
            await asyncio.sleep(0)
        for task in running:
            task.cancel()
        await asyncio.wait(running)

    asyncio.run_coroutine_threadsafe(drop(), server.loop).result(60)
    assert "\\boxed{" in whole(server, reasoning_effort="max").answer
    assert max(len(request.ids) for request in requests) < 40


def test_the_first_state_reaches_the_server(server):
    ask(server, max_tokens=1)
    thinker = server.service.thinker
    first = thinker.first_state(PROBLEMS[0])
    asyncio.run_coroutine_threadsafe(server.backend.run(first), server.loop).result(60)
    expected = reference(thinker.model.folder, first.prompt)[0][-1].numpy()
    assert np.corrcoef(first.states[0], expected)[0, 1] > 0.99


def test_windows_are_read_from_the_middle_layer_in_a_server_too(server):
    ask(server, max_tokens=1)
    thinker = server.service.thinker
    request = Request(thinker.prompt(PROBLEMS[0], 0), 22, thinker.sampling, 0, states_every=3)
    asyncio.run_coroutine_threadsafe(server.backend.run(request), server.loop).result(60)
    assert window_likeness(request, thinker.model.folder) > 0.999


def test_a_full_reply_follows_the_stop_and_ends_on_the_calibrated_answer(tiny, tmp_path):
    run = fit_folder(tmp_path, tiny(), reply_tokens=40)
    with serving(run) as server:
        short = at_once(server)
    with serving(run, reply="full") as server:
        long = at_once(server)
        assert at_once(server, streamed) == long
    stopped = [(a, b) for a, b in zip(short, long, strict=True) if a.ended == "policy"]
    assert any(last_box(brief.answer) for brief, _ in stopped)
    for brief, full in stopped:
        assert (full.reasoning, full.thinking) == (brief.reasoning, brief.thinking)
        assert full.trials == brief.total - brief.thinking and full.total > brief.total
        assert not full.answer.startswith("The final answer")
        assert last_box(brief.answer) in (None, last_box(full.answer))


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"n": 1, "stop": None, "presence_penalty": 0.0, "user": "me", "max_tokens": 1}, 200),
        ({"messages": [USER | {"content": [{"type": "text", "text": "<think>1?"}]}]}, 200),
        ({"temperature": 1e-9, "seed": -(10**18), "max_tokens": 10**18}, 200),
        (b"{", 400),
        (b"[]", 400),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400),
        ({"messages": []}, 400),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, 400),
        ({"messages": [USER | {"content": "1 " * 400}]}, 400),
        ({"n": 0}, 400),
        ({"stop": ""}, 400),
        ({"presence_penalty": 3}, 400),
        ({"no_such_field": 1}, 400),
        ({"vllm_xargs": {"terms": [1]}}, 400),
        ({"chat_template_kwargs": {"chat_template": "x"}}, 400),
        ({"max_tokens": 0}, 400),
        ({"temperature": float("nan")}, 400),
        ({"reasoning_effort": "lots"}, 400),
        ({"user": "x" * MAX_BODY_BYTES}, 413),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_request_is_served_as_asked_or_refused(server, body, status):
    body = body if isinstance(body, bytes) else json.dumps({"messages": [USER]} | body).encode()
    url = f"{server.url}/chat/completions"
    assert status_of(url, body, Authorization=f"Bearer {KEY}") == status


def test_the_key_guards_every_route_but_health(server):
    root, key = server.url.removesuffix("/v1"), {"Authorization": f"Bearer {KEY}"}
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert status_of(f"{root}/health") == 200
    assert status_of(f"{root}/metrics", **key) == 200
    for path in ("/v1/models", "/v1/chat/completions", "/metrics"):
        assert status_of(root + path) == status_of(root + path, Authorization="Bearer é") == 401
    for path in ("/v1/messages", "/invocations", "/tokenize", "/docs"):
        assert status_of(root + path, b"{}", **key) == 404


def test_with_no_key_a_web_page_is_turned_away(tiny, tmp_path):
    with serving(fit_folder(tmp_path, tiny()), key=None) as server:
        url = f"{server.url}/models"
        assert status_of(url) == status_of(url, Origin="http://localhost:3000") == 200
        assert status_of(url, Origin="https://page.test") == status_of(url, Host="page.test") == 403


def prompt_of(server, **fields):
    ask(server, max_tokens=1, **fields)
    return server.service.thinker.model.prompter.decode(server.requests[-1].prompt)


def policy_of(server, **fields):
    """The headers that say whether the policy applied, and why not."""
    create = server.client.chat.completions.with_raw_response.create
    headers = create(**{"model": "any", "messages": [USER], "max_tokens": 2} | fields).headers
    return headers["x-thinktrim-policy"], headers.get("x-thinktrim-reason")


def test_a_system_message_and_earlier_turns_reach_the_policys_prompt(server):
    earlier = ask(server, max_tokens=1).choices[0].message.model_copy(update={"content": "Two."})
    messages = [SYSTEM | {"role": "developer"}, USER, earlier, USER | {"content": "And 2 + 2?"}]
    turns = f"Be brief.<|user|>1 + 1?<|assistant|>Two.<|end|><|user|>And 2 + 2? {Math.instruction}"
    assert turns in prompt_of(server, messages=messages)
    assert policy_of(server, messages=messages) == ("dynamic", None)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"stop": ["Q:"], "seed": 1234, "temperature": 0, "n": 2, "top_k": 5}, None),
        ({"top_k": -1, "min_p": 0, "repetition_penalty": 1, "ignore_eos": False}, None),
        ({"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}}, None),
        ({"chat_template_kwargs": {"enable_thinking": True}, "logprobs": False}, None),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs"),
        ({"min_p": 0.1}, "min_p"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"reasoning_effort": "off"}, "reasoning_effort"),
        ({"reasoning_effort": "max"}, "reasoning_effort"),
        ({"messages": [USER, USER | {"role": "assistant"}]}, "messages"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_reply_says_whether_the_policy_applied(server, fields, reason):
    assert policy_of(server, extra_body=fields) == ("off" if reason else "dynamic", reason)


@pytest.mark.parametrize("how", [whole, streamed])
def test_a_stop_string_ends_the_answer_and_not_the_thinking(server, how):
    varied = {"temperature": 1.0, "seed": 1}  # greedy random weights may think in blank lines
    problem = next(p for p in PROBLEMS if whole(server, p, **varied).ended == "policy")
    full = whole(server, problem, **varied)
    stopped = how(server, problem, stop=[full.reasoning[2:9], " is \\box"], **varied)
    assert (stopped.reasoning, stopped.total) == (full.reasoning, full.total)
    assert (stopped.answer, stopped.finish) == ("The final answer", "stop")


def test_each_choice_is_a_reply_of_its_own(server):
    fields = {"temperature": 1.0, "n": 3, "seed": 5}
    response, chunks = ask(server, **fields), list(ask(server, stream=True, **fields))
    assert len({choice.message.reasoning for choice in response.choices}) == 3
    assert (response.policy, response.usage.prompt_tokens) == (
        "dynamic",
        len(server.requests[-1].prompt),
    )
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert sorted(choice.index for choice in choices if choice.finish_reason) == [0, 1, 2]
    for index in range(3):
        deltas = [choice.delta for choice in choices if choice.index == index]
        assert deltas[0].role == "assistant"
        assert "\\boxed{" in "".join(delta.content or "" for delta in deltas)


def test_the_responses_api_gives_the_chat_apis_reply(server):
    messages = [SYSTEM, {"role": "user", "content": PROBLEMS[0].text}]
    ask(server, messages=messages)  # so that all find the prompt in the cache
    chat, responses = whole(server, messages=messages), server.client.responses
    asked = {"model": "any", "instructions": SYSTEM["content"], "input": PROBLEMS[0].text}
    with responses.stream(**asked) as stream:
        events = list(stream)
        both = responses.create(**asked), stream.get_final_response()
    for response in both:
        assert (response.output_text, response.policy) == (chat.answer, "dynamic")
        assert response.output[0].content[0].text == chat.reasoning
        assert response.usage.output_tokens_details.reasoning_tokens == chat.thinking
    for kind, text in {"output_text": chat.answer, "reasoning_text": chat.reasoning}.items():
        assert "".join(e.delta for e in events if e.type == f"response.{kind}.delta") == text

    again = responses.create(model="any", input=[USER, *both[0].output, USER], max_output_tokens=2)
    assert (again.policy, again.incomplete_details.reason) == ("dynamic", "max_output_tokens")


def test_the_responses_api_reaches_the_plain_model(server):
    asked = {"model": "any", "input": "1 + 1?", "max_output_tokens": 16}
    plain = server.client.responses.create(**asked, reasoning={"effort": "off"})
    # On this route, vLLM adds a start token of its own.
    assert plain.usage.input_tokens - len(plain_prompt(server, [USER])) in (0, 1)
    events = server.client.responses.create(**asked, reasoning={"effort": "off"}, stream=True)
    assert list(events)[-1].response.usage.input_tokens == plain.usage.input_tokens


def test_langchain_works_with_a_system_prompt(server):
    llm = ChatOpenAI(model="any", base_url=server.url, api_key=KEY, max_retries=0)
    messages = [("system", "Be brief."), ("human", PROBLEMS[0].text)]
    assert "\\boxed{" in llm.invoke(messages).text
    assert "Be brief." in server.service.thinker.model.prompter.decode(server.requests[-1].prompt)
    assert "\\boxed{" in "".join(chunk.text for chunk in llm.stream(messages))


def test_one_model_is_found_by_its_name(server):
    assert server.client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError, match="ask for tiny"):
        server.client.models.retrieve("some/other")


def plain_prompt(server, messages):
    tokenizer = server.service.thinker.model.prompter.tokenizer
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def completion(server, prompt, **fields):
    fields = {"temperature": 0} | fields
    return server.client.completions.create(model="any", prompt=prompt, extra_body=fields)


def test_off_is_the_models_own_reply(server):
    fields = {"messages": [SYSTEM, USER], "temperature": 0, "max_tokens": 90}
    response = ask(server, reasoning_effort="off", **fields)
    prompt, message = plain_prompt(server, [SYSTEM, USER]), response.choices[0].message
    assert response.usage.prompt_tokens == len(prompt)
    assert response.usage.completion_tokens > 64  # the largest budget
    assert "final answer is" not in f"{message.reasoning}{message.content}"
    assert message.reasoning.strip()[:8] == completion(server, prompt).choices[0].text.strip()[:8]


def test_completions_take_several_prompts_and_stream_and_stop(server):
    texts, fields = ["One and", "Two"], {"ignore_eos": True, "max_tokens": 12}
    response = completion(server, texts, n=2, temperature=1, **fields)
    assert sorted(choice.index for choice in response.choices) == [0, 1, 2, 3]
    assert response.usage.completion_tokens == 48

    completion(server, texts[0])  # so that all find the prompt in the cache
    text = completion(server, texts[0], **fields).choices[0].text
    asked = {"model": "any", "prompt": texts[0], "temperature": 0, "extra_body": fields}
    chunks = server.client.completions.create(**asked, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    stop = next(c for c in text[2:] if c.isascii())
    (stopped,) = completion(server, texts[0], stop=stop, **fields).choices
    assert (stopped.text, stopped.finish_reason) == (text.partition(stop)[0], "stop")
    with pytest.raises(openai.BadRequestError):
        completion(server, [10**6])


def greedy_beside_the_policy(server, prompt, **fields):
    """The plain model's tokens, in a batch that requests under the policy share."""
    with ThreadPoolExecutor(1) as thread:
        others, start = thread.submit(at_once, server, temperature=0.7), len(server.requests)
        wait_until(lambda: len(server.requests) > start)
        fields |= {"return_token_ids": True} if server.engine == "vllm" else {}
        (choice,) = completion(server, prompt, ignore_eos=True, **fields).choices
        assert all("\\boxed{" in reply.answer for reply in others.result())
    if server.engine == "vllm":
        return choice.token_ids
    return next(request.ids for request in server.requests[start:] if request.prompt == prompt)


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 2.0},
        {"frequency_penalty": -0.5, "presence_penalty": 1.0},
        {"min_p": 0.99, "temperature": 1.0},
    ],
    ids=["repetition", "frequency", "min_p"],
)
def test_penalties_and_min_p_follow_their_formulas(server, fields):
    model = server.service.thinker.model
    prompt = model.prompter.encode(" ".join(problem.text for problem in PROBLEMS))[:300]
    completion(server, prompt[:-1])  # penalties must see the tokens that are then cached
    ids = greedy_beside_the_policy(server, prompt, max_tokens=30, **fields)
    logits, penalty = reference(model.folder, prompt + ids)[1], fields.get("repetition_penalty", 1)
    assert len(ids) == 30
    for step, token in enumerate(ids):
        own, seen = logits[len(prompt) - 1 + step].numpy().copy(), prompt + ids[:step]
        own[seen] = np.where(own[seen] > 0, own[seen] / penalty, own[seen] * penalty)
        counts = np.bincount(np.array(ids[:step], int), minlength=len(own))
        own -= fields.get("frequency_penalty", 0) * counts
        own -= fields.get("presence_penalty", 0) * (counts > 0)
        assert own[token] > own.max() - 0.15  # a GPU's logits are bfloat16


def test_the_plain_model_may_open_its_thinking(server):
    (opening,) = server.service.thinker.model.prompter.encode("<think>")
    # A prompt that holds only the tag, and a penalty that favours what the prompt holds.
    prompts = ([opening] * 3 + [other] for other in range(300, 310))
    logits = partial(reference, server.service.thinker.model.folder)
    prompt = next(
        p for p in prompts if (last := logits(p)[1][-1])[opening] > max(last[p[-1]], 0) + 0.2
    )
    assert greedy_beside_the_policy(server, prompt, max_tokens=1, repetition_penalty=0.01) == [
        opening
    ]


COLOUR = {"type": "object", "required": ["colour"], "additionalProperties": False}
COLOUR["properties"] = {"colour": {"type": "string", "enum": ["red", "blue"]}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "paint", "schema": COLOUR}}
TOOL = {"type": "function", "function": {"name": "paint", "parameters": COLOUR}}


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": SCHEMA},
        {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "paint"}}},
    ],
    ids=["schema", "tool"],
)
def test_a_schema_or_a_tool_is_obeyed_or_refused(server, fields):
    if server.engine == "transformers":
        with pytest.raises(openai.BadRequestError, match="serve on vLLM or with --endpoint"):
            ask(server, **fields)
        return
    # Random weights would never close the thinking, and might write spaces for ever.
    prompter = server.service.thinker.model.prompter
    blanks = (token for token in range(len(prompter.tokenizer)) if prompter.piece(token).isspace())
    bias = dict.fromkeys(blanks, -30) | dict.fromkeys(prompter.encode("</think>"), 30)
    message = (
        ask(server, logit_bias=bias, max_tokens=120, temperature=0, **fields).choices[0].message
    )
    written = message.tool_calls[0].function.arguments if "tools" in fields else message.content
    assert json.loads(written)["colour"] in ("red", "blue")


def test_a_grammar_and_logprobs_work_beside_the_policy(server):
    if server.engine != "vllm":
        pytest.skip("only vLLM has them")
    prompter = server.service.thinker.model.prompter
    prompt, choices = prompter.encode("A colour.</think>"), {"choice": ["red", "blue"]}
    ids = greedy_beside_the_policy(server, prompt, max_tokens=3, structured_outputs=choices)
    assert prompter.decode(ids) in ("red", "blu", "blue")
    scored = completion(server, prompt, max_tokens=1, logprobs=1).choices[0].logprobs
    expected = reference(server.service.thinker.model.folder, prompt)[1][-1].log_softmax(0).max()
    assert scored.token_logprobs[0] == pytest.approx(expected.item(), abs=0.15)
    assert metric(server, "vllm:generation_tokens_total") > 0


def test_the_counters_add_up_to_the_replies(server):
    names = [("tokens", {"kind": kind}) for kind in ("thinking", "trial", "answer")]
    names += [("stops", {}), ("trials", {"outcome": "kept"}), ("requests", {"policy": "dynamic"})]
    names += [("trials", {"outcome": "rejected"})]

    def counters():
        return np.array([metric(server, f"thinktrim_{name}_total", **by) for name, by in names])

    before, start, replies = counters(), len(server.requests), at_once(server)
    thinking, trials, total = np.sum([(r.thinking, r.trials, r.total) for r in replies], 0)
    stops = sum(reply.ended == "policy" for reply in replies)
    resumed = sum(request.given > 0 for request in server.requests[start:])
    expected = [thinking, trials, total - thinking - trials, stops, stops, len(replies), resumed]
    assert (counters() - before).tolist() == expected and all(expected)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Real runs on a tiny model, whose folder they name as `model`."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    model = json.loads(Path("distill/_run.json").read_text())["facts"]["model"]
    with write_folder(Path("dpo"), "dpo", {"temperature": 0, "budget": 20}) as folder:
        folder.record(model=model, chosen=1)


@pytest.mark.parametrize("run", ["dpo", "distill", "distill/checkpoint-2"])
def test_an_adapter_is_served_as_it_was_trained(stored, run):
    with serving(Path(run), budget=None if run == "dpo" else 20) as server:
        reply = whole(server, PROBLEMS[0])
        turns = [SYSTEM, USER, USER | {"role": "assistant"}, USER | {"content": "2?!"}]
        conversation = prompt_of(server, messages=turns)
        assert policy_of(server) == ("off", "adapter")
    trunk, model = server.requests[0], server.service.thinker.model
    swahili = LANGUAGES["swa"].instruction in model.prompter.decode(trunk.prompt)
    assert (swahili, trunk.budget) == (run != "dpo", 20)
    adapter = "dpo" if run == "dpo" else "distill/checkpoint-2"
    assert model.identity.adapter == str(Path(adapter).resolve())
    ids = trunk.prompt + trunk.ids[: reply.thinking]
    logits = reference("model", ids, adapter)[1][len(trunk.prompt) - 1 : -1]
    assert logits.argmax(1).tolist() == trunk.ids[: reply.thinking]
    assert (
        conversation.index("Be brief.") < conversation.index("1 + 1?") < conversation.index("2?!")
    )


def test_a_policy_fitted_with_an_adapter_brings_it_along(stored):
    regressor = open_run(ServeConfig(run=fit_folder(Path("fit"), "model"))).policy.regressor
    replace(regressor, model=regressor.model.with_adapter(Path("dpo"))).save(Path("fit", FILE))
    for adapter in (None, Path("dpo")):
        service = open_run(ServeConfig(run=Path("fit"), adapter=adapter))
        assert service.policy and service.thinker.model.config.adapter.name == "dpo"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--run nowhere", "no file or folder"),
        ("--run model", "holds no run"),
        ("--run sweep", "no policy and no adapter"),
        ("--run copied", "copy the _run.json"),
        ("--run fit --adapter dpo", "thinktrim run --adapter dpo"),
        ("--run fit --budget 5", "drop --budget"),
        ("--run dpo --type static", "drop --type"),
        ("--run dpo --budget 99999", "no room for a prompt"),
        ("--run dpo --audit 0.1", "checks a stopping policy"),
        ("--run fit --endpoint URL --reasoning-parser qwen3", "set it on the server"),
        ("--run fit --host 0.0.0.0", KEY_VARIABLE),
    ],
)
def test_a_mistake_gets_one_line(refusal, stored, monkeypatch, flags, message):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    fit_folder(Path("fit"), "model")
    shutil.copytree("distill/checkpoint-2", "copied")
    assert message in refusal("serve", "--port", 0, *flags.split())


def test_a_port_in_use_is_refused():
    with listen("127.0.0.1", 0, None) as taken, pytest.raises(UserError, match="another --port"):
        listen(*taken.getsockname(), None)


def test_the_server_stops_when_its_engine_fails(tiny, tmp_path):
    config = ServeConfig(run=fit_folder(tmp_path, tiny()))
    broken = SimpleNamespace(has_room=lambda: True, submit=lambda _: None, step=lambda: 1 / 0)
    server = Server(Gateway(open_run(config), SteppedBackend(broken, ""), config), None, lambda: 0)
    server.config.timeout_graceful_shutdown = 0.1
    with listen("127.0.0.1", 0, None) as listener, ThreadPoolExecutor(1) as thread:
        running = thread.submit(server.run, [listener])
        client = openai.OpenAI(base_url=url_of(listener), api_key=KEY, max_retries=0, timeout=30)
        with pytest.raises(openai.InternalServerError):
            ask(SimpleNamespace(client=client))
        assert isinstance(running.exception(30), ZeroDivisionError)


def test_if_its_own_routes_fail_to_start_the_engine_says_so_and_goes_on(tiny, caplog):
    backend = Mock(llm=AsyncMock(_run_output_handler=Mock()), run=AsyncMock())
    backend.markers = read_model(ModelConfig(model=str(tiny()))).prompter.markers
    with patch("thinktrim.engines.on_vllm.routes.stock_app", side_effect=ImportError("no mcp")):
        assert asyncio.run(VllmBackend.start(backend)) is backend.llm.output_handler
    assert backend.routes.status_code == 501 and b"did not start" in backend.routes.body
    assert "no mcp" in caplog.text


def test_the_command_takes_its_key_from_the_environment_and_stops_cleanly(
    thinktrim, tiny, tmp_path, monkeypatch
):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with listen("127.0.0.1", 0, None) as free:
        url, port = url_of(free), free.getsockname()[1]

    def use_then_stop():
        try:
            client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=5, timeout=60)
            return whole(SimpleNamespace(client=client), PROBLEMS[0]), status_of(f"{url}/models")
        finally:
            signal.raise_signal(signal.SIGTERM)

    run, before = fit_folder(tmp_path, tiny()), signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        with ThreadPoolExecutor(1) as thread:
            used = thread.submit(use_then_stop)
            printed = thinktrim("serve", "--run", run, "--port", port, "--engine", "transformers")
    finally:
        signal.signal(signal.SIGTERM, before)
    reply, keyless = used.result()
    assert url in printed.out and "\\boxed{" in reply.answer and keyless == 401

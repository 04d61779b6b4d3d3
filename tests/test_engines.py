"""Both engines, held to the same tests. vLLM's half needs a GPU."""

from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from thinktrim.configs.data import DataConfig
from thinktrim.configs.model import ModelConfig, Sampling
from thinktrim.configs.sweep import ANSWER_TOKENS
from thinktrim.data.problems import load_problems
from thinktrim.engines import Request, complete, run_jobs, start_engine
from thinktrim.engines.monitor import Monitor
from thinktrim.generation.thinking import Thinker
from thinktrim.grading.boxes import last_box
from thinktrim.models.model import Model, read_model
from thinktrim.models.weights import best_device
from thinktrim.regressor.calibration import Calibration
from thinktrim.regressor.dynamic import Probe, TrialPolicy
from thinktrim.regressor.network import Linear

GREEDY, WARM = Sampling(temperature=0), Sampling(temperature=1.5, top_p=1)
PROBLEMS = load_problems(DataConfig(data="demo", limit=48))
no_vllm = not (torch.cuda.is_available() and find_spec("vllm"))
needs_vllm = pytest.mark.skipif(no_vllm, reason="needs a GPU and vLLM")
ENGINES = [
    "transformers",
    pytest.param("vllm", marks=needs_vllm),
    pytest.param("vllm-smollm3", marks=needs_vllm),
]
NO_DRAFTS = pytest.param("vllm-no-drafts", marks=needs_vllm)
# Its fourth layer has no rotary embedding.
SMOLLM3 = {"model_type": "smollm3", "num_hidden_layers": 4, "pad_token_id": None}


def engine_and_model(name, tiny):
    return name.partition("-")[0], tiny(**SMOLLM3) if name.endswith("smollm3") else tiny()


@dataclass(frozen=True)
class Running(Model):
    engine: Any


def running(folder, engine=None, **settings):
    """A model beside its engine: the one given, or else transformers."""
    model = read_model(ModelConfig(model=str(folder), engine="transformers", **settings))
    return Running(**vars(model), engine=(engine or start_engine)(model, model.context))


def cramped_vllm(model, length):
    """Requests are preempted, and prompts are prefilled in chunks."""
    from thinktrim.engines.on_vllm.engine import VllmEngine

    engine = VllmEngine(
        ModelConfig(gpu_memory_utilization=0.05, speculate=model.config.speculate),
        model.folder,
        model.prompter.markers,
        length,
        lora_rank=8,
        kv_cache_memory_bytes=2**19 * model.shape.num_hidden_layers,
        max_num_batched_tokens=64,
        max_num_seqs=32,
    )
    engine.free_tokens = 10**9
    return engine


@pytest.fixture(scope="module", params=[*ENGINES, NO_DRAFTS])
def model(request, tiny):
    engine, folder = engine_and_model(request.param, tiny)
    start, speculate = cramped_vllm if engine == "vllm" else None, "no-drafts" not in request.param
    model = running(folder, start, batch_size=16, speculate=speculate)
    with closing(model.engine):
        yield model


@pytest.fixture
def accepted(monkeypatch):
    """How many drafts each row of each step accepts."""
    counts, verify = [], Monitor.verify

    def counting(*arguments):
        counts.extend((result := verify(*arguments)).tolist())
        return result

    monkeypatch.setattr(Monitor, "verify", counting)
    return counts


def speculates(model):
    return model.engine.name == "vllm" and model.config.speculate


def reference(folder, ids, adapter=None):
    """Final-norm states and logits from one plain pass."""
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if adapter:
        from peft import PeftModel

        network = PeftModel.from_pretrained(network, adapter)
    with torch.no_grad():
        output = network(torch.tensor([ids]), output_hidden_states=True)
    return output.hidden_states[-1][0], output.logits[0]


def middle_states(folder, ids):
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        layers = network(torch.tensor([ids]), output_hidden_states=True).hidden_states
    return layers[len(layers) // 2][0]


def window_likeness(request, folder):
    states = middle_states(folder, request.prompt + request.ids[:-1])[len(request.prompt) :]
    count, every = len(request.signals.windows) - 1, request.states_every
    expected = states[: count * every].view(count, every, -1).mean(1)
    found = torch.tensor(np.stack(request.signals.windows[1:])).float()
    assert (found.norm(dim=1) / expected.norm(dim=1) - 1).abs().max() < 0.02
    return torch.cosine_similarity(found, expected).min().item()


def likeness(request, folder, adapter=None):
    """The lowest cosine between a request's states and the reference's."""
    states, _ = reference(folder, request.prompt + request.ids[:-1], adapter)
    expected = states[len(request.prompt) - 1 :: request.states_every]
    assert len(request.states) == len(expected)
    found = torch.tensor(np.stack(request.states)).float()
    return torch.cosine_similarity(found, expected).min().item()


def solve_all(model, budget, **how):
    thinker = Thinker(model, WARM)
    jobs = [thinker.solve(problem, budget, seed, **how) for seed, problem in enumerate(PROBLEMS)]
    return sorted(run_jobs(model.engine, jobs), key=lambda solution: solution.trunk.seed)


def test_states_in_a_mixed_batch_are_those_of_each_row_alone(model):
    requests = [
        Request(
            model.prompter.problem(problem.text * (1 + i % 3)), 20 + 9 * i, WARM, i, states_every=7
        )
        for i, problem in enumerate(PROBLEMS[:24])
    ]
    complete(model.engine, requests)
    assert min(likeness(request, model.folder) for request in requests) > 0.999
    long = [request for request in requests if len(request.ids) > 7]
    assert min(window_likeness(request, model.folder) for request in long) > 0.999
    assert requests[0].states[0].dtype == np.float16


def test_greedy_tokens_are_the_likeliest(model):
    request = Request(model.prompter.problem("What is 2 + 2?"), 30, GREEDY, 0)
    complete(model.engine, [request])
    logits = reference(model.folder, request.prompt + request.ids[:-1])[1][-len(request.ids) :]
    logits[:, model.prompter.markers.open] = -torch.inf
    chosen = logits[range(len(request.ids)), request.ids]
    assert (logits.max(1).values - chosen).max() < 0.05


def test_a_fork_sees_its_parents_prefix_and_nothing_after_it(model):
    trunk = Request(model.prompter.problem(PROBLEMS[0].text), 60, GREEDY, 0, forkable=True)
    complete(model.engine, [trunk])
    forks = [
        Request(trunk.prompt + trunk.ids[:cut] + [5, 6], 9, WARM, 0, states_every=4, parent=trunk)
        for cut in (0, 1, 17, 33, 60)
    ]
    complete(model.engine, forks)
    assert min(likeness(fork, model.folder) for fork in forks) > 0.999


def test_a_seed_fixes_the_draws(model):
    prompt = model.prompter.problem(PROBLEMS[0].text)
    requests = [Request(prompt, 4, WARM, seed) for seed in (1, 2, 1)]
    complete(model.engine, requests)
    assert requests[0].ids == requests[2].ids != requests[1].ids


def redrawn(request, model, adapter):
    """What vLLM's sampler draws at each position, given the logits of one plain pass."""
    from thinktrim.engines.on_vllm.nucleus import draw

    ids, sampling = request.prompt + request.ids[:-1], request.sampling
    logits = reference(model.folder, ids, adapter)[1][-len(request.ids) :]
    logits[:, model.prompter.markers.open] = -torch.inf
    if sampling == GREEDY:
        return logits.argmax(1)
    with best_device():
        positions = torch.arange(len(ids))[-len(logits) :]
        settings = (torch.tensor([x]) for x in (sampling.temperature, sampling.top_p, request.seed))
        return draw(
            logits.to(positions.device), 0 * positions, positions, *settings, sampling.top_k
        )


def assert_as_plain_decoding(requests, model, adapter=None):
    same = np.concatenate([r.ids == redrawn(r, model, adapter).cpu().numpy() for r in requests])
    assert same.mean() > 0.9  # rounding tips a few draws
    assert min(likeness(request, model.folder) for request in requests) > 0.999
    long = [request for request in requests if len(request.ids) > request.states_every]
    assert min(window_likeness(request, model.folder) for request in long) > 0.999


def random_adapter(model, folder, *targets):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    lora = LoraConfig(r=8, target_modules=list(targets), init_lora_weights=False)
    network = get_peft_model(AutoModelForCausalLM.from_pretrained(model.folder), lora)
    network.save_pretrained(folder, save_embedding_layers=False)
    return folder


@pytest.mark.parametrize(
    ("sampling", "adapted"),
    [(GREEDY, False), (Sampling(), False), (Sampling(top_k=3), False), (GREEDY, True)],
)
def test_drafts_change_neither_draws_nor_states(model, sampling, adapted, accepted, tmp_path):
    if model.engine.name != "vllm":
        pytest.skip("only vLLM speculates")
    if adapted and model.shape.model_type != "qwen3":
        pytest.skip("vLLM adapts the output layer of only some architectures")
    adapter = random_adapter(model, tmp_path, "lm_head") if adapted else None
    model.engine.use_adapter(adapter)
    prompts = [model.prompter.problem(problem.text) for problem in PROBLEMS[:12]]
    for _ in range(2):  # the first round teaches the drafter a random model's traces
        accepted.clear()
        requests = [Request(p, 70, sampling, i, states_every=13) for i, p in enumerate(prompts)]
        complete(model.engine, requests)
    model.engine.use_adapter(None)
    assert (sum(accepted) > 0.2 * sum(len(r.ids) for r in requests)) == speculates(model)
    assert_as_plain_decoding(requests, model, adapter)


def test_a_request_can_fill_the_context(model):
    prompt = (model.prompter.problem(PROBLEMS[0].text) * 100)[: model.context - 40]
    for _ in range(2):
        request = Request(prompt, 40, GREEDY, 0, states_every=13)
        complete(model.engine, [request])
    assert len(request.ids) == 40
    assert likeness(request, model.folder) > 0.999


@pytest.mark.parametrize("budget", [0, 1, 150])
def test_the_limit_holds_and_an_answer_comes(model, budget):
    markers = model.prompter.markers
    for solution in solve_all(model, budget):
        thinking, reply = model.prompter.decode(solution.ids).split("</think>", 1)
        assert solution.thinking_tokens <= budget
        assert markers.closed_at(solution.ids[: solution.thinking_tokens]) is None
        assert markers.open not in solution.ids
        assert "\\boxed{" in reply or last_box(reply)
        assert thinking.strip() == "" or budget > 0


def test_every_token_counts_however_the_thinking_ends(model):
    markers, endings = model.prompter.markers, set()
    ((close,),) = markers.close
    for solution in solve_all(model, 150):
        generated = solution.trunk.ids
        ends = [i for i, token in enumerate(generated) if token in {close, *markers.ends}]
        assert solution.thinking_tokens == min(ends[0], 150)
        dropped_end = generated[-1] in markers.ends and solution.ids != generated
        assert solution.total_tokens == len(solution.ids) + dropped_end
        endings.add("cut" if ends[0] >= 150 else generated[ends[0]])
    assert endings == {"cut", close, *markers.ends}


def check_scores(solution, model):
    """A forced answer's confidence is that of one plain pass."""
    answer = solution.ids[solution.thinking_tokens + len(model.prompter.markers.closing) :]
    logits = reference(model.folder, solution.trunk.prompt + solution.ids[:-1])[1][-len(answer) :]
    logits[:, model.prompter.markers.open] = -torch.inf
    draws = torch.distributions.Categorical(logits=logits)
    expected = torch.stack([draws.log_prob(torch.tensor(answer)), draws.entropy()], dim=1)
    np.testing.assert_allclose(solution.forced.signals.token_scores, expected, atol=0.15)


def test_forks_and_cuts_report_the_confidence_of_their_answers(model):
    thinker = Thinker(model, WARM)
    cut = next(solution for solution in solve_all(model, 40) if solution.ended == "budget")
    (forks,) = run_jobs(model.engine, [thinker.fork(cut, [0, 7, 33, 40])])
    for fork in forks.values():
        check_scores(fork, model)


def test_a_trial_leaves_the_trace_as_it_was_and_is_charged(model):
    thinker, never = Thinker(model, WARM), Linear(np.zeros((1, 1)), np.array([50.0]))
    policy = TrialPolicy(Probe(10), ["margin"], never, [], Calibration(0.5, 0, 0, 0, 0, 0))
    plain = solve_all(model, 45)
    model.engine.use_rule(policy.probe)
    jobs = [policy.solve(thinker, problem, 45, seed) for seed, problem in enumerate(PROBLEMS)]
    tried = sorted(run_jobs(model.engine, jobs), key=lambda solution: solution.trunk.seed)
    model.engine.use_rule(None)

    # Rounding can tip a draw, and does so often in half precision.
    same = [(a, b) for a, b in zip(plain, tried, strict=True) if a.ids[:45] == b.ids[:45]]
    assert len(same) > len(PROBLEMS) * (0.9 if model.engine.name == "transformers" else 0.2)
    assert "policy" not in {solution.ended for solution in tried}
    least = len(model.prompter.markers.closing) + 2
    for solution in tried:
        assert solution.trial_tokens >= least * (solution.thinking_tokens // 10)
        assert solution.total_tokens - solution.trial_tokens - len(solution.ids) in (0, 1)


class StopWhenFirstIsPositive:
    every = 10

    def to(self, device):
        return self

    def at(self, effort):
        return self

    def __call__(self, states, windows, positions):
        return states[:, 0].float().where(positions >= 20, -1)


def test_a_rule_closes_the_thinking_inside_the_running_request(model, accepted):
    closing = model.prompter.markers.closing
    solve_all(model, 45)  # for the drafter to learn
    accepted.clear()
    model.engine.use_rule(StopWhenFirstIsPositive())
    solutions = solve_all(model, 45, states_every=10, checks=10)
    model.engine.use_rule(None)
    assert (sum(accepted) > len(solutions)) == speculates(model)
    assert {"policy", "budget"} <= {solution.ended for solution in solutions}
    for solution in solutions:
        at = solution.thinking_tokens
        fired = [p for p in range(20, at + 1, 10) if solution.trunk.states[p // 10][0] > 0]
        assert fired == ([at] if solution.ended == "policy" else [])
        if solution.ended == "policy":
            assert solution.ids == solution.trunk.ids
            margin = solution.trunk.states[at // 10][0]
            assert solution.trunk.signals.margin == pytest.approx(margin, rel=0.01)
            check_scores(solution, model)
            assert solution.ids[at : at + len(closing)] == closing
            assert solution.ids[at + len(closing)] in model.prompter.markers.openers
            assert len(solution.ids) <= at + len(closing) + ANSWER_TOKENS


def test_an_adapter_applies_until_it_is_replaced(model, tmp_path):
    random_adapter(model, tmp_path, "q_proj", "v_proj", "o_proj")
    for used, other in ((tmp_path, None), (None, tmp_path)):
        model.engine.use_adapter(used)
        request = Request(model.prompter.problem(PROBLEMS[0].text), 9, GREEDY, 0, states_every=4)
        complete(model.engine, [request])
        assert (
            likeness(request, model.folder, used) > 0.999 > likeness(request, model.folder, other)
        )


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "llama"},
        {"model_type": "qwen2"},
        SMOLLM3,
        {"model_type": "qwen2", "hidden_size": 512, "num_attention_heads": 8},  # oneDNN takes these
        {"model_type": "mistral", "sliding_window": 16},
        {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1},
    ],
)
def test_transformers_runs_other_architectures(tiny, changes):
    model = running(tiny(**changes))
    prompts = [model.prompter.problem(problem.text) for problem in PROBLEMS[:3]]
    requests = [Request(prompt, 20, WARM, 0, states_every=5) for prompt in prompts]
    complete(model.engine, requests)
    assert min(likeness(request, model.folder) for request in requests) > 0.999
    assert window_likeness(max(requests, key=lambda r: len(r.ids)), model.folder) > 0.999


def test_transformers_runs_in_bfloat16(tiny, monkeypatch):
    monkeypatch.setattr("thinktrim.models.weights.best_dtype", lambda _: torch.bfloat16)
    model = running(tiny(), batch_size=16)
    solutions = solve_all(model, 10, states_every=20)
    assert model.engine.model.dtype == torch.bfloat16
    assert min(likeness(solution.trunk, model.folder) for solution in solutions[:4]) > 0.999


def test_transformers_computes_each_token_once(tiny):
    model = running(tiny())
    computed = []
    embeddings = model.engine.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    prompt = model.prompter.problem(PROBLEMS[0].text)
    long, short = (Request(prompt, n, GREEDY, 0, forkable=True) for n in (40, 2))
    complete(model.engine, [long, short])
    assert sum(computed) == len(prompt) + 39 + 2
    computed.clear()
    complete(model.engine, [Request([*prompt, *long.ids[:30], 5, 6], 1, GREEDY, 0, parent=long)])
    assert sum(computed) == 2

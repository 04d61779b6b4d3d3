"""One update on a tiny model, against the formula worked out plainly, and the sampler after it."""

import random
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file

from thinktrim.configs.distill import DistillConfig
from thinktrim.configs.model import ModelConfig
from thinktrim.models.model import read_model
from thinktrim.rp_opsd.learner import Learner, start_accelerator
from thinktrim.rp_opsd.policy import Policy
from thinktrim.rp_opsd.sampler import merged_weights, requests_for, start_sampler
from thinktrim.rp_opsd.views import Views
from thinktrim.tasks.languages import LANGUAGES

RNG = random.Random(0)
SYSTEM = [11, 12, 13, 14, 15, 16]  # the start of every prompt
VIEWS = [
    Views(*(SYSTEM + RNG.choices(range(400), k=k + 3 * n) for k in (5, 30, 12))) for n in range(4)
]
PROMPTS = [view.student for view in VIEWS]
COMPLETIONS = [RNG.choices(range(400), k=length) for length in (17, 9, 2, 1)]
STEP = 50  # of 100, so the gate is fully on


@pytest.fixture
def build(tiny):
    def build(folder=None, **settings):
        usual = {"effective_batch_size": 4, "lora_rank": 4, "lora_alpha": 8, "float32": True}
        config = DistillConfig(model=str(folder or tiny()), compile=False, **usual | settings)
        model, accelerator = read_model(config.to(ModelConfig)), start_accelerator(config)
        policy = Policy(config, model, accelerator.device)
        for layer in policy.adapted_layers().values():  # or the reference would be the student
            torch.nn.init.normal_(layer.lora_B["default"].weight, std=0.05)
        return model, Learner(config, policy, accelerator)

    return build


def adapter(network):
    return [parameter for name, parameter in network.named_parameters() if "lora_" in name]


def gradient_of_update(learner, completions=COMPLETIONS):
    found = []
    learner.adamw.register_step_pre_hook(
        lambda *_: found.extend(p.grad.flatten() for p in adapter(learner.policy))
    )
    return learner.update(STEP, VIEWS, completions), torch.cat(found)


def by_the_formula(network, completions, teacher="policy", gate=True, **_):
    """Each sequence alone, with no padding, on full logits."""
    network.set_attn_implementation("sdpa")

    def logits(view, on):
        (network.enable_adapter_layers if on else network.disable_adapter_layers)()
        rows = zip(VIEWS, completions, strict=True)
        return [
            network(torch.tensor([getattr(views, view) + ids], device=network.device)).logits[0][
                -len(ids) - 1 : -1
            ]
            for views, ids in rows
        ]

    def kl(first, second, temperature):
        first, second = (torch.cat(x).double().div(temperature).softmax(1) for x in (first, second))
        return (first * (first / second).log()).sum(1)

    with torch.no_grad():
        r = logits("student", on=False)
        plus, minus = (
            logits(v, teacher == "policy") for v in ("with_solution", "without_solution")
        )
    p, a = logits("student", on=True), kl(plus, minus, 1)
    z = ((a - a.mean()) / (a.std(correction=0) + 1e-6)).clamp(-5, 5)
    g = 0.05 + 0.95 * torch.sigmoid(2 * z) if gate else torch.ones_like(z)
    tokens = g * kl(plus, p, 1.1) + 0.2 * (1 - g) * kl(r, p, 1.1)
    loss = torch.stack([own.mean() for own in tokens.split(list(map(len, completions)))]).mean()
    gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, adapter(network))])
    return loss.item(), g.tolist(), gradient


@pytest.mark.parametrize(
    ("batch_size", "variant"),
    [
        (1, {}),
        (3, {}),
        (4, {}),
        (1, {"max_new_tokens": 50}),  # the two in the middle share a pass
        (2, {"teacher": "frozen"}),
        (2, {"gate": False}),
        (2, {"attention": "eager"}),  # which is not packed
    ],
)
def test_an_update_is_the_formula_however_the_batch_is_split(build, batch_size, variant):
    _, learner = build(**{"batch_size": batch_size, "max_new_tokens": 17} | variant)
    loss, g, gradient = by_the_formula(deepcopy(learner.policy.network), COMPLETIONS, **variant)
    update, found = gradient_of_update(learner)
    assert update.figures["loss"] == pytest.approx(loss, 1e-4)
    assert [weight for own in update.gates for weight in own] == pytest.approx(g, abs=1e-4)
    assert update.figures["gradient_norm"] == pytest.approx(gradient.norm().item(), 1e-4)
    assert gradient.norm() > 0.1
    torch.testing.assert_close(found, 0.1 * gradient / gradient.norm(), rtol=1e-3, atol=1e-7)


def test_a_pass_computes_no_padding_and_the_system_prompt_once(build):
    _, learner = build(batch_size=1, max_new_tokens=50)
    computed = []
    learner.policy.network.get_input_embeddings().register_forward_hook(
        lambda _, ids, output: computed.append((torch.is_grad_enabled(), ids[0].numel()))
    )
    learner.update(STEP, VIEWS, COMPLETIONS)
    a, b, c, d = (len(prompt + ids) - 1 for prompt, ids in zip(PROMPTS, COMPLETIONS, strict=True))
    assert computed[0] == (False, a + b + c + d - 3 * len(SYSTEM))
    assert [tokens for learning, tokens in computed if learning] == [a, b + c - len(SYSTEM), d]


@pytest.mark.parametrize("changes", [{}, {"model_type": "mistral", "sliding_window": 8}])
def test_rows_that_begin_alike_keep_their_own_states(build, tiny, changes):
    _, learner = build(tiny(**changes))
    plain = deepcopy(learner.policy.network)
    plain.set_attn_implementation("sdpa")
    pairs = [(PROMPTS[0], ids) for ids in ([7, 8, 0], [7, 8, 0, 0, 0, 9], [7, 8, 0, 0, 5, 9])]
    expected = [
        plain.get_decoder()(torch.tensor([prompt + ids], device=plain.device))[0][0]
        for prompt, ids in pairs
    ]
    expected = torch.cat([states[len(PROMPTS[0]) - 1 : -1] for states in expected])
    torch.testing.assert_close(learner.states(pairs), expected, atol=1e-4, rtol=0)


def test_the_end_token_is_taught_though_it_is_also_the_pad(build):
    model, learner = build()
    end = model.prompter.tokenizer.eos_token_id
    assert end == model.prompter.tokenizer.pad_token_id
    completions = [[7, 8, end], [0, 0, end], [end], [end]]
    loss, *_ = by_the_formula(deepcopy(learner.policy.network), completions)
    update = learner.update(STEP, VIEWS, completions)
    assert list(map(len, update.gates)) == [3, 3, 1, 1]
    assert update.figures["loss"] == pytest.approx(loss, 1e-4)


def test_in_bfloat16_small_updates_survive_and_the_base_is_untouched(build, monkeypatch):
    _, exact = gradient_of_update(build()[1])
    monkeypatch.setattr("thinktrim.models.weights.best_dtype", lambda _: torch.bfloat16)
    model, learner = build(float32=False, engine="transformers", max_new_tokens=4)
    network, computed = learner.policy.network, set()
    next(iter(learner.policy.adapted_layers().values())).lora_A["default"].register_forward_hook(
        lambda _, __, output: computed.add(output.dtype)
    )
    before = torch.cat([parameter.detach().flatten() for parameter in adapter(network)])
    with start_sampler(model, learner.policy, 4, 100) as sampler:
        sampler.complete(requests_for(learner.config, PROMPTS, range(4)))
    _, rough = gradient_of_update(learner)

    assert computed == {torch.bfloat16}
    assert torch.cosine_similarity(exact, rough, 0) > 0.99
    moved = torch.cat([parameter.detach().flatten() for parameter in adapter(network)]) - before
    assert moved.abs().median().item() == pytest.approx(2.5e-6, 0.05)  # half-way down the decay
    saved, base = load_file(model.folder / "model.safetensors"), network.unload().state_dict()
    assert all(torch.equal(base[name].cpu(), saved[name]) for name in saved)


@pytest.mark.parametrize("stale", [False, True])
def test_the_sampler_follows_each_update_and_the_check_would_see_if_it_did_not(build, stale):
    model, learner = build(learning_rate=0.01, engine="transformers", max_new_tokens=20)
    config, policy = learner.config, deepcopy(learner.policy) if stale else learner.policy
    steps = []
    with start_sampler(model, policy, 4, 100) as sampler:
        for step in range(3):
            requests = requests_for(config, PROMPTS, range(4))  # the same ones invite an old cache
            sampler.complete(requests)
            steps.append(learner.learn(step, VIEWS, requests).figures)
    assert min(step["stale_gap"] for step in steps) > 0.01
    assert [step["sampler_gap"] < 1e-5 for step in steps] == [True, not stale, not stale]


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 2**-7), (torch.float32, 1e-6)])
def test_merged_weights_are_pefts_own_each_time(build, dtype, error):
    _, learner = build()
    plainly = deepcopy(learner.policy.network).merge_and_unload().state_dict()
    for _ in range(2):
        merged = dict(merged_weights(learner.policy, dtype))
    assert merged.keys() == {name for name in plainly if name.endswith("_proj.weight")}
    for name, weight in merged.items():
        torch.testing.assert_close(weight.float(), plainly[name], rtol=error, atol=1e-7)


@pytest.mark.parametrize("style", ["r1", "qwen3", "plain"])
@pytest.mark.parametrize("language", LANGUAGES.values(), ids=LANGUAGES)
def test_the_views_differ_only_in_what_they_show(tiny, style, language):
    prompter = read_model(ModelConfig(model=str(tiny(style)))).prompter
    views = Views.of(prompter, language, "TRANSLATED", "ENGLISH", "WORKED")
    between = "<|end|><|assistant|>" if style == "plain" else "<|assistant|><think>\n"
    ending = language.instruction + between + language.opening
    shown = {}
    for name, ids in vars(views).items():
        text = prompter.decode(ids)
        assert text.endswith(ending)
        shown[name] = [word for word in ("TRANSLATED", "ENGLISH", "WORKED") if word in text]
    assert shown == {
        "student": ["TRANSLATED"],
        "without_solution": ["TRANSLATED", "ENGLISH"],
        "with_solution": ["TRANSLATED", "ENGLISH", "WORKED"],
    }

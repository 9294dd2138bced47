import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from mert_plugin.data.batches import Batch, Clips, Mask, UpdateChoices
from mert_plugin.dsp.augmentation import add_excerpts
from mert_plugin.encoders.layers import Dropout, attention
from mert_plugin.launch.plan import Request, make_plan
from mert_plugin.models.heads import labels as cross_entropy
from mert_plugin.training.passes import Packer
from tests.helpers import assert_close, criterion_for, micro_options, pretrainer

NO_DROPOUT = {"dropout": 0, "attention_dropout": 0, "dropout_input": 0}
EVERYTHING = UpdateChoices()


def build(**changes):
    torch.manual_seed(0)
    return pretrainer(micro_options(**changes), {"a": 16, "rq_0": 20, "b": 11})


def batch_for(model, clips=3, samples=9600, device="cpu", seed=0):
    rng, corruption = np.random.default_rng(seed), model.corruption
    source = torch.tensor(rng.normal(0, 0.2, (clips, samples)), dtype=torch.float32)
    labels = torch.tensor(rng.integers(4, 11, (2, clips, samples // 320)))
    mask = Mask.of(corruption.mask(rng, clips, corruption.frames(samples, samples // 320)))
    heard = add_excerpts(source, torch.tensor(corruption.excerpts(rng, clips, samples)), corruption.excerpt_volume)
    return Batch.of(source, heard=heard, labels=labels, mask=mask).to(device)


def step(model, batch, choices=EVERYTHING):
    model.zero_grad()
    loss, _, _ = criterion_for(model)(batch.replace(choices=choices))
    loss.backward()
    return loss


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize(("preset", "count"), [("MERT_95M", 95_550_160), ("MERT_330M", 317_875_664)])
def test_parameter_counts(preset, count):
    run = make_plan(Request(preset), {}, for_this_machine=False).run
    with torch.device("meta"):
        model = pretrainer(run.model, dict.fromkeys(run.task.label_names, 1028))
    assert sum(parameter.numel() for parameter in model.parameters()) == count
    assert model.state_dict().keys() == dict(model.named_parameters()).keys()  # no kernels


@pytest.mark.parametrize("changes", [{}, {"audio_extract_type": "melspec", "skip_nomask": False}], ids=str)
def test_a_step_runs_on_the_meta_device_so_it_reads_no_value_on_the_host(changes):
    model = build(**changes)
    batch = batch_for(model, device="meta")
    step(model.to("meta"), batch)
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_step_never_waits_for_the_gpu():
    model = build().cuda()
    batch = batch_for(model, device="cuda")
    step(model, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            loss = step(model, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("front_end", ["w2v_conv", "melspec"])
def test_bf16_follows_fp32_and_leaves_the_targets_alone(front_end, device):
    model = build(audio_extract_type=front_end).eval().to(device)
    batch = batch_for(model, device=device)
    exact_loss, exact_gradient, exact = step(model, batch), gradient(model), model(batch)
    with torch.autocast(device.type, torch.bfloat16):
        terms, (loss, _, _) = model(batch), criterion_for(model)(batch)
    model.zero_grad()
    loss.backward()
    assert loss.dtype == torch.float32 and loss != exact_loss
    assert_close(loss, exact_loss, 1e-2)
    assert torch.cosine_similarity(gradient(model), exact_gradient, dim=0) > 0.99
    assert torch.equal(terms.heads["labels"].masked.target, exact.heads["labels"].masked.target)
    assert torch.equal(terms.heads["cqt"].example[0], exact.heads["cqt"].example[0])


def test_mixup_changes_what_is_heard_in_training_only():
    model = build(mixture_prob=1, **NO_DROPOUT)
    batch = batch_for(model)
    source = batch.source.clone()
    clean = batch.replace(heard=batch.source)
    mixed, unmixed = (model.train()(each).heads for each in (batch, clean))
    assert mixed["feature_penalty"] != unmixed["feature_penalty"]
    assert torch.equal(mixed["labels"].masked.target, unmixed["labels"].masked.target)
    assert torch.equal(batch.source, source)
    assert_close(model.eval()(batch).heads["feature_penalty"], unmixed["feature_penalty"], 1e-6)


def test_recomputing_activations_changes_no_gradient():
    gradients = []
    for recompute in (False, True):
        model = build(checkpoint_activations=recompute)
        step(model, batch_for(model))
        gradients.append(gradient(model))
    assert torch.equal(*gradients)


def test_an_update_leaves_out_dropped_layers_and_undrawn_label_sets():
    model = build(random_codebook=2)
    step(model, batch_for(model), UpdateChoices(dropped_layers=(1,), label_sets=(0, 2)))
    unused = {name.partition(".1.")[0] for name, parameter in model.named_parameters() if parameter.grad is None}
    assert unused == {"encoder.layers", "loss_heads.labels.projections"}


@pytest.mark.parametrize(("captured", "calls_all"), [(False, False), (False, True), (True, False)])
def test_each_merged_micro_batch_keeps_its_own_layerdrop(device, captured, calls_all):
    model = build(**NO_DROPOUT).to(device)
    drops = {9600: (0, 1), 6400: (1,), 8000: (1, 2)}  # by the length of the clips
    batches = [batch_for(model, 2, n, seed=n).replace(choices=UpdateChoices(drop)) for n, drop in drops.items()]
    expected = [step(model, batch.to(device), batch.choices).detach() for batch in batches]
    packer = Packer(model.corruption, 9600, 2, static=False)
    (plan,) = packer.plan(batches, 3)
    merged = packer.pack(plan).replace(choices=UpdateChoices(plan.dropped_layers(3, captured, calls_all))).to(device)
    assert_close(step(model, merged, merged.choices), sum(expected))
    unused = [parameter.grad for parameter in model.encoder.layers[1].parameters()]
    assert all(grad is None or not grad.any() for grad in unused)


def test_layers_and_label_sets_are_drawn_at_their_rates():
    model = build(random_codebook=2)
    choices = [model.choose(np.random.default_rng(seed)) for seed in range(600)]
    assert {each.label_sets for each in choices} == {(0, 1), (0, 2), (1, 2)}
    assert np.mean([len(each.dropped_layers) / 3 for each in choices]) == pytest.approx(0.3, abs=0.04)


def test_a_frozen_front_end_takes_no_gradient():
    model = build(feature_grad_mult=0)
    step(model, batch_for(model))
    assert [
        name for name, p in model.named_parameters() if (p.grad is None) != name.startswith("feature_extractor")
    ] == []


def test_the_flop_count_is_torchs_own():
    run = make_plan(Request("MERT_95M"), {}, for_this_machine=False).run
    with torch.device("meta"):
        model = pretrainer(run.model, dict.fromkeys(run.task.label_names, 1028))
    batch = batch_for(model, 2, 120_000, "meta")
    batch = batch.replace(labels=batch.labels.repeat(4, 1, 1))
    with FlopCounterMode(display=False) as counter:
        model(batch)
    counted = model.flops(batch, EVERYTHING)
    assert counted == pytest.approx(3 * counter.get_total_flops(), rel=0.04)


def test_dropout_has_its_rate_and_keeps_the_mean(device):
    torch.manual_seed(0)
    dropped = Dropout(0.1)(torch.ones(1001, 1001, device=device))
    assert (dropped == 0).float().mean().item() == pytest.approx(0.1, abs=0.002)
    assert dropped.mean().item() == pytest.approx(1, abs=0.002)
    q, k, v = torch.randn(3, 1, 2, 8, 8, device=device).expand(-1, 4000, -1, -1, -1)
    assert_close(attention(q, k, v, 0.1).mean(dim=0), attention(q, k, v, 0)[0], 0.03)


@pytest.mark.parametrize("static", [False, True], ids=["exact-shapes", "static-shapes"])
@pytest.mark.parametrize(
    "changes", [{}, {"audio_extract_type": "melspec", "skip_nomask": False}, {"extractor_mode": "layer_norm"}], ids=str
)
def test_merged_passes_give_the_gradient_of_their_micro_batches(static, changes, device):
    model = build(mixture_prob=0.7, **NO_DROPOUT, **changes).to(device)
    shapes = ((2, 9600), (2, 9600), (3, 6400), (1, 9600), (2, 8111), (4, 4500))
    batches = [batch_for(model, *shape, seed=seed) for seed, shape in enumerate(shapes)]
    criterion, packer = (
        criterion_for(model, 1, 0 if model.options.skip_nomask else 0.5),
        Packer(model.corruption, 9600, 2, static),
    )

    def accumulated(passes):
        model.zero_grad()
        results = [criterion(batch.replace(choices=EVERYTHING).to(device)) for batch in passes]
        sum(loss for loss, _, _ in results).backward()
        return gradient(model), {key: sum(float(log[key]) for *_, log in results) for key in results[0][2]}

    expected, expected_log = accumulated(batches)
    for merged in (2, 6):
        plans = packer.plan(batches, merged)
        actual, log = accumulated(map(packer.pack, plans))
        assert len(plans) < len(batches)
        assert_close(actual, expected, 1e-5)
        for key in (key for key in log if not key.startswith("top_")):  # those are each pass's commonest label
            assert log[key] == pytest.approx(expected_log[key], rel=1e-5), key


def test_clips_of_any_length_get_few_shapes():
    model, rng, shapes = build(), np.random.default_rng(0), set()
    packer = Packer(model.corruption, 9600, 2, static=True)
    for seed in range(60):
        batches = [batch_for(model, 2, int(rng.integers(4900, 9601)), seed=4 * seed + n) for n in range(4)]
        for batch in map(packer.pack, packer.plan(batches, 4)):
            shapes.add((batch.source.shape, batch.mask.masked.places.shape, batch.mask.unmasked.places.shape))
    assert len(shapes) == 1


def test_the_label_loss_in_stretches_is_the_same_and_keeps_no_logits(monkeypatch):
    def run():
        model, kept = build(rq_codebook_size=500, **NO_DROPOUT), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
            loss = step(model, batch_for(model))
        return (
            loss,
            gradient(model),
            [shape for shape in kept if len(shape) == 3 and shape[2] == 504],
        )

    whole = run()
    monkeypatch.setitem(cross_entropy.MOST_LOGITS, "cpu", 10 * 3 * 504)
    loss, gradients, logits = run()
    assert whole[2] and not logits
    assert_close(loss, whole[0], 1e-6)
    assert_close(gradients, whole[1], 1e-5)


@pytest.mark.parametrize("temperature", [0.1, 1e-3])
def test_the_label_loss_and_its_gradients_are_torchs(temperature, device):
    """At the lower temperature most chances underflow."""
    torch.manual_seed(0)
    queries = (torch.randn(2, 50, 8, device=device) / temperature).requires_grad_()
    tables = [torch.rand(rows, 8, device=device, requires_grad=True) for rows in (11, 16)]
    target, weights = torch.randint(11, (2, 50), device=device), torch.rand(2, 50, device=device)
    ours = cross_entropy.score(queries, tables, target, torch.float32)
    logits = [own @ table.T for own, table in zip(queries, tables)]
    expected = torch.stack([F.cross_entropy(*pair, reduction="none") for pair in zip(logits, target)])
    assert_close(ours.losses, expected, 1e-5)
    assert torch.equal(ours.predicted, torch.stack([each.argmax(dim=1) for each in logits]))
    for pair in zip(*(torch.autograd.grad(each, [queries, *tables], weights) for each in (ours.losses, expected))):
        assert_close(*pair, 1e-3)


def test_a_packed_pass_keeps_each_clips_row_and_start_and_gives_padding_no_weight():
    model = build()
    batches = [batch_for(model, 2).replace(clips=Clips.of([7, 3], [320, 0])), batch_for(model, 1)]
    packer = Packer(model.corruption, 9600, 2, static=True)
    (packed,) = map(packer.pack, packer.plan(batches, 2))
    assert [field.tolist() for field in packed.clips[:3]] == [[7, 3, 0, 7], [320, 0, 0, 320], [1, 1, 1, 0]]
